#include "transport/ucx/flow.hpp"

#include <algorithm>
#include <utility>

namespace shoal::detail {
namespace {

ucp_request_param_t ucx_send_request(void* user_data, ucp_send_nbx_callback_t done,
                                     std::uint32_t flags) {
  ucp_request_param_t param{};
  param.op_attr_mask =
      UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_FLAGS;
  param.user_data = user_data;
  param.cb.send = done;
  param.flags = flags;
  return param;
}

// True if the message is complete at once. Otherwise `whole`, unless null, reports its completion.
bool receive_message(ucp_worker_h worker, std::uint64_t tag, std::span<std::byte> bytes,
                     bool* whole) {
  ucp_request_param_t param{};
  param.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
  param.user_data = whole;
  param.cb.recv = [](void* request, ucs_status_t status, const ucp_tag_recv_info_t*, void* flag) {
    if (flag != nullptr) *static_cast<bool*>(flag) = status == UCS_OK;
    Ucp::get().request_free(request);
  };
  const Ucp& ucp = Ucp::get();
  ucp_tag_recv_info_t info{};
  ucp_tag_message_h message = ucp.tag_probe_nb(worker, tag, UINT64_MAX, /*remove=*/1, &info);
  return ucp.tag_msg_recv_nbx(worker, bytes.data(), bytes.size(), message, &param) == nullptr;
}

}  // namespace

void discard_message(ucp_worker_h worker, std::uint64_t tag) {
  receive_message(worker, tag, {}, nullptr);
}

void UcxFlow::connect(ucp_worker_h worker, const void* address, std::uint64_t peer_id) {
  if (closed_) return;
  peer_id_ = peer_id;
  ucp_ep_params_t params{};
  params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER;
  params.address = static_cast<const ucp_address_t*>(address);
  // In any other mode, UCX aborts the process when a peer dies.
  params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
  params.err_handler.arg = this;
  params.err_handler.cb = [](void* self, ucp_ep_h, ucs_status_t) {
    static_cast<UcxFlow*>(self)->failed_ = true;
  };
  ucp_ep_h endpoint = nullptr;
  if (ucp_.ep_create(worker, &params, &endpoint) == UCS_OK) {
    endpoint_ = endpoint;
  } else {
    failed_ = true;
  }
}

bool UcxFlow::is_pending(ucs_status_ptr_t request) {
  if (UCS_PTR_IS_ERR(request)) failed_ = true;
  if (!UCS_PTR_IS_PTR(request)) return false;
  ++requests_;
  return true;
}

void UcxFlow::finish(void* request, ucs_status_t status) {
  --requests_;
  if (status != UCS_OK) failed_ = true;
  ucp_.request_free(request);
}

void UcxFlow::receive(ucp_worker_h worker, std::size_t bytes) {
  if (closed_) return discard_message(worker, id_);
  // A message that is too long or lost never becomes whole, so nothing after it is read.
  InboxEntry& message =
      inbox_.emplace_back(InboxEntry{std::vector<std::byte>(std::min(bytes, longest_message))});
  if (receive_message(worker, id_, message.bytes, &message.whole)) message.whole = true;
}

bool UcxFlow::is_idle() const {
  return requests_ == 0 && std::ranges::all_of(inbox_, &InboxEntry::whole);
}

std::size_t UcxFlow::read(std::span<const iovec> pieces) {
  std::size_t moved = 0;
  for (const iovec& piece : pieces) {
    std::span room(static_cast<std::byte*>(piece.iov_base), piece.iov_len);
    while (!room.empty() && has_input()) {
      const auto rest = std::span(inbox_.front().bytes).subspan(taken_);
      const std::size_t bytes = std::min(room.size(), rest.size());
      std::copy_n(rest.begin(), bytes, room.begin());
      room = room.subspan(bytes);
      moved += bytes;
      taken_ += bytes;
      if (bytes < rest.size()) continue;
      inbox_.pop_front();
      taken_ = 0;
    }
  }
  return moved;
}

// The caller may reuse its memory at once, so UCX gets a copy.
std::size_t UcxFlow::write(std::span<const iovec> pieces) {
  if (closed_) {
    std::size_t bytes = 0;
    for (const iovec& piece : pieces) bytes += piece.iov_len;
    return bytes;
  }
  if (!has_room()) return 0;
  outbox_.clear();
  for (const iovec& piece : pieces) {
    const auto* first = static_cast<const std::byte*>(piece.iov_base);
    const std::size_t bytes = std::min(piece.iov_len, longest_message - outbox_.size());
    outbox_.insert(outbox_.end(), first, first + bytes);
  }
  const auto sent = [](void* request, ucs_status_t status, void* self) {
    static_cast<UcxFlow*>(self)->sending_ = false;
    static_cast<UcxFlow*>(self)->finish(request, status);
  };
  const ucp_request_param_t param = ucx_send_request(this, sent, 0);
  written_ += outbox_.size();
  sending_ =
      is_pending(ucp_.tag_send_nbx(endpoint_, outbox_.data(), outbox_.size(), peer_id_, &param));
  return outbox_.size();
}

std::uint64_t UcxFlow::unacknowledged() {
  if (closed_) return 0;
  if (!flushing_ && !failed_) acknowledged_ = flushing_until_;
  if (!flushing_ && !failed_ && acknowledged_ != written_) {
    const auto flushed = [](void* request, ucs_status_t status, void* self) {
      static_cast<UcxFlow*>(self)->flushing_ = false;
      static_cast<UcxFlow*>(self)->finish(request, status);
    };
    const ucp_request_param_t param = ucx_send_request(this, flushed, 0);
    flushing_until_ = written_;
    flushing_ = is_pending(ucp_.ep_flush_nbx(endpoint_, &param));
    if (!flushing_ && !failed_) acknowledged_ = written_;
  }
  return written_ - acknowledged_;
}

void UcxFlow::close() {
  closed_ = true;
  if (endpoint_ == nullptr) return;
  const auto closed = [](void* request, ucs_status_t status, void* self) {
    static_cast<UcxFlow*>(self)->finish(request, status);
  };
  const ucp_request_param_t param = ucx_send_request(this, closed, UCP_EP_CLOSE_FLAG_FORCE);
  is_pending(ucp_.ep_close_nbx(std::exchange(endpoint_, nullptr), &param));
}

}  // namespace shoal::detail
