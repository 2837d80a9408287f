// What all ranks of a process share: its environment, its identity, and its fork and exit handlers.
#pragma once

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
std::uint64_t random_word();

// A random id, unlike a PID unique across PID namespaces. A forked child gets a new one.
std::uint64_t process_id();

// Tells `shoal run`, if that started this process, that the failure which follows is caused by a
// lost peer, so that it is not reported as the job's root cause. Never blocks.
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

  // Makes the hooks run before all the exit handlers that exist now, such as a new library's.
  static void run_before_present_handlers();

 private:
  std::function<void()> action_;
};

// A descriptor that is closed in a forked child, as well as on exec.
class UninheritedDescriptor {
 public:
  explicit UninheritedDescriptor(Descriptor descriptor);
  // Holds off `fork` while `open` runs, so that no child can ever inherit the descriptor.
  explicit UninheritedDescriptor(const std::function<Descriptor()>& open);
  ~UninheritedDescriptor();

  const Descriptor& descriptor() const { return descriptor_; }
  int get() const { return descriptor_.get(); }

 private:
  Descriptor descriptor_;
};

}  // namespace shoal::detail
