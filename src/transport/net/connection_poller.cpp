#include "transport/net/connection_poller.hpp"

#include "support/thread.hpp"

namespace shoal::detail {

void ConnectionPoller::start_thread() {
  thread_.emplace([this] {
    finish_poll(connections_.progress_all(ConnectionManager::IfBusy::wait));
    return connections_.backend().descriptor();
  });
}

void ConnectionPoller::stop_thread() { thread_.reset(); }

void ConnectionPoller::finish_poll(bool moved) {
  if (moved) doorbell_.fence_and_ring();
  after_poll_();
}

void ConnectionPoller::poll(ConnectionManager::IfBusy if_busy) {
  const NoCancellation no_cancellation;
  thread_->note_poll();
  finish_poll(connections_.progress_all(if_busy));
}

void ConnectionPoller::poll(PeerLock& lock, PeerConnection* likely) {
  const NoCancellation no_cancellation;
  thread_->note_poll();
  const bool only_likely = likely != nullptr && likely->is_ready() && ++likely->polls % 8 != 0;
  const bool moved = only_likely && connections_.progress(*likely);
  lock.unlock();
  finish_poll(only_likely ? moved : connections_.progress_all(ConnectionManager::IfBusy::skip));
  lock.lock();
}

}  // namespace shoal::detail
