#include "transport/net/report.hpp"

#include <algorithm>
#include <cstring>

namespace shoal::detail {
namespace {

static_assert(Report::depth == History::depth);

std::uint64_t oldest(std::uint64_t started) {
  return started - std::min(started, History::depth) + 1;
}

}  // namespace

Report report_of(const Post& post) {
  Report report{};
  // The end first: the counts that follow are then final.
  report.retired = post.retired ? 1 : 0;
  report.shrinks = post.shrinks ? 1 : 0;
  if (post.failed()) {
    report.failure_code = static_cast<std::uint8_t>(post.failure_code);
    std::strncpy(report.failure_text.data(), post.failure_text.data(), post.failure_text.size());
  }
  report.order = post.order;
  report.finished = post.history.finished();
  report.started = post.history.started();
  for (std::uint64_t number = oldest(report.started); number <= report.started; ++number) {
    report.calls.at(number % Report::depth) =
        post.history.call(number).value_or(History::forgotten);
  }
  report.waits_for = post.waits_in == report.started ? post.waits_for.load() : nobody;
  return report;
}

void update(Post& copy, const Report& report) {
  // These may follow a failure.
  if (report.shrinks != 0) copy.shrinks = true;
  if (report.retired != 0) copy.retired = true;
  if (copy.failed() || report.started < copy.history.started()) return;
  copy.order = report.order;
  for (std::uint64_t left = std::min(report.started, History::depth); left > 0; --left) {
    const std::uint64_t number = report.started - left + 1;
    copy.history.start(number, report.calls.at(number % Report::depth));
  }
  copy.history.finish(std::max(report.finished, copy.history.finished()));
  copy.waits_for = report.waits_for;
  copy.waits_in = report.started;
  if (report.failure_code == 0) return;
  copy.failure_code = static_cast<ErrorCode>(report.failure_code);
  std::copy_n(report.failure_text.begin(), copy.failure_text.size() - 1, copy.failure_text.begin());
  copy.failure_text.back() = '\0';
  copy.has_failed = true;
}

}  // namespace shoal::detail
