#include "ddp_timer.hpp"

#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

namespace shoal::pytorch {
namespace {

// An npu's operators end before they return, so the host's clock times them.
struct HostTimer final : c10d::Timer {
  std::optional<std::int64_t> measureDifference(Event start, Event end) override {
    const auto first = getTimestamp(start), last = getTimestamp(end);
    // An event that this step has not reached still has the last step's time.
    return first && last && *last >= *first ? std::optional(*last - *first) : std::nullopt;
  }
};

}  // namespace

void register_npu_ddp_timer() {
  if (c10d::TimerRegistry()->Has(c10::kPrivateUse1)) return;
  c10d::TimerRegistry()->Register(
      c10::kPrivateUse1, [](c10::Device /*device*/) { return std::make_unique<HostTimer>(); });
}

}  // namespace shoal::pytorch
