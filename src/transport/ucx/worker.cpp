// The carrier over UCX: one worker, with an endpoint for each wire.
#include <sys/eventfd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <future>
#include <list>
#include <utility>

#include "base/fail.hpp"
#include "base/process.hpp"
#include "transport/net/carrier.hpp"
#include "transport/ucx/flow.hpp"

namespace shoal::detail {
namespace {

// UCX's thread inherits the mask of whoever starts it, and must not take the program's signals.
class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before_);
  }
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

// A child that was forked while UCX was in use lacks its thread, and would wait for it for ever.
class UcxUse {
 public:
  UcxUse() {
    if (count_ > 0 && process_ != process_id()) {
      fail(ErrorCode::forked,
           "init: UCX cannot start in a process that was forked while its parent used UCX. "
           "Fork earlier, call exec, or use SHOAL_TRANSPORT=tcp.");
    }
    process_ = process_id();
    ++count_;
  }
  UcxUse(const UcxUse&) = delete;
  UcxUse& operator=(const UcxUse&) = delete;
  ~UcxUse() { --count_; }

 private:
  // UCX's thread belongs to the process, and so must these.
  static inline std::atomic<int> count_;
  static inline std::atomic<std::uint64_t> process_;
};

// Keeps UCX's thread waiting in a handler of ours. UCX 1.13 would otherwise hand a half-accepted
// connection to a listener that has been freed, until the worker is gone too.
class UcxPause {
 public:
  // `event` is an eventfd that nobody else writes.
  explicit UcxPause(int event) : event_(event) {
    const auto hold = [](int event, ucs_event_set_types_t, void* self) {
      eventfd_t count = 0;
      if (eventfd_read(event, &count) != 0) return;
      auto& pause = *static_cast<UcxPause*>(self);
      pause.begun_.set_value();
      pause.over_.get_future().wait();
    };
    const std::future<void> begun = begun_.get_future();
    added_ = Ucp::get().add_handler(UCS_ASYNC_MODE_THREAD_SPINLOCK, event_, UCS_EVENT_SET_EVREAD,
                                    hold, this, nullptr) == UCS_OK;
    if (added_ && eventfd_write(event_, 1) == 0) begun.wait_for(std::chrono::seconds(10));
  }
  ~UcxPause() {
    over_.set_value();
    if (added_) Ucp::get().remove_handler(event_, /*sync=*/1);
  }

 private:
  int event_;
  bool added_ = false;
  std::promise<void> begun_;
  std::promise<void> over_;
};

ucs_sock_addr_t ucx_address(const Endpoint& endpoint, sockaddr_storage& storage) {
  return {reinterpret_cast<const sockaddr*>(&storage), endpoint.fill(storage)};
}

Wire::State state_after_ucx(ucs_status_t error) {
  if (error == UCS_ERR_NOT_CONNECTED || error == UCS_ERR_REJECTED) return Wire::State::refused;
  // A time-out is also what UCX calls a connection that its peer has reset.
  const bool silent = error == UCS_ERR_UNREACHABLE;
  return silent ? Wire::State::silent : Wire::State::closed;
}

class UcxCarrier final : public Carrier {
 public:
  UcxCarrier() {
    if (!idle_) fail_system("create an event");
    const SignalsBlocked blocked;
    ucp_config_t* config = nullptr;
    ucp_.check(ucp_.config_read(nullptr, nullptr, &config), "read its settings");
    ucp_params_t wanted{};
    wanted.field_mask = UCP_PARAM_FIELD_FEATURES;
    wanted.features = UCP_FEATURE_STREAM | UCP_FEATURE_WAKEUP;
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
    ucp_.check(ucp_.worker_get_efd(worker, &events_), "report events");
  }
  ~UcxCarrier() override { stop(); }

  std::uint16_t listen(const Endpoint& address, double /*bytes_per_second*/) override {
    const SignalsBlocked blocked;
    sockaddr_storage storage{};
    ucp_listener_params_t params{};
    params.field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER;
    params.sockaddr = ucx_address(address, storage);
    params.conn_handler.arg = this;
    params.conn_handler.cb = [](ucp_conn_request_h request, void* self) {
      static_cast<UcxCarrier*>(self)->callers_.push_back(request);
    };
    ucp_listener_h listener = nullptr;
    ucp_.check(ucp_.listener_create(worker_.get(), &params, &listener),
               "listen at " + address.host());
    listeners_.emplace_back(listener, ucp_.listener_destroy);
    ucp_listener_attr_t bound{};
    bound.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR;
    ucp_.check(ucp_.listener_query(listener, &bound), "tell its port");
    return Endpoint::of(reinterpret_cast<const sockaddr*>(&bound.sockaddr)).value().port;
  }

  // UCX sizes its own buffers.
  void set_rate(int /*network*/, double /*bytes_per_second*/) override {}

  std::unique_ptr<Wire> dial(int /*network*/, const Endpoint& peer) override {
    sockaddr_storage storage{};
    ucp_ep_params_t params{};
    params.field_mask = UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR;
    params.flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER;
    params.sockaddr = ucx_address(peer, storage);
    return std::make_unique<UcxWire>(*this, params);
  }

