#include "fused/matmul.hpp"

#include <algorithm>
#include <cstring>
#include <vector>

#include "fused/product.hpp"
#include "fused/row_tracker.hpp"

namespace shoal::detail {
namespace {

LeftRows own_rows_of(const Matmul& matmul) {
  const Input scale = matmul.row_scale;
  return {{static_cast<const std::byte*>(matmul.left.data), matmul.inner, matmul.left.type},
          scale.count != 0 ? static_cast<const std::byte*>(scale.data) : nullptr,
          scale.count > 1 ? sizeof(float) : 0};
}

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
  void begin(const Call& call, std::size_t rows, std::byte* out, int thread_limit) {
    const Matmul& matmul = std::get<MatmulArguments>(*call.fusion).matmul;
    product.start(matmul, rows, out, call.out.type, thread_limit);
    own_rows = own_rows_of(matmul);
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
  virtual LeftRows left_of(std::size_t band) const = 0;
  virtual void finished(std::size_t /*band*/) {}

  Product product;
  LeftRows own_rows;
  Workspace<std::byte> between;

 private:
  enum class State : std::uint8_t { unlisted, listed, done };

  std::vector<State> states_;
  std::vector<std::size_t> list_;
  std::size_t next_ = 0;
};

// Rows that have scales travel with them, as one all-gather within a buffer of ours.
class GatherThenMultiply : public TiledMatmul {
 public:
  using TiledMatmul::TiledMatmul;

  Bindings start(const Call& call, int thread_limit) override {
    const auto& [matmul, gather_output] = std::get<MatmulArguments>(*call.fusion);
    part_rows_ = matmul.rows;
    inner_ = matmul.inner;
    const std::size_t rows = part_rows_ * setting.ranks;
    const std::size_t row_length = gathered_row_length(matmul);
    const std::size_t row_bytes = row_length * size_of(call.in.type);
    const bool has_scales = row_length != inner_ && rows != 0;
    auto* const wanted =
        gather_output.count != 0 ? static_cast<std::byte*>(gather_output.data) : nullptr;
    std::byte* const whole =
        wanted != nullptr && !has_scales ? wanted : between.reserve(rows * row_bytes);
    unpacked_ = has_scales ? wanted : nullptr;
    gathered_ = {
        {whole, row_length, call.in.type}, has_scales ? whole + inner_ : nullptr, row_bytes};
    begin(call, rows, static_cast<std::byte*>(call.out.data), thread_limit);
    row_tracker_.expect(rows * row_bytes, product.band_rows() * row_bytes);
    for (std::size_t band = 0; band < product.bands(); ++band) {
      if (is_own(band) || row_bytes == 0) list(band);
    }
    const std::byte* const part =
        has_scales ? pack(whole + setting.rank * part_rows_ * row_bytes) : own_rows.matrix.data;
    return {part, whole, product.bands() != 0 || unpacked_ != nullptr, true};
  }

  void deliver(const Piece& piece) override {
    if (piece.keep != nullptr) {
      setting.kernels.copy(piece.from, piece.keep, piece.bytes, Stores::cached);
    }
    row_tracker_.add(piece.offset, piece.bytes, [&](std::size_t band) {
      if (unpacked_ != nullptr) unpack(band);
      if (product.bands() != 0) list(band);
    });
  }

 private:
  std::size_t first_row(std::size_t band) const {
    return std::min(band * product.band_rows(), setting.ranks * part_rows_);
  }
  // Such a band need not wait for anything.
  bool is_own(std::size_t band) const {
    return first_row(band) >= setting.rank * part_rows_ &&
           first_row(band + 1) <= (setting.rank + 1) * part_rows_;
  }
  LeftRows left_of(std::size_t band) const override {
    return is_own(band) ? own_rows.from(first_row(band) - setting.rank * part_rows_)
                        : gathered_.from(first_row(band));
  }

  const std::byte* pack(std::byte* part) const {
    for (std::size_t row = 0; row < part_rows_; ++row) {
      const LeftRows from = own_rows.from(row);
      std::byte* const to = part + row * gathered_.matrix.stride;
      std::memcpy(std::copy_n(from.matrix.data, inner_, to), from.scales, sizeof(float));
    }
    return part;
  }
  void unpack(std::size_t band) const {
    for (std::size_t row = first_row(band); row < first_row(band + 1); ++row) {
      std::memcpy(unpacked_ + row * inner_, gathered_.matrix.from(row).data, inner_);
    }
  }

  std::size_t part_rows_ = 0;
  std::size_t inner_ = 0;
  LeftRows gathered_;
  std::byte* unpacked_ = nullptr;  // The caller's gather output, if the rows arrive with scales.
  RowTracker row_tracker_;
};

// The engine reads a chunk of every slice, and then the chunks after those. So a band that is done
// lists the next one, and the slices advance in turn.
class MultiplyThenReduce : public TiledMatmul {
 public:
  using TiledMatmul::TiledMatmul;

  Bindings start(const Call& call, int thread_limit) override {
    const Matmul& matmul = std::get<MatmulArguments>(*call.fusion).matmul;
    const std::size_t row_bytes = matmul.columns * size_of(call.out.type);
    auto* const out = static_cast<std::byte*>(call.out.data);
    std::byte* const whole =
        call.collective == Collective::all_reduce ? out : between.reserve(matmul.rows * row_bytes);
    begin(call, matmul.rows, whole, thread_limit);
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
  LeftRows left_of(std::size_t band) const override {
    return own_rows.from(band * product.band_rows());
  }
  void finished(std::size_t band) override {
    if (band + 1 < product.bands()) list(band + 1);
  }

  std::size_t band_bytes_ = 0;
};

}  // namespace

std::unique_ptr<FusedOp> make_gather_then_multiply(const FusedOp::Setting& setting) {
  return std::make_unique<GatherThenMultiply>(setting);
}

std::unique_ptr<FusedOp> make_multiply_then_reduce(const FusedOp::Setting& setting) {
  return std::make_unique<MultiplyThenReduce>(setting);
}

}  // namespace shoal::detail
