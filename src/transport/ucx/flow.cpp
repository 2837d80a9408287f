#include "transport/ucx/flow.hpp"

#include <algorithm>
#include <new>
#include <utility>

namespace shoal::detail {
namespace {

ucp_request_param_t ucx_request_for(void* user_data) {
  ucp_request_param_t param{};
  param.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
  param.user_data = user_data;
  return param;
}

}  // namespace

UcxFlow::UcxFlow(ucp_worker_h worker, ucp_ep_params_t params) {
  if (worker == nullptr) return;
  params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
  params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
  params.err_handler.arg = this;
  params.err_handler.cb = [](void* self, ucp_ep_h, ucs_status_t status) {
    static_cast<UcxFlow*>(self)->error_ = status;
  };
  ucp_ep_h endpoint = nullptr;
  error_ = ucp_.ep_create(worker, &params, &endpoint);
  if (error_ != UCS_OK) return;
  endpoint_ = endpoint;
  receive();
}

void UcxFlow::note(ucs_status_t status) {
  if (error_ == UCS_OK && endpoint_ != nullptr) error_ = status;
}

bool UcxFlow::is_pending(ucs_status_ptr_t request) {
  if (UCS_PTR_IS_ERR(request)) note(UCS_PTR_STATUS(request));
  if (!UCS_PTR_IS_PTR(request)) return false;
  ++requests_;
  return true;
}

void UcxFlow::finish(void* request, ucs_status_t status) {
  --requests_;
  note(status);
  ucp_.request_free(request);
}

// UCX discards what it holds for an endpoint that fails, which would lose a peer's last words. So a
// receive is always posted.
void UcxFlow::receive() {
  ucp_request_param_t param = ucx_request_for(this);
  param.cb.recv_stream = [](void* request, ucs_status_t status, std::size_t bytes, void* self) {
    auto& flow = *static_cast<UcxFlow*>(self);
    flow.finish(request, status);
    if (status != UCS_OK) return;
    flow.keep(bytes);
    flow.receive();
  };
  while (endpoint_ != nullptr) {
    std::size_t bytes = 0;
    void* const request =
        ucp_.stream_recv_nbx(endpoint_, landing_.data(), landing_.size(), &bytes, &param);
    if (is_pending(request) || request != nullptr) return;
    keep(bytes);
  }
}

void UcxFlow::keep(std::size_t bytes) try {
  if (has_gap_) return;
  if (taken_ >= inbox_.size() / 2)
    inbox_.erase(inbox_.begin(), inbox_.begin() + std::exchange(taken_, 0));
  inbox_.insert(inbox_.end(), landing_.begin(), landing_.begin() + bytes);
} catch (const std::bad_alloc&) {
  // Nothing may unwind through UCX, and nothing may be read from beyond the gap.
  note(UCS_ERR_NO_MEMORY);
  has_gap_ = true;
}

std::size_t UcxFlow::read(std::span<const iovec> pieces) {
  const std::size_t before = taken_;
  for (const iovec& piece : pieces) {
    const std::size_t bytes = std::min(piece.iov_len, inbox_.size() - taken_);
    std::copy_n(inbox_.begin() + taken_, bytes, static_cast<std::byte*>(piece.iov_base));
    taken_ += bytes;
  }
  return taken_ - before;
}

// The caller may reuse its memory at once, so UCX gets a copy.
std::size_t UcxFlow::write(std::span<const iovec> pieces) {
  if (!has_room()) return 0;
  outbox_.clear();
  for (const iovec& piece : pieces) {
    const auto* first = static_cast<const std::byte*>(piece.iov_base);
    const std::size_t bytes = std::min(piece.iov_len, most_unsent - outbox_.size());
    outbox_.insert(outbox_.end(), first, first + bytes);
  }
  if (endpoint_ == nullptr) return outbox_.size();
  ucp_request_param_t param = ucx_request_for(this);
  param.cb.send = [](void* request, ucs_status_t status, void* self) {
    static_cast<UcxFlow*>(self)->sending_ = false;
    static_cast<UcxFlow*>(self)->finish(request, status);
  };
  written_since_flush_ = true;
  sending_ = is_pending(ucp_.stream_send_nbx(endpoint_, outbox_.data(), outbox_.size(), &param));
  return outbox_.size();
}

bool UcxFlow::has_delivered() {
  if (endpoint_ == nullptr || error_ != UCS_OK) return true;
  if (sending_) return false;
  if (!flushing_ && std::exchange(written_since_flush_, false)) {
    ucp_request_param_t param = ucx_request_for(this);
    param.cb.send = [](void* request, ucs_status_t status, void* self) {
      static_cast<UcxFlow*>(self)->flushing_ = false;
      static_cast<UcxFlow*>(self)->finish(request, status);
    };
    flushing_ = is_pending(ucp_.ep_flush_nbx(endpoint_, &param));
  }
  return !flushing_;
}

void UcxFlow::close() {
  if (endpoint_ == nullptr) return;
  ucp_request_param_t param = ucx_request_for(this);
  param.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
  param.flags = UCP_EP_CLOSE_FLAG_FORCE;
  param.cb.send = [](void* request, ucs_status_t status, void* self) {
    static_cast<UcxFlow*>(self)->finish(request, status);
  };
  is_pending(ucp_.ep_close_nbx(std::exchange(endpoint_, nullptr), &param));
}

}  // namespace shoal::detail
