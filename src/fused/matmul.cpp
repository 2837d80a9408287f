#include "fused/matmul.hpp"

#include <vector>

#include "fused/product.hpp"
#include "fused/row_tracker.hpp"

namespace shoal::detail {
namespace {

// Takes the bands of a product in the order in which they were listed.
class TiledMatmul : public FusedOp {
 public:
  explicit TiledMatmul(const Setting& setting) : FusedOp(setting), product(setting) {}

  bool has_work() const override { return next_ < list_.size(); }
  void work() override {
    const std::size_t band = list_[next_];
    if (!product.advance(band, left_of(band))) return;
    ++next_;
    states_[band] = State::done;
    finished(band);
  }

 protected:
  void begin(const Matmul& matmul, std::size_t rows, std::byte* out, int thread_limit) {
    product.start(matmul, rows, out, thread_limit);
    left_band_bytes = product.band_rows() * matmul.inner * size_of(matmul.right.type);
    states_.assign(product.bands(), State::unlisted);
    list_.clear();
    next_ = 0;
  }
  // True if the band is done.
  bool list(std::size_t band) {
    if (states_[band] == State::unlisted) {
      list_.push_back(band);
      states_[band] = State::listed;
    }
    return states_[band] == State::done;
  }
  virtual const std::byte* left_of(std::size_t band) const = 0;
  virtual void finished(std::size_t /*band*/) {}

  Product product;
  std::size_t left_band_bytes = 0;
  Workspace<std::byte> between;

 private:
  enum class State : std::uint8_t { unlisted, listed, done };

  std::vector<State> states_;
  std::vector<std::size_t> list_;
  std::size_t next_ = 0;
};

class GatherThenMultiply : public TiledMatmul {
 public:
  using TiledMatmul::TiledMatmul;

  Bindings start(const Call& call, int thread_limit) override {
    const auto& [matmul, gather_output] = std::get<MatmulArguments>(*call.fusion);
    const std::size_t rows = matmul.rows * setting.ranks;
    const std::size_t row_bytes = matmul.inner * size_of(call.in.type);
    part_ = static_cast<const std::byte*>(call.in.data);
    part_bytes_ = matmul.rows * row_bytes;
    gathered_ = gather_output.count != 0 ? static_cast<std::byte*>(gather_output.data)
                                         : between.reserve(rows * row_bytes);
    begin(matmul, rows, static_cast<std::byte*>(call.out.data), thread_limit);
    row_tracker_.expect(rows * row_bytes, left_band_bytes);
    for (std::size_t band = 0; band < product.bands(); ++band) {
      if (is_own(band)) list(band);
    }
    return {part_, gathered_, product.bands() != 0, true};
  }

  void deliver(const Piece& piece) override {
    if (piece.keep != nullptr) {
      setting.kernels.copy(piece.from, piece.keep, piece.bytes, Stores::cached);
    }
    row_tracker_.add(piece.offset, piece.bytes, [&](std::size_t band) { list(band); });
  }

 private:
  // Such a band need not wait for anything, and neither need one of no bytes.
  bool is_own(std::size_t band) const {
    const std::size_t start = band * left_band_bytes;
    const std::size_t end = std::min(start + left_band_bytes, setting.ranks * part_bytes_);
    return start >= setting.rank * part_bytes_ && end <= (setting.rank + 1) * part_bytes_;
  }
  const std::byte* left_of(std::size_t band) const override {
    const std::size_t start = band * left_band_bytes;
    return is_own(band) ? part_ + (start - setting.rank * part_bytes_) : gathered_ + start;
  }

  const std::byte* part_ = nullptr;
  std::size_t part_bytes_ = 0;
  std::byte* gathered_ = nullptr;
  RowTracker row_tracker_;
};

// The engine reads a chunk of every slice, and then the chunks after those. So a band that is done
// lists the next one, and the slices advance in turn.
class MultiplyThenReduce : public TiledMatmul {
 public:
  using TiledMatmul::TiledMatmul;

  Bindings start(const Call& call, int thread_limit) override {
    const Matmul& matmul = std::get<MatmulArguments>(*call.fusion).matmul;
    const std::size_t row_bytes = matmul.columns * size_of(call.in.type);
    auto* const out = static_cast<std::byte*>(call.out.data);
    std::byte* const whole =
        call.collective == Collective::all_reduce ? out : between.reserve(matmul.rows * row_bytes);
    left_ = static_cast<const std::byte*>(call.in.data);
    begin(matmul, matmul.rows, whole, thread_limit);
    band_bytes_ = product.band_rows() * row_bytes;
    return {.in = whole, .out = out, .computes = true};
  }

  bool has_input(std::size_t offset, std::size_t bytes) override {
    bool done = true;
    for (std::size_t band = offset / band_bytes_; band * band_bytes_ < offset + bytes; ++band) {
      done &= list(band);
    }
    return done;
  }

 private:
  const std::byte* left_of(std::size_t band) const override {
    return left_ + band * left_band_bytes;
  }
  void finished(std::size_t band) override {
    if (band + 1 < product.bands()) list(band + 1);
  }

  const std::byte* left_ = nullptr;
  std::size_t band_bytes_ = 0;
};

}  // namespace

InnerCollective check_matmul(const ArgumentChecker& check, const Call& call, std::size_t rank,
                             std::size_t size) {
  const auto& [matmul, gather_output] = std::get<MatmulArguments>(*call.fusion);
  const bool gathers = call.collective == Collective::all_gather;
  const bool scatters = call.collective == Collective::reduce_scatter;
  check.need_floats();
  if (scatters && matmul.rows % size != 0) {
    check.refuse("{} rows do not divide among {} ranks", matmul.rows, size);
  }
  const std::size_t rows = gathers    ? check.times(matmul.rows, size)
                           : scatters ? matmul.rows / size
                                      : matmul.rows;
  const Argument left = check.required("left matrix", call.in, matmul.rows, matmul.inner);
  const Argument right = check.required("right matrix", matmul.right, matmul.inner, matmul.columns);
  const Argument bias = check.optional("bias", matmul.bias, 1, matmul.columns);
  const Argument out = check.required("output", call.out, rows, matmul.columns);
  const Argument gathered =
      check.optional("gather output", gather_output, gathers ? rows : 0, matmul.inner);
  for (const Argument& each : {left, right, out, gathered}) {
    if (each.begin() % size_of(call.in.type) != 0) {
      check.refuse("the {} is not aligned to its elements", each.name);
    }
  }
  check.apart(out, {left, right, bias, gathered});
  check.apart(gathered, {right, bias});
  const bool in_place = check.in_place(gathered, left, rank * call.in.count);
  const int threads = OneDnn::get(check.call_name()).thread_limit();
  if (gathers)
    return {call.in.count, check.times(rows, matmul.inner), matmul.inner, in_place, threads};
  return {check.times(matmul.rows, matmul.columns), call.out.count, matmul.columns, !scatters,
          threads};
}

std::unique_ptr<FusedOp> make_gather_then_multiply(const FusedOp::Setting& setting) {
  return std::make_unique<GatherThenMultiply>(setting);
}

std::unique_ptr<FusedOp> make_multiply_then_reduce(const FusedOp::Setting& setting) {
  return std::make_unique<MultiplyThenReduce>(setting);
}

}  // namespace shoal::detail
