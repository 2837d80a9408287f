// `dispatch`: tokens go down their source's tree. A message has each token that its recipients
// want, once, and they copy it from there to the row of every expert that chose it.
#include <algorithm>
#include <cstring>

#include "kernels/quantize.hpp"
#include "moe/checks.hpp"
#include "moe/routed_op.hpp"

namespace shoal::detail {
namespace {

class Dispatch final : public RoutedOp, private DownwardFlow {
 public:
  explicit Dispatch(const MoeSetting& setting) : DownwardFlow(setting) {}

  CommonArguments common_arguments(const Call& call) const override {
    const auto& [routing, hidden, quantization] = std::get<DispatchArguments>(*call.fusion);
    const std::uint64_t format = static_cast<std::uint64_t>(quantization.format);
    return row_arguments(routing, hidden, call.in.type,
                         2 * format + (quantization.smoothing.count != 0 ? 1 : 0));
  }

  std::span<const std::size_t> start(const Call& call, std::uint64_t /*number*/) override {
    const auto& [routing, hidden, quantization] = std::get<DispatchArguments>(*call.fusion);
    const ArgumentChecker check("dispatch", call.in.type);
    check.need_floats();
    routing_ = &checked_table(check, routing, setting);
    check_buffers(check, call, hidden, quantization);
    tokens_ = static_cast<const std::byte*>(call.in.data);
    rows_ = static_cast<std::byte*>(call.out.data);
    scales_ = static_cast<std::byte*>(quantization.scales.data);
    smoothing_ = quantization.smoothing.count == 0
                     ? nullptr
                     : static_cast<const float*>(quantization.smoothing.data);
    hidden_ = hidden;
    convert_ = &setting.kernels.rows[static_cast<int>(call.in.type)];
    const bool quantizes = quantization.format != Quantization::none;
    quantize_ = quantizes ? &best_quantize_kernels(quantization.format) : nullptr;
    token_bytes_ = hidden * size_of(call.in.type);
    row_bytes_ = quantizes ? hidden : token_bytes_;
    sent_bytes_ = sends_codes() ? hidden + sizeof(float) : token_bytes_;
    // The usual threshold leaves half of the cache to the input, which here is small.
    stores_ = setting.kernels.stores_for(routing_->origins.size() * row_bytes_ / 2);
    return {};
  }

  Flow* next_flow(int finished_flows, const Agreement& /*agreement*/) override {
    if (finished_flows != 0 || sent_bytes_ == 0) return nullptr;
    begin(*routing_, sent_bytes_);
    return this;
  }

 private:
  std::string describe(const CommonArguments& arguments) const override {
    const std::uint64_t variant = arguments.back();
    if (variant == 0) return describe_rows(arguments);
    return fmt::format("{}, quantised to {}{}", describe_rows(arguments),
                       to_string(static_cast<Quantization>(variant / 2)),
                       variant % 2 != 0 ? " after smoothing" : "");
  }

  void check_buffers(const ArgumentChecker& check, const Call& call, std::size_t hidden,
                     const RowQuantization& quantization) const {
    const auto& [format, scale_output, factors] = quantization;
    const bool quantizes = format != Quantization::none;
    if (format > Quantization::fp8) check.refuse("{} is no quantisation", static_cast<int>(format));
    if (!quantizes && (scale_output.count != 0 || factors.count != 0)) {
      check.refuse("scales and smoothing need a format to quantise to");
    }
    const DataType row_type = format == Quantization::int8 ? DataType::int8
                              : quantizes                  ? DataType::uint8
                                                           : call.in.type;
    const std::size_t count = routing_->origins.size();
    const std::size_t scale_count = quantizes ? count : 0;
    const std::size_t experts = routing_->shared_count + routing_->expert_count;
    const Argument tokens = typed(check, "tokens", call.in, call.in.type, routing_->tokens, hidden);
    const Argument rows =
        typed(check, "rows", leading_rows(call.out, count, hidden), row_type, count, hidden);
    const Argument scales = typed(check, "scales", leading_rows(scale_output, scale_count, 1),
                                  DataType::float32, scale_count, 1);
    const Argument smoothing = typed(check, "smoothing", factors, DataType::float32,
                                     factors.count == 0 ? 0 : experts, hidden);
    if (smoothing.begin() % sizeof(float) != 0) {
      check.refuse("`smoothing` is not aligned to its elements");
    }
    check.apart(rows, {tokens, scales, smoothing});
    check.apart(scales, {tokens, smoothing});
  }

