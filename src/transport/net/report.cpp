#include "transport/net/report.hpp"

#include <algorithm>
#include <cstring>

namespace shoal::detail {
namespace {

static_assert(Report::depth == CallLog::depth);

std::uint64_t oldest(std::uint64_t started) {
  return started - std::min(started, CallLog::depth) + 1;
}

}  // namespace

Report report_of(const ControlBlock& control_block) {
  Report report{};
  // The end first: the counts that follow are then final.
  report.retired = control_block.retired ? 1 : 0;
  report.shrinks = control_block.shrinks ? 1 : 0;
  if (control_block.failed()) {
    report.failure_code = static_cast<std::uint8_t>(control_block.failure_code);
    std::strncpy(report.failure_text.data(), control_block.failure_text.data(),
                 control_block.failure_text.size());
  }
  report.order = control_block.order;
  report.finished = control_block.call_log.finished();
  report.started = control_block.call_log.started();
  for (std::uint64_t number = oldest(report.started); number <= report.started; ++number) {
    report.calls.at(number % Report::depth) =
        control_block.call_log.call(number).value_or(CallLog::forgotten);
  }
  report.waits_for =
      control_block.waits_in == report.started ? control_block.waits_for.load() : no_peer;
  return report;
}

void update(ControlBlock& copy, const Report& report) {
  // These may follow a failure.
  if (report.shrinks != 0) copy.shrinks = true;
  if (report.retired != 0) copy.retired = true;
  if (copy.failed() || report.started < copy.call_log.started()) return;
  copy.order = report.order;
  for (std::uint64_t left = std::min(report.started, CallLog::depth); left > 0; --left) {
    const std::uint64_t number = report.started - left + 1;
    copy.call_log.start(number, report.calls.at(number % Report::depth));
  }
  copy.call_log.finish(std::max(report.finished, copy.call_log.finished()));
  copy.waits_for = report.waits_for;
  copy.waits_in = report.started;
  if (report.failure_code == 0) return;
  copy.failure_code = static_cast<ErrorCode>(report.failure_code);
  std::copy_n(report.failure_text.begin(), copy.failure_text.size() - 1, copy.failure_text.begin());
  copy.failure_text.back() = '\0';
  copy.has_failed = true;
}

}  // namespace shoal::detail
