// What belongs to the process and not to a rank: its identity across fork, and its exit.
#pragma once

#include <pthread.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>

#include "support/descriptor.hpp"

namespace shoal::detail {

// An empty variable counts as unset.
std::optional<std::string> environment(const char* name);

void fill_random(std::span<std::byte> bytes);

// Random, so that it is unique across PID namespaces. A forked child gets another.
std::uint64_t process_id();

// Tells `shoal run`, if that started this process, not to take the failure that will follow for the
// job's first. Never waits.
void tell_launcher_of_lost_peer();

// Remembers the process that made it, and tells cheaply whether this is a forked child.
class ForkCheck {
 public:
  ForkCheck();
  bool forked() const { return current_->load(std::memory_order_relaxed) != made_in_; }

 private:
  const std::atomic<std::uint64_t>* current_;
  std::uint64_t made_in_;
};

// Runs an action if the process exits normally during this object's life.
class ExitHook {
 public:
  explicit ExitHook(std::function<void()> action);
  ExitHook(const ExitHook&) = delete;
  ExitHook& operator=(const ExitHook&) = delete;
  ~ExitHook();

 private:
  std::function<void()> action_;
};

// A descriptor that is closed in a forked child, as well as on exec.
class UninheritedDescriptor {
 public:
  explicit UninheritedDescriptor(Descriptor descriptor);
  // No fork comes between `open` and the end of this, so no child ever keeps the descriptor.
  explicit UninheritedDescriptor(const std::function<Descriptor()>& open);
  UninheritedDescriptor(const UninheritedDescriptor&) = delete;
  UninheritedDescriptor& operator=(const UninheritedDescriptor&) = delete;
  ~UninheritedDescriptor();

  const Descriptor& descriptor() const { return descriptor_; }
  int get() const { return descriptor_.get(); }

 private:
  Descriptor descriptor_;
};

}  // namespace shoal::detail
