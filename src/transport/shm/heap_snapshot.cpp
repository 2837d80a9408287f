#include "transport/shm/heap_snapshot.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "base/limits.hpp"
#include "base/log.hpp"
#include "shoal/error.hpp"

namespace shoal::detail {
namespace {

constexpr const char* no_copy_warning =
    "a forked child gets no copy of the buffers from shoal::allocate, and must not touch them: ";

// Other threads may be writing to their buffers during a fork, as they may with any memory.
bool is_all_zeros(const std::byte* bytes, std::size_t count) {
  return bytes[0] == std::byte{} && std::memcmp(bytes, bytes + 1, count - 1) == 0;
}

}  // namespace

void HeapSnapshot::before_fork() noexcept {
  for (WindowCopy& copy : copies_) copy.state = State::unused;
  for (const auto& [memory, block] : blocks_)
    copies_[Region::window_of(block.offset)].state = State::copied;
  try {
    for (int window = 1; window <= region_.window_count(); ++window) prepare(window);
    update();
  } catch (const std::exception& error) {
    refuse(error.what());
  }
}

void HeapSnapshot::prepare(int window) {
  WindowCopy& copy = copies_[window];
  if (copy.state == State::unused) copy.memory = {};
  copy.is_new = copy.memory.data() == nullptr;
  if (copy.state == State::unused || !copy.is_new) return;
  try {
    copy.memory = Mapping::anonymous(region_.mapping(window).size());
  } catch (const Error&) {
    copy.state = State::child_copies;
    if (parent_end_) return;
    std::array<int, 2> ends{};
    if (pipe2(ends.data(), O_CLOEXEC) != 0) throw;
    parent_end_ = Descriptor(ends[0]);
    child_end_ = Descriptor(ends[1]);
  }
}

// Leaves out what is all zeros or unchanged since the last fork, which then takes no more memory.
std::vector<Arena::Block> HeapSnapshot::changed_pieces() const {
  std::vector<Arena::Block> pieces;
  for (const auto& [memory, block] : blocks_) {
    const WindowCopy& copy = copies_[Region::window_of(block.offset)];
    for (std::size_t done = 0; done < block.bytes; done += huge_page_bytes) {
      const Arena::Block piece{block.offset + done, std::min(huge_page_bytes, block.bytes - done)};
      const std::byte* source = region_.at(piece.offset);
      const bool is_current =
          copy.state == State::copied &&
          (copy.is_new ? is_all_zeros(source, piece.bytes)
                       : std::memcmp(source, copy.memory.data() + Region::position_of(piece.offset),
                                     piece.bytes) == 0);
      if (!is_current) pieces.push_back(piece);
    }
  }
  return pieces;
}

void HeapSnapshot::update() {
  const std::vector<Arena::Block> pieces = changed_pieces();
  std::size_t bytes = 0;
  for (const Arena::Block& piece : pieces) bytes += piece.bytes;
  MemoryCheck check(bytes);
  for (const Arena::Block& piece : pieces) {
    const WindowCopy& copy = copies_[Region::window_of(piece.offset)];
    if (copy.state != State::copied) continue;
    check.take(piece.bytes);
    std::memcpy(copy.memory.data() + Region::position_of(piece.offset), region_.at(piece.offset),
                piece.bytes);
  }
}

// A fork cannot be made to fail from here, and most children never look at these buffers.
void HeapSnapshot::refuse(const char* reason) noexcept {
  for (WindowCopy& copy : copies_) {
    if (copy.state != State::unused) copy = {State::refused, false, {}};
  }
  warn(no_copy_warning, reason);
}

void HeapSnapshot::after_fork_in_parent() noexcept {
  if (!parent_end_) return;
  child_end_ = {};
  for (char byte = 0; read(parent_end_.get(), &byte, 1) < 0 && errno == EINTR;) {
  }
  parent_end_ = {};
}

bool HeapSnapshot::install(int window) const {
  const Mapping& place = region_.mapping(window);
  if (copies_[window].state == State::copied) {
    return mremap(copies_[window].memory.data(), place.size(), place.size(),
                  MREMAP_MAYMOVE | MREMAP_FIXED, place.data()) != MAP_FAILED;
  }
  return replace_pages(place.data(), place.size(), PROT_READ | PROT_WRITE) &&
         std::ranges::all_of(blocks_, [&](const auto& each) {
           const auto& [memory, block] = each;
           return Region::window_of(block.offset) != window ||
                  region_.read(block.offset, block.bytes, static_cast<std::byte*>(memory));
         });
}

void HeapSnapshot::after_fork_in_child() noexcept {
  for (int window = 1; window <= region_.window_count(); ++window) {
    const Mapping& place = region_.mapping(window);
    const State state = copies_[window].state;
    if (state == State::unused) {
      munmap(place.data(), place.size());
    } else if (state == State::refused || !install(window)) {
      if (state != State::refused) warn(no_copy_warning, "the system refused the memory.");
      // The addresses stay taken, so that a stray access faults and reaches nothing else.
      if (!replace_pages(place.data(), place.size(), PROT_NONE)) munmap(place.data(), place.size());
    }
  }
  parent_end_ = {};
  child_end_ = {};
}

}  // namespace shoal::detail
