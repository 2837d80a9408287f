#include "transport/ucx/worker.hpp"

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "support/thread.hpp"

namespace shoal::detail::ucx {
namespace {

constexpr unsigned active_message_id = 0;
constexpr std::size_t max_spare_operations = 64;
// By then, whatever the peer sent before it left its endpoint has arrived.
constexpr std::chrono::seconds abandoned_lifetime(10);

static_assert(sizeof(iovec) == sizeof(ucp_dt_iov_t) &&
              offsetof(iovec, iov_len) == offsetof(ucp_dt_iov_t, length));

ucp_request_param_t request_for(Operation& operation) {
  ucp_request_param_t param{};
  param.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
  param.user_data = &operation;
  return param;
}

}  // namespace

Worker::Worker(const Context& context, Handler handler) : handler_(std::move(handler)) {
  // UCX may start its thread here.
  const SignalsBlocked blocked;
  ucp_worker_params_t params{};
  params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  params.thread_mode = UCS_THREAD_MODE_SERIALIZED;
  ucp_worker_h worker = nullptr;
  ucp_.check(ucp_.worker_create(context.handle(), &params, &worker), "create a worker");
  worker_.reset(worker);

  ucp_am_handler_param_t handling{};
  handling.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                        UCP_AM_HANDLER_PARAM_FIELD_ARG | UCP_AM_HANDLER_PARAM_FIELD_FLAGS;
  handling.id = active_message_id;
  handling.flags = UCP_AM_FLAG_WHOLE_MSG;
  handling.cb = on_active_message;
  handling.arg = this;
  ucp_.check(ucp_.set_am_handler(worker, &handling), "receive messages");
  ucp_.check(ucp_.worker_get_efd(worker, &events_), "report events");
  ucp_address_t* address = nullptr;
  std::size_t bytes = 0;
  ucp_.check(ucp_.worker_get_address(worker, &address, &bytes), "tell its address");
  address_.assign(reinterpret_cast<const char*>(address), bytes);
  ucp_.worker_release_address(worker, address);
}

Worker::~Worker() { park(); }

ucs_status_t Worker::on_active_message(void* self, const void* header, std::size_t header_bytes,
                                       void* data, std::size_t bytes,
                                       const ucp_am_recv_param_t* param) {
  Worker& worker = *static_cast<Worker*>(self);
  Header copy;
  if (worker.is_parked_ || header_bytes != sizeof copy) return UCS_OK;
  std::memcpy(&copy, header, sizeof copy);
  if (copy.is_rendezvous() != ((param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) != 0)) return UCS_OK;
  try {
    if (worker.handler_(copy, {data, bytes})) return UCS_INPROGRESS;
  } catch (const std::exception&) {
    worker.has_lost_input_ = true;
  }
  return UCS_OK;
}

void Worker::on_completion(void* request, ucs_status_t status, void* operation) {
  Operation& ended = *static_cast<Operation*>(operation);
  Worker& worker = *ended.endpoint->worker;
  worker.finish(ended, status);
  worker.ucp_.request_free(request);
}

void Worker::note_failure(int peer) {
  try {
    failed_peers_.push_back(peer);
  } catch (const std::exception&) {
    has_lost_input_ = true;
  }
}

void Worker::progress_until_idle(Clock::duration limit) {
  const Clock::time_point end = Clock::now() + limit;
  for (int idle = 0; idle < 3 && Clock::now() < end;) idle = progress() ? 0 : idle + 1;
}

void Worker::connect(int peer, const std::string& address) {
  // UCX reuses a connection that the peer made, and 1.13 aborts if that has ended unnoticed.
  progress_until_idle(std::chrono::milliseconds(1));
  Endpoint& endpoint =
      *(endpoints_[peer] = std::make_shared<Endpoint>(Endpoint{this, peer, nullptr, 0, {}}));
  ucp_ep_params_t params{};
  params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER;
  params.address = reinterpret_cast<const ucp_address_t*>(address.data());
  // In any other mode, UCX aborts the process when a peer dies.
  params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
  params.err_handler.arg = &endpoint;
  params.err_handler.cb = [](void* argument, ucp_ep_h handle, ucs_status_t) {
    const Endpoint& failed = *static_cast<Endpoint*>(argument);
    if (failed.handle == handle && !failed.abandoned_at) failed.worker->note_failure(failed.peer);
  };
  ucp_ep_h created = nullptr;
  if (ucp_.ep_create(handle(), &params, &created) != UCS_OK) return note_failure(peer);
  endpoint.handle = created;
  Operation& operation = start(Operation::Kind::connect, peer);
  ucp_request_param_t param = request_for(operation);
  param.cb.send = on_completion;
  track(operation, ucp_.ep_flush_nbx(created, &param));
}

void Worker::disconnect(int peer) {
  const auto found = endpoints_.find(peer);
  if (found == endpoints_.end() || found->second->handle == nullptr) return;
  Operation& operation = start(Operation::Kind::close, peer);
  ucp_request_param_t param = request_for(operation);
  param.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
  param.flags = UCP_EP_CLOSE_FLAG_FORCE;
  param.cb.send = on_completion;
  track(operation, ucp_.ep_close_nbx(std::exchange(found->second->handle, nullptr), &param));
}

void Worker::close_silently(Endpoint& endpoint) {
  if (endpoint.handle == nullptr) return;
  ucp_request_param_t param{};
  param.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
  param.flags = UCP_EP_CLOSE_FLAG_FORCE;
  void* const request = ucp_.ep_close_nbx(std::exchange(endpoint.handle, nullptr), &param);
  if (UCS_PTR_IS_PTR(request)) ucp_.request_free(request);
}

// If the endpoint were gone, UCX would dial the peer again to answer a late wireup. Where 1.13 has
// assertions, it aborts if an endpoint fails while such an answer waits.
void Worker::abandon(int peer) {
  const Clock::time_point now = Clock::now();
  while (!abandoned_.empty() && abandoned_.front()->abandoned_at < now - abandoned_lifetime) {
    close_silently(*abandoned_.front());
    abandoned_.erase(abandoned_.begin());
  }
  const auto found = endpoints_.find(peer);
  if (found == endpoints_.end()) return;
  abandoned_.push_back(found->second);
  found->second->abandoned_at = now;
  endpoints_.erase(found);
}

bool Worker::has_operations(int peer) const {
  const auto found = endpoints_.find(peer);
  return found != endpoints_.end() && found->second->operations != 0;
}

bool Worker::uses_buffers_of(std::uint64_t group) const {
  return std::ranges::any_of(pending_, [&](const Operation& each) {
    return each.header.group == group && each.header.is_rendezvous() && !each.buffer;
  });
}

Operation& Worker::start(Operation::Kind kind, int peer) {
  if (spare_.empty()) spare_.emplace_back();
  pending_.splice(pending_.end(), spare_, spare_.begin());
  Operation& operation = pending_.back();
  operation.kind = kind;
  operation.peer = peer;
  operation.header = {};
  operation.endpoint = endpoints_.at(peer);
  operation.position = std::prev(pending_.end());
  ++operation.endpoint->operations;
  return operation;
}

void Worker::track(Operation& operation, ucs_status_ptr_t request) {
  if (!UCS_PTR_IS_PTR(request)) finish(operation, UCS_PTR_STATUS(request));
}

void Worker::finish(Operation& operation, ucs_status_t status) {
  operation.has_failed = status != UCS_OK;
  finished_.splice(finished_.end(), pending_, operation.position);
}

void Worker::pop_finished() {
  --finished_.front().endpoint->operations;
  finished_.front().endpoint.reset();
  finished_.front().buffer.reset();
  spare_.splice(spare_.begin(), finished_, finished_.begin());
  if (spare_.size() > max_spare_operations) spare_.pop_back();
}

void Worker::submit(Operation& operation, iovec piece, std::uint32_t flags) {
  ucp_request_param_t param = request_for(operation);
  param.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
  param.flags = flags;
  param.cb.send = on_completion;
  track(operation,
        ucp_.am_send_nbx(operation.endpoint->handle, active_message_id, &operation.header,
                         sizeof(Header), piece.iov_base, piece.iov_len, &param));
}

void Worker::greet(int peer, const Header& header) {
  Operation& operation = start(Operation::Kind::send, peer);
  operation.header = header;
  submit(operation, {}, UCP_AM_SEND_FLAG_EAGER | UCP_AM_SEND_FLAG_REPLY);
}

void Worker::send(int peer, const Header& header, iovec piece, Buffer buffer) {
  Operation& operation = start(Operation::Kind::send, peer);
  operation.header = header;
  operation.buffer = std::move(buffer);
  submit(operation, piece, header.is_rendezvous() ? UCP_AM_SEND_FLAG_RNDV : UCP_AM_SEND_FLAG_EAGER);
}

void Worker::receive(int peer, const Header& header, void* descriptor,
                     std::span<const iovec> pieces, Buffer buffer) {
  Operation& operation = start(Operation::Kind::receive, peer);
  operation.header = header;
  operation.buffer = std::move(buffer);
  operation.pieces.assign(pieces.begin(), pieces.end());
  ucp_request_param_t param = request_for(operation);
  param.cb.recv_am = [](void* request, ucs_status_t status, std::size_t, void* argument) {
    on_completion(request, status, argument);
  };
  iovec target = pieces.front();
  if (pieces.size() > 1) {
    param.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
    param.datatype = ucp_dt_make_iov();
    target = {operation.pieces.data(), pieces.size()};
  }
  track(operation,
        ucp_.am_recv_data_nbx(handle(), descriptor, target.iov_base, target.iov_len, &param));
}

bool Worker::arm() {
  const ucs_status_t status = ucp_.worker_arm(handle());
  if (status == UCS_ERR_BUSY) return false;
  ucp_.check(status, "wait for events");
  return true;
}

// UCX cannot cancel a rendezvous. But software transports touch memory only in `progress`, and
// closing an endpoint stops an RDMA adapter.
void Worker::park() noexcept {
  if (std::exchange(is_parked_, true)) return;
  // Reads through cma need no peer, and UCX asserts that none is queued when it is destroyed.
  progress_until_idle(std::chrono::milliseconds(300));
  for (const auto& [peer, endpoint] : endpoints_) close_silently(*endpoint);
  for (const auto& endpoint : abandoned_) close_silently(*endpoint);
}

}  // namespace shoal::detail::ucx
