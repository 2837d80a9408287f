// The bytes on their way through one UCX endpoint.
#pragma once

#include <sys/uio.h>

#include <array>
#include <cstddef>
#include <span>
#include <vector>

#include "transport/ucx/library.hpp"

namespace shoal::detail {

// It moves only while its worker progresses. UCX points at it until it is closed and idle.
class UcxFlow {
 public:
  // `params` names the peer. Without a worker, the flow is closed from the start.
  UcxFlow(ucp_worker_h worker, ucp_ep_params_t params);
  UcxFlow(const UcxFlow&) = delete;
  UcxFlow& operator=(const UcxFlow&) = delete;

  std::size_t write(std::span<const iovec> pieces);
  std::size_t read(std::span<const iovec> pieces);
  bool has_delivered();
  // Drops what is unsent. From then on, writes vanish.
  void close();

  ucs_status_t error() const { return error_; }
  bool has_input() const { return taken_ < inbox_.size(); }
  // One send at a time, since UCX 1.13 can reorder those that wait for the connection.
  bool has_room() const { return error_ == UCS_OK && !sending_; }
  bool is_idle() const { return requests_ == 0; }

 private:
  static constexpr std::size_t most_unsent = 256 << 10;

  // Whether the operation goes on, so that its callback will come.
  bool is_pending(ucs_status_ptr_t request);
  void finish(void* request, ucs_status_t status);
  void note(ucs_status_t status);
  void receive();
  void keep(std::size_t bytes);

  const Ucp& ucp_ = Ucp::get();
  ucp_ep_h endpoint_ = nullptr;
  ucs_status_t error_ = UCS_OK;
  int requests_ = 0;
  bool sending_ = false;
  bool has_gap_ = false;
  bool flushing_ = false;
  bool written_since_flush_ = false;
  std::array<std::byte, 16 << 10> landing_;
  std::vector<std::byte> outbox_;
  std::vector<std::byte> inbox_;
  std::size_t taken_ = 0;
};

}  // namespace shoal::detail
