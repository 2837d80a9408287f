#include "fused/add.hpp"

#include <array>

#include "fused/row_tracker.hpp"
#include "fused/workspace.hpp"

namespace shoal::detail {
namespace {

struct Adder {
  Adder() = default;
  Adder(const Kernels& kernels, Input addend, Output sum)
      : kernel(kernels.reduce[static_cast<int>(sum.type)][static_cast<int>(Reduce::sum)]),
        addend(static_cast<const std::byte*>(addend.data)),
        sum(static_cast<std::byte*>(sum.data)) {}

  void add(const FusedOp::Piece& piece, Stores stores) const {
    const std::array sources{piece.from, addend + piece.offset};
    kernel({sources.data(), 2, sum + piece.offset, piece.bytes, 1, stores, piece.recv_send,
            piece.keep});
  }

  ReduceKernel kernel = nullptr;
  const std::byte* addend = nullptr;
  std::byte* sum = nullptr;
};

class Add : public FusedOp {
 public:
  using FusedOp::FusedOp;

  Bindings start(const Call& call, int /*thread_limit*/) override {
    const auto& [addend, gathered] = std::get<AddArguments>(*call.fusion);
    adder_ = {setting.kernels, addend, call.out};
    stores_ =
        setting.kernels.stores_for((call.out.count + gathered.count) * size_of(call.out.type));
    return {.in = static_cast<const std::byte*>(call.in.data),
            .out = gathered.count == 0 ? nullptr : static_cast<std::byte*>(gathered.data),
            .takes_output = true};
  }

  void deliver(const Piece& piece) override {
    // In place, the lines have just been read, and a streamed store would only throw them out.
    adder_.add(piece, adder_.sum == adder_.addend ? Stores::cached : stores_);
  }

 private:
  Adder adder_;
  Stores stores_ = Stores::cached;
};

class AddRmsNorm : public FusedOp {
 public:
  using FusedOp::FusedOp;

  Bindings start(const Call& call, int /*thread_limit*/) override {
    const auto& fusion = std::get<AddRmsNormArguments>(*call.fusion);
    adder_ = {setting.kernels, fusion.residual, fusion.sum.count == 0 ? call.out : fusion.sum};
    rows_ = &setting.kernels.rows[static_cast<int>(call.out.type)];
    out_ = static_cast<std::byte*>(call.out.data);
    epsilon_ = fusion.epsilon;
    columns_ = fusion.weight.count;
    row_bytes_ = columns_ * size_of(call.out.type);
    row_tracker_.expect(call.out.count * size_of(call.out.type), row_bytes_);
    row_.reserve(columns_);
    rows_->widen(static_cast<const std::byte*>(fusion.weight.data), weight_.reserve(columns_),
                 columns_);
    return {
        .in = static_cast<const std::byte*>(call.in.data), .out = nullptr, .takes_output = true};
  }

  void deliver(const Piece& piece) override {
    adder_.add(piece, Stores::cached);
    row_tracker_.add(piece.offset, piece.bytes, [&](std::size_t row) {
      rows_->widen(adder_.sum + row * row_bytes_, row_.data(), columns_);
      setting.kernels.rms_norm(row_.data(), weight_.data(), columns_, epsilon_);
      rows_->narrow(row_.data(), out_ + row * row_bytes_, columns_);
    });
  }

 private:
  Adder adder_;
  const RowKernels* rows_ = nullptr;
  std::byte* out_ = nullptr;
  float epsilon_ = 0;
  std::size_t columns_ = 0;
  std::size_t row_bytes_ = 0;
  RowTracker row_tracker_;
  Workspace<float> weight_;
  Workspace<float> row_;
};

}  // namespace

InnerCollective check_add(const ArgumentChecker& check, const Call& call, std::size_t rank,
                          std::size_t size) {
  const auto& fusion = std::get<AddArguments>(*call.fusion);
  const std::size_t count = call.in.count;
  const Argument part = check.required("input", call.in, 1, count);
  const Argument addend = check.required("addend", fusion.addend, size, count);
  const Argument sum = check.required("sum", call.out, size, count);
  const Argument gathered = check.optional("gather output", fusion.gathered, size, count);
  check.apart(sum, {part, gathered});
  check.apart(gathered, {addend});
  check.in_place(sum, addend);
  return {count, size * count, 0, check.in_place(gathered, part, rank * count)};
}

InnerCollective check_add_rms_norm(const ArgumentChecker& check, const Call& call,
                                   std::size_t /*rank*/, std::size_t /*size*/) {
  const auto& fusion = std::get<AddRmsNormArguments>(*call.fusion);
  check.need_floats();
  const std::size_t columns = fusion.weight.count;
  const std::size_t rows = columns == 0 ? 0 : call.in.count / columns;
  if (rows * columns != call.in.count) {
    check.refuse("the input's {} elements are no whole number of rows of {}, the weight's length",
                 call.in.count, columns);
  }
  if (!(fusion.epsilon >= 0)) check.refuse("epsilon is {}, but must be 0 or more", fusion.epsilon);
  const Argument in = check.required("input", call.in, rows, columns);
  const Argument residual = check.required("residual", fusion.residual, rows, columns);
  const Argument weight = check.required("weight", fusion.weight, 1, columns);
  const Argument out = check.required("output", call.out, rows, columns);
  const Argument sum = check.optional("sum", fusion.sum, rows, columns);
  check.apart(out, {sum});
  bool in_place = false;
  for (const Argument& written : {out, sum}) {
    check.apart(written, {weight});
    check.in_place(written, residual);
    in_place |= check.in_place(written, in);
  }
  return {call.in.count, call.in.count, columns, in_place};
}

std::unique_ptr<FusedOp> make_add(const FusedOp::Setting& setting) {
  return std::make_unique<Add>(setting);
}

std::unique_ptr<FusedOp> make_add_rms_norm(const FusedOp::Setting& setting) {
  return std::make_unique<AddRmsNorm>(setting);
}

}  // namespace shoal::detail
