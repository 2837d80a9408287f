// Gives a forked child its own copy of buffers that lie in shared memory, at the same addresses.
// Mapping the file privately would not do: the parent's later writes and frees would show through.
#pragma once

#include <array>
#include <cstdint>
#include <unordered_map>
#include <vector>

#include "base/mapping.hpp"
#include "support/descriptor.hpp"
#include "transport/shm/arena.hpp"

namespace shoal::detail {

using LiveBlocks = std::unordered_map<void*, Arena::Block>;

// The copy is private memory, made before the fork. A later fork updates only what has changed, so
// children share its pages as they share the rest of their parent's. For one thread at a time.
class HeapSnapshot {
 public:
  HeapSnapshot(Region& region, const LiveBlocks& blocks) : region_(region), blocks_(blocks) {}

  // The three steps of pthread_atfork. The blocks must stay allocated from the first to the last.
  void before_fork() noexcept;
  void after_fork_in_parent() noexcept;
  void after_fork_in_child() noexcept;
  // Frees the parent's mapping of the copy.
  void release() { copies_ = {}; }

 private:
  enum class State : std::uint8_t {
    unused,        // The window has no live block.
    copied,        // The child moves the copy into place.
    child_copies,  // No address space for a copy: the child makes one while its parent waits.
    refused,       // There is no memory for a copy, so the child gets no access.
  };
  struct WindowCopy {
    State state = State::unused;
    bool is_new = false;
    Mapping memory;
  };

  void prepare(int window);
  void update();
  std::vector<Arena::Block> changed_pieces() const;
  void refuse(const char* reason) noexcept;
  bool install(int window) const;

  Region& region_;
  const LiveBlocks& blocks_;
  std::array<WindowCopy, Region::window_slots> copies_;
  // A pipe, for `child_copies`. The parent waits until the child's end closes.
  Descriptor parent_end_;
  Descriptor child_end_;
};

}  // namespace shoal::detail
