// A rank's UCX worker and its flows.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "transport/ucx/flow.hpp"

namespace shoal::detail {

// For one thread at a time.
class UcxWorker {
 public:
  UcxWorker();
  ~UcxWorker() { stop(); }

  // Null after `stop`.
  ucp_worker_h handle() const { return worker_.get(); }
  const std::string& address() const { return address_; }
  UcxFlow& open_flow();
  void connect(UcxFlow& flow, const void* address, std::uint64_t peer_id);
  void abandon(UcxFlow& flow);

  // Returns whether anything happened.
  bool progress();
  // Unless this returns false, `events` becomes readable when `progress` has work.
  bool arm();
  int events() const { return events_; }
  // Call this before any use of the worker or a flow, which may consume the event that another
  // thread sleeps on.
  void disarm();
  // Closes every flow. What is called afterwards does nothing.
  void stop();

 private:
  // Refuses a child that was forked while UCX was in use: it lacks UCX's thread, and would hang.
  class ForkGuard {
   public:
    ForkGuard();
    ForkGuard(const ForkGuard&) = delete;
    ForkGuard& operator=(const ForkGuard&) = delete;
    ~ForkGuard() { --count_; }

   private:
    // UCX's thread belongs to the process, and so must these.
    static inline std::atomic<int> count_;
    static inline std::atomic<std::uint64_t> process_;
  };
  template <class Object>
  using Owned = std::unique_ptr<Object, void (*)(Object*)>;

  void start();
  void receive_messages();

  ForkGuard fork_guard_;
  const Ucp& ucp_ = Ucp::get();
  std::map<std::uint64_t, UcxFlow> flows_;
  std::vector<std::uint64_t> abandoned_;  // Closed flows that are not yet idle.
  Owned<ucp_context> context_{nullptr, ucp_.cleanup};
  Owned<ucp_worker> worker_{nullptr, ucp_.worker_destroy};
  std::string address_;
  int events_ = -1;
  bool armed_ = false;
  bool moved_ = false;  // The last `progress` found work.
};

}  // namespace shoal::detail