  // Each token is then followed by its scale.
  bool sends_codes() const { return quantize_ != nullptr && smoothing_ == nullptr; }
  bool is_for(std::span<const Assignment> token, Recipients recipients) const {
    return std::ranges::any_of(token, [&](const Assignment& each) {
      return setting.tree.includes(recipients, each.rank);
    });
  }
  // Calls `visit(assignments, data)` for each token of the range that has any assignments.
  template <class Visit>
  void visit_tokens(const TokenRange& range, const std::byte* message, Visit visit) const {
    const bool is_packed = range.role != TreeRole::source || sends_codes();
    std::size_t position = 0;
    for_each_token(range.assignments, [&](std::span<const Assignment> token) {
      visit(token, message + (is_packed ? position++ : token.front().token) * sent_bytes_);
    });
  }
  const float* widened(const std::byte* token) {
    convert_->widen(token, wide_.reserve(hidden_), hidden_);
    return wide_.data();
  }

  std::size_t bytes_for(const TokenRange& range, Recipients recipients) const override {
    std::size_t bytes = 0;
    for_each_token(range.assignments, [&](std::span<const Assignment> token) {
      if (is_for(token, recipients)) bytes += sent_bytes_;
    });
    return bytes;
  }

  const std::byte* prepare(const TokenRange& range) override {
    if (!sends_codes()) return tokens_;
    std::byte* to = codes_.reserve((range.end_token - range.first_token) * sent_bytes_);
    for_each_token(range.assignments, [&](std::span<const Assignment> token) {
      const float* const values = widened(tokens_ + token.front().token * token_bytes_);
      const float scale = quantize_->row(values, nullptr, to, hidden_);
      std::memcpy(to + hidden_, &scale, sizeof(scale));
      to += sent_bytes_;
    });
    return codes_.data();
  }

  void write(const TokenRange& range, const std::byte* message, Recipients recipients,
             std::byte* to) override {
    visit_tokens(range, message, [&](std::span<const Assignment> token, const std::byte* data) {
      if (!is_for(token, recipients)) return;
      setting.kernels.copy(data, to, sent_bytes_, Stores::cached);
      to += sent_bytes_;
    });
  }

  void deliver(const TokenRange& range, const std::byte* message) override {
    visit_tokens(range, message, [&](std::span<const Assignment> token, const std::byte* data) {
      const float* values = nullptr;
      for (const Assignment& each : token) {
        if (each.rank != setting.tree.rank()) continue;
        const std::size_t row = table->rows[index_of(each)];
        std::byte* const to = rows_ + row * row_bytes_;
        if (smoothing_ != nullptr) {
          if (values == nullptr) values = widened(data);
          const float scale = quantize_->row(values, factors_of(each.expert), to, hidden_);
          std::memcpy(scales_ + row * sizeof(float), &scale, sizeof(float));
          continue;
        }
        if (row_bytes_ != 0) setting.kernels.copy(data, to, row_bytes_, stores_);
        if (sends_codes())
          std::memcpy(scales_ + row * sizeof(float), data + hidden_, sizeof(float));
      }
    });
  }
  const float* factors_of(int expert) const {
    const std::size_t before = table->holds_shared_expert ? 0 : table->shared_count;
    return smoothing_ + (before + table->first_expert + expert) * hidden_;
  }

  const RoutingTable* routing_ = nullptr;
  const std::byte* tokens_ = nullptr;
  std::byte* rows_ = nullptr;
  std::byte* scales_ = nullptr;
  const float* smoothing_ = nullptr;
  const RowKernels* convert_ = nullptr;
  const QuantizeKernels* quantize_ = nullptr;
  std::size_t hidden_ = 0;
  // Of one token: in the input, in a message and in the output.
  std::size_t token_bytes_ = 0;
  std::size_t sent_bytes_ = 0;
  std::size_t row_bytes_ = 0;
  Stores stores_ = Stores::cached;
  Workspace<float> wide_;
  Workspace<std::byte> codes_;
};

}  // namespace

std::unique_ptr<RoutedOp> make_dispatch(const MoeSetting& setting) {
  return std::make_unique<Dispatch>(setting);
}

}  // namespace shoal::detail
