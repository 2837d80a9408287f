// A rank's UCX context, with the settings on which the transport relies.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "transport/ucx/library.hpp"

namespace shoal::detail::ucx {

class Context {
 public:
  Context();

  ucp_context_h handle() const { return context_.get(); }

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

  ForkGuard fork_guard_;
  const Ucp& ucp_ = Ucp::get();
  std::unique_ptr<ucp_context, void (*)(ucp_context*)> context_{nullptr, ucp_.cleanup};
};

}  // namespace shoal::detail::ucx
