#include "transport/mailbox.hpp"

#include <fmt/core.h>

#include <thread>

#include "transport/net/report.hpp"

namespace shoal::detail {

Mailbox::Mailbox(Station& station, Exchange* exchange, int network, std::uint64_t id,
                 std::span<const int> members, int rank, std::string_view name)
    : station_(station), network_(network), rank_(rank), alerted_(members.size()) {
  peers_.reserve(members.size());
  for (const int member : members) {
    RankRecord& record = segment().record(member);
    const bool here = exchange == nullptr || segment().is_here(member);
    peers_.push_back({here ? &record.doorbell : nullptr, nullptr, member, false});
    within_process_ &= !here || record.process == segment().record(station.rank()).process;
    if (!here) remote_.push_back(member);
  }
  if (!remote_.empty()) exchange_ = exchange;
  holdings_ = station.open(id, members, rank, name);
  if (exchange_ != nullptr) exchange_->open(post());
}

std::string Mailbox::cause_of_death(int rank) const {
  if (is_remote(rank)) return exchange_->cause_of_death(world_rank(rank));
  return fmt::format("process {} was killed, crashed or skipped its exit handlers",
                     segment().record(world_rank(rank)).pid);
}

void Mailbox::gather_news() {
  for (int rank = 0; exchange_ != nullptr && rank < size(); ++rank) {
    if (!is_remote(rank)) continue;
    if (const auto notice = exchange_->take_teardown(post().id, world_rank(rank))) {
      remote_teardowns_.erase(rank);
      if (notice->kind != Teardown::Kind::none) remote_teardowns_.emplace(rank, *notice);
    }
    const auto report = exchange_->take_report(post().id, world_rank(rank));
    if (!report) continue;
    update(copies_[rank], *report);
    peers_[rank].post = &copies_[rank];
  }
}

Teardown Mailbox::teardown_of(int rank) const {
  if (!is_remote(rank)) return segment().record(world_rank(rank)).teardown.load();
  const auto found = remote_teardowns_.find(rank);
  return found != remote_teardowns_.end() ? found->second : Teardown{};
}

void Mailbox::fail(const Error& error) {
  Post& own = post();
  own.failure_code = error.code();
  auto& text = own.failure_text;
  text.at(std::string_view(error.what()).copy(text.data(), text.size() - 1)) = '\0';
  own.has_failed = true;
  // Pairs with `Borrowing`: a reader sees the failure, or we see the reader.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (exchange_ != nullptr) exchange_->announce(own, remote_);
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
  if (exchange_ != nullptr) exchange_->retire(post());
  station_.retire(std::move(holdings_));
}

}  // namespace shoal::detail
