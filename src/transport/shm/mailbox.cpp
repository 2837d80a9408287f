#include "transport/shm/mailbox.hpp"

#include <thread>

namespace shoal::detail {

Mailbox::Mailbox(Station& station, std::uint64_t id, std::span<const int> members, int rank,
                 std::string_view name)
    : station_(station), rank_(rank), alerted_(members.size()) {
  peers_.reserve(members.size());
  for (const int member : members) {
    RankRecord& record = segment().record(member);
    peers_.push_back({&record.doorbell, nullptr, member, false});
    within_process_ &= record.process == segment().record(station.rank()).process;
  }
  holdings_ = station.open(id, members, rank, name);
}

void Mailbox::fail(const Error& error) {
  Post& own = post();
  own.failure_code = error.code();
  auto& text = own.failure_text;
  text.at(std::string_view(error.what()).copy(text.data(), text.size() - 1)) = '\0';
  own.has_failed = true;
  // Pairs with `Borrowing`: a reader sees the failure, or we see the reader.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (!within_process_) return;
  for (int rank = 0; rank < size(); ++rank) {
    const Post* theirs = post_of(rank);
    if (theirs == nullptr) continue;
    // It is copying one chunk, and waits for nothing.
    const std::uint64_t seen = theirs->borrowing;
    while (seen % 2 == 1 && theirs->borrowing == seen) std::this_thread::yield();
  }
}

void Mailbox::close() {
  post().retired.store(true, std::memory_order_release);
  station_.retire(std::move(holdings_));
}

}  // namespace shoal::detail
