#include "transport/ucx/worker.hpp"

#include <algorithm>
#include <utility>

#include "base/fail.hpp"
#include "base/process.hpp"
#include "support/clock.hpp"
#include "support/thread.hpp"

namespace shoal::detail {

UcxWorker::ForkGuard::ForkGuard() {
  if (count_ > 0 && process_ != process_id()) {
    fail(ErrorCode::forked,
         "init: UCX cannot start in a process that was forked while its parent used UCX. "
         "Fork earlier, call exec, or use SHOAL_TRANSPORT=tcp.");
  }
  process_ = process_id();
  ++count_;
}

UcxWorker::UcxWorker() {
  start();
  ucp_.check(ucp_.worker_get_efd(handle(), &events_), "report events");
  ucp_address_t* address = nullptr;
  std::size_t bytes = 0;
  ucp_.check(ucp_.worker_get_address(handle(), &address, &bytes), "tell its address");
  address_.assign(reinterpret_cast<const char*>(address), bytes);
  ucp_.worker_release_address(handle(), address);
}

void UcxWorker::start() {
  // UCX's thread inherits this mask, and must not take the program's signals.
  const SignalsBlocked blocked;
  ucp_config_t* config = nullptr;
  ucp_.check(ucp_.config_read(nullptr, nullptr, &config), "read its settings");
  // These settings are optional, so errors are ignored. Our credit has already made room at the
  // receiver, so a rendezvous gains nothing.
  ucp_.config_modify(config, "RNDV_THRESH", "inf");
  // A blocking connect would hold up the rank, and 1.13 aborts if the peer dies just after one.
  // Versions differ in the name.
  for (const char* name : {"CONN_NB", "TCP_CONN_NB"}) ucp_.config_modify(config, name, "y");
  ucp_params_t wanted{};
  wanted.field_mask = UCP_PARAM_FIELD_FEATURES;
  wanted.features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP;
  ucp_context_h context = nullptr;
  const ucs_status_t status =
      ucp_.init_version(UCP_API_MAJOR, UCP_API_MINOR, &wanted, config, &context);
  ucp_.config_release(config);
  ucp_.check(status, "start");
  context_.reset(context);

  ucp_worker_params_t params{};
  params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  params.thread_mode = UCS_THREAD_MODE_SERIALIZED;
  ucp_worker_h worker = nullptr;
  ucp_.check(ucp_.worker_create(context, &params, &worker), "create a worker");
  worker_.reset(worker);
}

// A flow's id is random, and told only to a peer that has shown the job's key.
void UcxWorker::receive_messages() {
  ucp_tag_recv_info_t next{};
  while (ucp_.tag_probe_nb(handle(), 0, /*any tag*/ 0, /*remove=*/0, &next) != nullptr) {
    const auto found = flows_.find(next.sender_tag);
    if (found == flows_.end()) {
      discard_message(handle(), next.sender_tag);
    } else {
      found->second.receive(handle(), next.length);
    }
  }
}

UcxFlow& UcxWorker::open_flow() {
  std::uint64_t id = 0;
  while (id == 0 || flows_.contains(id)) id = random_word();
  // Reserve now, so that `abandon` cannot throw.
  abandoned_.reserve(flows_.size() + 1);
  UcxFlow& flow = flows_.try_emplace(id, id).first->second;
  if (!worker_) flow.close();
  return flow;
}

// UCX reuses a connection that the peer made, and 1.13 aborts if that has ended unnoticed.
void UcxWorker::connect(UcxFlow& flow, const void* address, std::uint64_t peer_id) {
  for (int attempt = 0, quiet = 0; attempt < 100 && quiet < 3; ++attempt)
    quiet = progress() ? 0 : quiet + 1;
  flow.connect(handle(), address, peer_id);
}

void UcxWorker::abandon(UcxFlow& flow) {
  disarm();
  flow.close();
  abandoned_.push_back(flow.id());
}

bool UcxWorker::progress() {
  disarm();
  if (!worker_) return false;
  moved_ = ucp_.worker_progress(handle()) != 0;
  receive_messages();
  std::erase_if(abandoned_,
                [&](std::uint64_t id) { return flows_.at(id).is_idle() && flows_.erase(id) != 0; });
  return moved_;
}

bool UcxWorker::arm() {
  if (!worker_) return true;
  // UCX signals only new events, so the old ones must have run out.
  if (moved_) return false;
  const ucs_status_t status = ucp_.worker_arm(handle());
  if (status == UCS_ERR_BUSY) return false;
  ucp_.check(status, "wait for events");
  return armed_ = true;
}

void UcxWorker::disarm() {
  if (std::exchange(armed_, false) && worker_) ucp_.worker_signal(handle());
}

// A worker must not be left at exit, when UCX's destructors free the tables that it uses.
void UcxWorker::stop() {
  if (!worker_) return;
  const NoCancellation no_cancellation;
  for (auto& [id, flow] : flows_) flow.close();
  const auto is_busy = [](const auto& each) { return each.second.has_requests(); };
  const Clock::time_point limit = Clock::now() + std::chrono::seconds(1);
  while ((progress() || std::ranges::any_of(flows_, is_busy)) && Clock::now() < limit) {
  }
  worker_.reset();
  context_.reset();
}

}  // namespace shoal::detail
