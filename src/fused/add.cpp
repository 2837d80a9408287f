// The fusions that add to each piece as it arrives, straight out of the sender's slot.
#include <algorithm>
#include <array>

#include "fused/arrivals.hpp"
#include "fused/hook.hpp"
#include "fused/workspace.hpp"

namespace shoal::detail {
namespace {

struct Adder {
  Adder() = default;
  Adder(const Kernels& kernels, Input addend, Output sum)
      : kernel(kernels.reduce[static_cast<int>(sum.type)][static_cast<int>(Reduce::sum)]),
        addend(static_cast<const std::byte*>(addend.data)),
        sum(static_cast<std::byte*>(sum.data)) {}

  void add(std::size_t offset, const std::byte* from, std::size_t bytes, Stores stores) const {
    const std::array sources{from, addend + offset};
    kernel({sources.data(), 2, sum + offset, bytes, 1, stores});
  }

  ReduceKernel kernel = nullptr;
  const std::byte* addend = nullptr;
  std::byte* sum = nullptr;
};

class Add : public Hook {
 public:
  using Hook::Hook;

  Wiring start(const Call& call, int /*thread_limit*/) override {
    const Output gathered = call.fusion->intermediate;
    adder_ = {setting.kernels, call.fusion->operand, call.out};
    stores_ = stores_for(call.out.count * size_of(call.out.type));
    return {.in = static_cast<const std::byte*>(call.in.data),
            .out = gathered.count == 0 ? nullptr : static_cast<std::byte*>(gathered.data),
            .takes_output = true};
  }

  void deliver(std::size_t offset, const std::byte* from, std::size_t bytes,
               std::byte* keep) override {
    // In place, the lines have just been read, and a streamed store would only throw them out.
    const Stores stores = adder_.sum == adder_.addend ? Stores::cached : stores_;
    if (keep == nullptr) return adder_.add(offset, from, bytes, stores);
    for (std::size_t at = 0; at < bytes; at += piece_bytes) {
      const std::size_t length = std::min(piece_bytes, bytes - at);
      adder_.add(offset + at, from + at, length, stores);
      setting.kernels.copy(from + at, keep + at, length, stores_);
    }
  }

 private:
  // The copy then finds its source in the first cache.
  static constexpr std::size_t piece_bytes = 8 << 10;

  Adder adder_;
  Stores stores_ = Stores::cached;
};

class AddRmsNorm : public Hook {
 public:
  using Hook::Hook;

  Wiring start(const Call& call, int /*thread_limit*/) override {
    const Fusion& fusion = *call.fusion;
    adder_ = {setting.kernels, fusion.operand,
              fusion.intermediate.count == 0 ? call.out : fusion.intermediate};
    rows_ = &setting.kernels.rows[static_cast<int>(call.out.type)];
    out_ = static_cast<std::byte*>(call.out.data);
    epsilon_ = fusion.epsilon;
    columns_ = fusion.per_column.count;
    row_bytes_ = columns_ * size_of(call.out.type);
    arrivals_.expect(call.out.count * size_of(call.out.type), row_bytes_);
    row_.reserve(columns_);
    rows_->widen(static_cast<const std::byte*>(fusion.per_column.data), weight_.reserve(columns_),
                 columns_);
    return {
        .in = static_cast<const std::byte*>(call.in.data), .out = nullptr, .takes_output = true};
  }

  void deliver(std::size_t offset, const std::byte* from, std::size_t bytes,
               std::byte* /*keep*/) override {
    adder_.add(offset, from, bytes, Stores::cached);
    arrivals_.add(offset, bytes, [&](std::size_t row) {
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
  Arrivals arrivals_;
  Workspace<float> weight_;
  Workspace<float> row_;
};

}  // namespace

std::unique_ptr<Hook> make_add(const Hook::Setting& setting) {
  return std::make_unique<Add>(setting);
}

std::unique_ptr<Hook> make_add_rms_norm(const Hook::Setting& setting) {
  return std::make_unique<AddRmsNorm>(setting);
}

}  // namespace shoal::detail
