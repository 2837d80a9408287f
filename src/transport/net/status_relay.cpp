#include "transport/net/status_relay.hpp"

#include <cstring>

#include "support/thread.hpp"
#include "transport/shm/rank_report.hpp"

namespace shoal::detail {

void StatusRelay::send_requests() try {
  const NoCancellation no_cancellation;
  if (!has_requests_.exchange(false)) return;
  const Segment& segment = allocator_.segment();
  for (int peer = 0; peer < segment.ranks(); ++peer) {
    RemoteStatus& status = segment.record(peer).remote_status;
    if (segment.is_here(peer) || !status.is_wanted.exchange(false)) continue;
    const PeerLock lock = connections_.lock(peer);
    if (connections_.evidence_of(peer) == Evidence::presumed) {
      status.end = RankState::unreachable;
    } else if (connections_.has_ended(peer)) {
      status.end = connections_.is_leaving(peer) ? RankState::left : RankState::died;
    } else {
      connections_.send_optional(peer, {.kind = Frame::Kind::report_request});
    }
  }
} catch (const std::exception&) {
  // No descriptor or no memory was free.
}

void StatusRelay::on_request(int peer) try {
  const std::string reports = encode_reports(report_local_ranks(allocator_.segment()));
  if (reports.size() > Frame::largest_report) return;
  const PeerLock lock = connections_.lock(peer);
  connections_.send_optional(
      peer, {.kind = Frame::Kind::report, .bytes = static_cast<std::uint32_t>(reports.size())},
      reports.data());
} catch (const std::exception&) {
  // No descriptor or no memory was free.
}

void StatusRelay::on_answer(int peer, std::span<const std::byte> reports) try {
  const Segment& segment = allocator_.segment();
  const std::lock_guard lock(mutex_);
  Arena::Block& held = answers_[peer];
  const std::uint64_t length = reports.size();
  const Arena::Block block = allocator_.allocate_block(sizeof length + length);
  const Address address = address_of(allocator_.rank(), block.offset);
  std::memcpy(segment.at(address), &length, sizeof length);
  std::copy(reports.begin(), reports.end(), segment.at(address) + sizeof length);
  RemoteStatus& status = segment.record(peer).remote_status;
  status.answer = address;
  ++status.answers;
  if (const Arena::Block old = std::exchange(held, block); old.offset != 0) allocator_.free(old);
} catch (const std::exception&) {
  // No shared memory was free.
}

}  // namespace shoal::detail
