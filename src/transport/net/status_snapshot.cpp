#include "transport/net/status_snapshot.hpp"

#include <algorithm>
#include <cstring>

namespace shoal::detail {

StatusSnapshot snapshot_of(const ControlBlock& control_block) {
  StatusSnapshot snapshot{};
  // Read the end flags first: if one is set, the counts read after it are final.
  snapshot.retired = control_block.retired ? 1 : 0;
  snapshot.shrinks = control_block.shrinks ? 1 : 0;
  if (control_block.failed()) {
    snapshot.failure_code = static_cast<std::uint8_t>(control_block.failure_code);
    std::strncpy(snapshot.failure_text.data(), control_block.failure_text.data(),
                 control_block.failure_text.size());
  }
  snapshot.order = control_block.order;
  snapshot.finished = control_block.call_log.finished();
  snapshot.started = control_block.call_log.started();
  for (std::uint64_t left = std::min(snapshot.started, CallLog::depth); left > 0; --left) {
    const std::uint64_t number = snapshot.started - left + 1;
    snapshot.calls.at(number % CallLog::depth) =
        control_block.call_log.call(number).value_or(CallLog::unknown_call);
  }
  snapshot.waits_for =
      control_block.waits_in == snapshot.started ? control_block.waits_for.load() : no_peer;
  return snapshot;
}

void apply_snapshot(ControlBlock& copy, const StatusSnapshot& snapshot) {
  // These two may change even after a failure.
  if (snapshot.shrinks != 0) copy.shrinks = true;
  if (snapshot.retired != 0) copy.retired = true;
  if (copy.failed() || snapshot.started < copy.call_log.started()) return;
  copy.order = snapshot.order;
  for (std::uint64_t left = std::min(snapshot.started, CallLog::depth); left > 0; --left) {
    const std::uint64_t number = snapshot.started - left + 1;
    copy.call_log.start(number, snapshot.calls.at(number % CallLog::depth));
  }
  copy.call_log.finish(std::max(snapshot.finished, copy.call_log.finished()));
  copy.waits_for = snapshot.waits_for;
  copy.waits_in = snapshot.started;
  if (snapshot.failure_code == 0) return;
  copy.failure_code = static_cast<ErrorCode>(snapshot.failure_code);
  std::copy_n(snapshot.failure_text.begin(), copy.failure_text.size() - 1,
              copy.failure_text.begin());
  copy.failure_text.back() = '\0';
  copy.has_failed = true;
}

}  // namespace shoal::detail
