#include "transport/net/net_transport.hpp"

#include <algorithm>
#include <thread>

#include "base/log.hpp"
#include "support/thread.hpp"
#include "transport/net/graceful_shutdown.hpp"

namespace shoal::detail {

using namespace std::chrono_literals;

NetTransport::NetTransport(std::unique_ptr<NetBackend> backend, int rank, Key key,
                           Addresses addresses, std::vector<int> remote, RankRecord& record,
                           const Settings& settings, const MakeMessageTransport& make_messages,
                           ShmAllocator* allocator)
    : teardown_(record.teardown),
      remote_(std::move(remote)),
      timeout_(settings.timeout),
      connections_(std::move(backend), rank, key, std::move(addresses), settings.keep_alive, *this),
      relay_(allocator != nullptr ? std::make_unique<StatusRelay>(*allocator, connections_)
                                  : nullptr),
      poller_(connections_, record.doorbell,
              [this] {
                handle_deferred_frames();
                if (relay_) relay_->poll();
              }),
      tcp_(connections_, poller_, *this),
      other_(make_messages ? make_messages(*this, record.doorbell) : nullptr),
      messages_(other_ ? other_.get() : &tcp_) {
  exit_hook_.emplace([this] { shut_down(); });
  poller_.start_thread();
}

NetTransport::~NetTransport() {
  exit_hook_.reset();
  poller_.stop_thread();
  shut_down();
}

void NetTransport::shut_down() try {
  const NoCancellation no_cancellation;
  // A signal handler that exits may have interrupted this very thread, with a lock held.
  const Clock::time_point limit = Clock::now() + 1s;
  if (!connections_.can_lock(limit) || !tcp_.can_lock(limit) || !can_lock_by(mutex_, limit)) return;
  const auto pause = [&] {
    handle_deferred_frames();
    std::this_thread::sleep_for(200us);
  };
  for (const Clock::time_point deadline = deadline_after(timeout_);
       !messages_->flush() && Clock::now() < deadline; pause()) {
    GracefulShutdown::keep_connections_moving(connections_);
  }
  for (GracefulShutdown shutdown(connections_, remote_, timeout_); shutdown.advance();) pause();
  messages_->stop();
} catch (const std::exception& error) {
  warn(error.what());
}

void NetTransport::poll() {
  poller_.poll(ConnectionManager::IfBusy::wait);
  if (other_) other_->poll();
}

void NetTransport::before_sleep() {
  poller_.before_sleep();
  if (other_) other_->before_sleep();
}

void NetTransport::set_rate(int network, double bytes_per_second) {
  connections_.backend().set_rate(network, bytes_per_second);
}

void NetTransport::open(const ControlBlock& control_block) {
  const std::lock_guard lock(mutex_);
  groups_[control_block.id].control_block = &control_block;
}

bool NetTransport::is_remote(int rank) const { return std::ranges::binary_search(remote_, rank); }

void NetTransport::retire(const ControlBlock& control_block) {
  const NoCancellation no_cancellation;
  std::vector<int> members;
  std::vector<RetiredGroups::SentCounts> sent;
  for (const ControlBlock::Member& member : control_block.members()) {
    if (!is_remote(member.world_rank)) continue;
    members.push_back(member.world_rank);
    const MessageCounts counts = messages_->messages_sent(control_block.id, member.world_rank);
    if (counts != MessageCounts{}) sent.push_back({member.world_rank, counts});
  }
  std::unique_lock lock(mutex_);
  groups_.erase(control_block.id);
  const RetiredGroups::Notice notice =
      retired_.add(control_block, std::move(members), std::move(sent));
  lock.unlock();
  messages_->retire(control_block.id);
  for (const int peer : notice.peers) {
    try {
      const PeerLock peer_lock = connections_.lock(peer);
      connections_.send_control(peer, {.kind = Frame::Kind::retired, .group = notice.group});
    } catch (const Error&) {
      // No descriptor is free, so the summary stays until the member's own frame comes.
    }
  }
}

void NetTransport::on_retired(int peer, const Frame& frame) {
  {
    const std::lock_guard lock(mutex_);
    if (!retired_.contains(frame.group)) return;
    retired_.note_retired_by(frame.group, peer);
  }
  if (frame.kind == Frame::Kind::retired)
    connections_.send_control(peer, {.kind = Frame::Kind::retired_ack, .group = frame.group});
}

bool NetTransport::is_too_late(std::uint64_t group, int peer, Signature signature) {
  std::unique_lock lock(mutex_);
  if (groups_.contains(group) || !retired_.contains(group)) return false;
  const std::optional<std::string> warning = retired_.explain_message(group, peer, signature);
  lock.unlock();
  const NoCancellation no_cancellation;
  if (warning) warn(*warning);
  return true;
}

void NetTransport::send_blob(int peer, std::span<const std::byte> blob) {
  const NoCancellation no_cancellation;
  const PeerLock lock = connections_.lock(peer);
  const Frame frame{.kind = Frame::Kind::blob, .bytes = static_cast<std::uint32_t>(blob.size())};
  connections_.send_control(peer, frame, blob.data());
}

void NetTransport::report_unreachable(int peer) {
  const NoCancellation no_cancellation;
  const PeerLock lock = connections_.lock(peer);
  connections_.presume_dead(peer, StreamState::broken);
}

void NetTransport::on_header(PeerConnection& connection, const Frame& frame) {
  if (frame.kind == Frame::Kind::data || frame.kind == Frame::Kind::credit)
    return other_ ? connection.close() : tcp_.on_header(connection, frame);
  connection.control_payload.resize(frame.bytes);
  connection.receive_into(connection.control_payload.data());
}

void NetTransport::on_frame(PeerConnection& connection, const Frame& frame) {
  using Kind = Frame::Kind;
  switch (frame.kind) {
    case Kind::data:
    case Kind::credit: return tcp_.on_frame(connection, frame);
    case Kind::teardown:
    case Kind::snapshot: return on_status(connection, frame);
    case Kind::retired:
    case Kind::retired_ack: return on_retired(connection.peer, frame);
    case Kind::connected:
    case Kind::close: return;
    case Kind::probe:
    case Kind::lost_peer:
    case Kind::report_request:
    case Kind::report:
    case Kind::blob: break;
  }
  const std::lock_guard lock(mutex_);
  // A rank that was stopped finds many requests, and one answer serves them all.
  const auto is_same = [&](const DeferredFrame& each) {
    return each.peer == connection.peer && each.frame.kind == Kind::report_request;
  };
  if (frame.kind == Kind::report_request && std::ranges::any_of(deferred_, is_same)) return;
  deferred_.push_back({connection.peer, frame, std::move(connection.control_payload)});
  ++unhandled_frames_;
}

// One thread at a time handles them, which keeps their order. No other waits for it.
void NetTransport::handle_deferred_frames() {
  while (unhandled_frames_ != 0 && !is_handling_frame_.exchange(true)) {
    std::exception_ptr error;
    if (std::unique_lock lock(mutex_); !deferred_.empty()) {
      const DeferredFrame deferred = std::move(deferred_.front());
      deferred_.pop_front();
      lock.unlock();
      try {
        handle(deferred);
      } catch (...) {
        error = std::current_exception();
      }
      --unhandled_frames_;
    }
    is_handling_frame_ = false;
    if (error) std::rethrow_exception(error);
  }
}

void NetTransport::handle(const DeferredFrame& deferred) {
  const NoCancellation no_cancellation;
  const auto& [peer, frame, payload] = deferred;
  if (frame.kind == Frame::Kind::probe) return answer_probe(peer, frame.group);
  if (frame.kind == Frame::Kind::lost_peer) return on_lost_peer(peer, frame.group);
  if (frame.kind == Frame::Kind::blob) return messages_->on_blob(peer, payload);
  if (!relay_) return;
  frame.kind == Frame::Kind::report ? relay_->on_answer(peer, payload) : relay_->on_request(peer);
}

}  // namespace shoal::detail
