// An ordered stream of bytes, made of UCX's tagged messages. Unlike its streams and active
// messages, these need no handshake over TCP, during which UCX 1.13 aborts if the peer goes.
#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "transport/ucx/library.hpp"

namespace shoal::detail {

// A flow moves only while its worker progresses. UCX points at it until it is closed and idle.
class UcxFlow {
 public:
  explicit UcxFlow(std::uint64_t id) : id_(id) {}
  UcxFlow(const UcxFlow&) = delete;
  UcxFlow& operator=(const UcxFlow&) = delete;

  std::uint64_t id() const { return id_; }
  // Connects to the flow `peer_id` of the worker at `address`. Until then nothing can be written.
  void connect(ucp_worker_h worker, const void* address, std::uint64_t peer_id);
  // Receives the next message whose tag is this flow's id. Its length is `bytes`.
  void receive(ucp_worker_h worker, std::size_t bytes);

  std::size_t write(std::span<const iovec> pieces);
  std::size_t read(std::span<const iovec> pieces);
  // How many of the bytes written the peer has yet to confirm. Starts a flush if there are any.
  std::uint64_t unacknowledged();
  // Drops what is unsent. From then on, writes vanish.
  void close();

  bool has_failed() const { return failed_ && !closed_; }
  bool has_input() const { return !inbox_.empty() && inbox_.front().whole; }
  bool has_room() const { return closed_ || (endpoint_ != nullptr && !failed_ && !sending_); }
  bool is_flushing() const { return flushing_; }
  bool has_requests() const { return requests_ != 0; }
  // Stays false if the peer died in the middle of a message.
  bool is_idle() const;

 private:
  static constexpr std::size_t longest_message = 256 << 10;

  struct InboxEntry {
    std::vector<std::byte> bytes;
    bool whole = false;
  };

  // Whether the request is still in progress, so that its callback will come.
  bool is_pending(ucs_status_ptr_t request);
  void finish(void* request, ucs_status_t status);

  const Ucp& ucp_ = Ucp::get();
  std::uint64_t id_;
  std::uint64_t peer_id_ = 0;
  ucp_ep_h endpoint_ = nullptr;
  int requests_ = 0;
  bool failed_ = false;
  bool closed_ = false;
  bool sending_ = false;
  bool flushing_ = false;
  std::uint64_t written_ = 0;
  std::uint64_t flushing_until_ = 0;
  std::uint64_t acknowledged_ = 0;
  std::vector<std::byte> outbox_;
  std::deque<InboxEntry> inbox_;
  std::size_t taken_ = 0;  // The bytes already read of the first message.
};

// Drops the next message with this tag.
void discard_message(ucp_worker_h worker, std::uint64_t tag);

}  // namespace shoal::detail
