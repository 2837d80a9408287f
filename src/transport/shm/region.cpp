#include "transport/shm/region.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "base/fail.hpp"
#include "base/limits.hpp"
#include "support/thread.hpp"

namespace shoal::detail {
namespace {

// Under a limit on address space, a smaller window is better than none.
Mapping map_up_to(int file, std::uint64_t start, std::size_t needed, std::size_t wanted,
                  std::size_t unit) {
  for (; wanted > needed; wanted = wanted / 2 / unit * unit) {
    try {
      return {file, start, wanted};
    } catch (const Error&) {
      continue;
    }
  }
  return {file, start, needed};
}

}  // namespace

std::byte* Region::map(int window) {
  const NoCancellation no_cancellation;
  const std::lock_guard lock(mutex_);
  if (file_ < 0) fail(ErrorCode::peer_died, "cannot read a buffer of a rank that has gone.");
  if (!windows_.at(window)) {
    WindowSpan where{};
    const auto entry = static_cast<off_t>(table_start_ + window * sizeof where);
    if (pread(file_, &where, sizeof where, entry) < 0) fail_system("read shared memory");
    windows_[window] =
        std::make_unique<Window>(Window{Mapping(file_, where.start, where.bytes), where.start});
    data_[window].store(windows_[window]->mapping.data(), std::memory_order_release);
  }
  return windows_[window]->mapping.data();
}

bool Region::holds(std::uint64_t offset, std::size_t bytes) {
  at(offset);
  struct stat status {};
  return position_of(offset) + bytes <= mapping(window_of(offset)).size() &&
         fstat(file_, &status) == 0 &&
         place_in_file(offset) + bytes <= static_cast<std::uint64_t>(status.st_size);
}

void Region::detach() {
  const std::lock_guard lock(mutex_);
  file_ = -1;
  for (int window = 1; window < window_slots; ++window) {
    if (std::byte* data = data_[window].exchange(nullptr))
      replace_pages(data, mapping(window).size(), PROT_READ);
  }
}

int Region::add_window(std::atomic<std::uint64_t>& file_end, std::size_t needed, std::size_t wanted,
                       Inheritance inheritance) {
  const int number = window_count() + 1;
  if (number == window_slots) {
    fail(ErrorCode::system, "cannot get {} bytes of shared memory: its addresses are used up.{}",
         needed, describe_address_limits());
  }
  const std::size_t unit = needed >= huge_page_bytes ? huge_page_bytes : system_page_bytes();
  auto window = std::make_unique<Window>();
  // All that a limit can refuse comes first, so that a refused request takes no room in the file.
  for (std::uint64_t end = file_end;;) {
    window->start = round_up(end, unit);
    check_file_size(window->start + needed);
    const MemoryCheck fits(needed);
    const std::uint64_t room = (file_size_limit() - window->start) / unit * unit;
    window->mapping = {};
    window->mapping = map_up_to(file_, window->start, needed,
                                std::min({round_up(wanted, unit), room, max_window_bytes}), unit);
    if (file_end.compare_exchange_strong(end, window->start + window->mapping.size())) break;
  }
  const NoCancellation no_cancellation;
  const WindowSpan where{window->start, window->mapping.size()};
  const auto entry = static_cast<off_t>(table_start_ + number * sizeof where);
  if (pwrite(file_, &where, sizeof where, entry) != sizeof where)
    fail_system("write to shared memory");
  if (inheritance == Inheritance::none) madvise(window->mapping.data(), where.bytes, MADV_DONTFORK);
  const std::lock_guard lock(mutex_);
  windows_[number] = std::move(window);
  data_[number].store(mapping(number).data(), std::memory_order_release);
  count_.store(number, std::memory_order_release);
  return number;
}

std::optional<std::uint64_t> Region::offset_of(const void* pointer) const {
  // The newest windows are the largest.
  for (int window = window_count(); window > 0; --window) {
    const Mapping& each = mapping(window);
    const std::uint64_t position =
        reinterpret_cast<std::uintptr_t>(pointer) - reinterpret_cast<std::uintptr_t>(each.data());
    if (position < each.size()) return start_of(window) + position;
  }
  return std::nullopt;
}

void Region::commit(std::uint64_t offset, std::size_t bytes) const {
  commit_file(file_, place_in_file(offset), bytes);
}

// Where a sandbox allows neither call, the memory stays until it is used again.
void Region::discard(std::uint64_t offset, std::size_t bytes) const {
  const NoCancellation no_cancellation;
  if (fallocate(file_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                static_cast<off_t>(place_in_file(offset)), static_cast<off_t>(bytes)) == 0) {
    return;
  }
  // madvise rounds the length up, which with larger pages would reach a neighbour's bytes.
  if (bytes % system_page_bytes() == 0)
    madvise(mapping(window_of(offset)).data() + position_of(offset), bytes, MADV_REMOVE);
}

bool Region::read(std::uint64_t offset, std::size_t bytes, std::byte* into) const {
  for (std::size_t done = 0; done < bytes;) {
    const ssize_t count =
        pread(file_, into + done, bytes - done, static_cast<off_t>(place_in_file(offset) + done));
    if (count == 0 || (count < 0 && errno != EINTR)) return false;
    done += std::max<ssize_t>(count, 0);
  }
  return true;
}

}  // namespace shoal::detail