  void poll(std::vector<std::unique_ptr<Wire>>& accepted, std::vector<Wire*>& ready) override {
    progress();
    for (UcxWire* wire : wires_) {
      if (wire->has_news()) ready.push_back(wire);
    }
    accept(accepted);
    closing_.remove_if([](const UcxFlow& flow) { return flow.is_idle(); });
  }

  int arm() override {
    if (!worker_) return idle_.get();
    if (!callers_.empty() || std::any_of(wires_.begin(), wires_.end(),
                                         [](const UcxWire* wire) { return wire->has_news(); })) {
      return -1;
    }
    const ucs_status_t status = ucp_.worker_arm(worker_.get());
    if (status == UCS_ERR_BUSY) return -1;
    ucp_.check(status, "wait for events");
    armed_ = true;
    return events_;
  }

  // UCX's destructors pull its tables from under any worker that is left at exit.
  void stop() override {
    if (!worker_) return;
    const NoCancellation no_cancellation;
    const UcxPause pause(idle_.get());
    for (UcxWire* wire : wires_) wire->flow().close();
    const auto is_busy = [&] {
      return std::any_of(closing_.begin(), closing_.end(),
                         [](const UcxFlow& flow) { return !flow.is_idle(); }) ||
             std::any_of(wires_.begin(), wires_.end(),
                         [](UcxWire* wire) { return !wire->flow().is_idle(); });
    };
    const Clock::time_point limit = Clock::now() + std::chrono::seconds(1);
    while ((progress() || !callers_.empty() || is_busy()) && Clock::now() < limit) {
      // A caller that is still waiting refers to its listener, so it is answered and hung up on.
      std::vector<std::unique_ptr<Wire>> late;
      accept(late);
    }
    listeners_.clear();
    worker_.reset();
    context_.reset();
  }

 private:
  template <class Object>
  using Owned = std::unique_ptr<Object, void (*)(Object*)>;

  class UcxWire final : public Wire {
   public:
    UcxWire(UcxCarrier& carrier, const ucp_ep_params_t& params) : carrier_(carrier) {
      carrier_.disarm();
      node_.emplace_back(carrier_.worker_.get(), params);
      carrier_.wires_.push_back(this);
    }
    ~UcxWire() override {
      carrier_.disarm();
      flow().close();
      std::erase(carrier_.wires_, this);
      carrier_.closing_.splice(carrier_.closing_.end(), node_);
    }

    std::size_t write(std::span<const iovec> pieces) override {
      carrier_.disarm();
      return flow().write(pieces);
    }
    std::size_t read(std::span<const iovec> pieces) override {
      if (!flow().has_input()) carrier_.progress();
      if (flow().has_input()) return flow().read(pieces);
      if (flow().error() != UCS_OK) state = state_after_ucx(flow().error());
      return 0;
    }
    void watch_room(bool wanted) override { watches_room_ = wanted; }
    bool has_delivered() override {
      carrier_.disarm();
      return flow().has_delivered();
    }
    // UCX's own keep-alive ends a silent endpoint.
    void check_pulse(Clock::time_point /*now*/) override {}

    UcxFlow& flow() { return node_.front(); }
    bool has_news() const {
      const UcxFlow& flow = node_.front();
      return flow.has_input() || flow.error() != UCS_OK || (watches_room_ && flow.has_room());
    }

   private:
    UcxCarrier& carrier_;
    std::list<UcxFlow> node_;  // Just one, which can outlive the wire without moving.
    bool watches_room_ = false;
  };

  // Any use of the worker may take the event that a sleeper waits for.
  void disarm() {
    if (std::exchange(armed_, false) && worker_) ucp_.worker_signal(worker_.get());
  }

  bool progress() {
    disarm();
    return worker_ && ucp_.worker_progress(worker_.get()) != 0;
  }

  void accept(std::vector<std::unique_ptr<Wire>>& accepted) {
    for (ucp_conn_request_h caller : std::exchange(callers_, {})) {
      ucp_ep_params_t params{};
      params.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST;
      params.conn_request = caller;
      accepted.push_back(std::make_unique<UcxWire>(*this, params));
    }
  }

  UcxUse use_;
  const Ucp& ucp_ = Ucp::get();
  std::list<UcxFlow> closing_;
  Owned<ucp_context> context_{nullptr, ucp_.cleanup};
  Owned<ucp_worker> worker_{nullptr, ucp_.worker_destroy};
  std::vector<Owned<ucp_listener>> listeners_;
  std::vector<ucp_conn_request_h> callers_;
  std::vector<UcxWire*> wires_;
  Descriptor idle_{
      eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};  // To pause UCX, and to sleep on afterwards.
  int events_ = -1;
  bool armed_ = false;
};

}  // namespace

std::unique_ptr<Carrier> make_ucx_carrier() { return std::make_unique<UcxCarrier>(); }

}  // namespace shoal::detail
