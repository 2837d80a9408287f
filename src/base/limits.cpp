#include "base/limits.hpp"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <fstream>
#include <limits>
#include <map>
#include <optional>
#include <utility>

#include "base/cgroup.hpp"
#include "base/fail.hpp"
#include "support/thread.hpp"

namespace shoal::detail {
namespace {

// A check reads several files, which costs more than an allocation of less than this size.
constexpr std::size_t unchecked_bytes = std::size_t{1} << 20;

rlim_t soft_limit(int resource) {
  rlimit limit{};
  return getrlimit(resource, &limit) == 0 ? limit.rlim_cur : RLIM_INFINITY;
}

// Nothing if the file is absent or says "max".
std::optional<std::int64_t> number_in(const std::filesystem::path& file) {
  std::int64_t number = 0;
  return std::ifstream(file) >> number ? std::optional(number) : std::nullopt;
}

// Parses a file whose lines each start with a name and a number.
std::map<std::string, std::int64_t> fields_in(const std::filesystem::path& file) {
  std::map<std::string, std::int64_t> fields;
  std::ifstream lines(file);
  std::string name;
  for (std::int64_t number = 0; lines >> name >> number;) {
    fields[name] = number;
    lines.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  return fields;
}

struct MemoryLimit {
  std::int64_t bytes;
  std::int64_t used;  // Excludes the caches that the kernel would drop to make room.
  std::int64_t free_swap;
  std::filesystem::path file;  // The file that sets the limit, or empty for the machine's RAM.

  // What may still be allocated, less a margin for page tables and for unchecked allocations.
  std::int64_t room() const {
    const std::int64_t reserve = std::min<std::int64_t>(bytes / 16, std::int64_t{64} << 20);
    const std::int64_t free = std::max<std::int64_t>(bytes - used + free_swap - reserve, 0);
    return free - free / 256;
  }
};

MemoryLimit machine_limit() {
  auto kib = fields_in("/proc/meminfo");
  if (kib["MemTotal:"] == 0) return {sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE), 0, 0, {}};
  // MemAvailable will not do, since it counts some file systems' caches as used.
  const std::int64_t used =
      kib["AnonPages:"] + kib["Shmem:"] + kib["PageTables:"] + kib["Hugetlb:"];
  return {kib["MemTotal:"] << 10, used << 10, kib["SwapFree:"] << 10, {}};
}

std::optional<MemoryLimit> version_2_limit(const std::filesystem::path& group,
                                           std::int64_t free_swap) {
  const auto bytes = number_in(group / "memory.max");
  if (!bytes) return std::nullopt;
  auto stat = fields_in(group / "memory.stat");
  const std::int64_t caches =
      stat["active_file"] + stat["inactive_file"] + stat["slab_reclaimable"];
  return MemoryLimit{*bytes, number_in(group / "memory.current").value_or(0) - caches, free_swap,
                     group / "memory.max"};
}

std::optional<MemoryLimit> version_1_limit(const std::filesystem::path& group,
                                           const MemoryLimit& machine) {
  std::filesystem::path file = group / "memory.limit_in_bytes";
  std::optional<std::int64_t> bytes = number_in(file);
  if (!bytes) return std::nullopt;
  // A container's root cgroup has hidden ancestors, whose tightest limit shows in memory.stat. Only
  // the machine's true root has a release_agent file.
  const bool is_container_root = group.parent_path() == "/sys/fs/cgroup" &&
                                 access((group / "release_agent").c_str(), F_OK) != 0;
  if (*bytes >= machine.bytes && !is_container_root) return std::nullopt;
  auto stat = fields_in(group / "memory.stat");
  const std::int64_t inherited = stat["hierarchical_memory_limit"];
  if (is_container_root && inherited > 0 && inherited < *bytes) {
    bytes = inherited;
    file = group / "memory.stat";
  }
  if (*bytes >= machine.bytes) return std::nullopt;
  const std::int64_t caches = stat["total_active_file"] + stat["total_inactive_file"] +
                              number_in(group / "memory.kmem.usage_in_bytes").value_or(0);
  std::int64_t free_swap = machine.free_swap;
  if (const std::int64_t with_swap = stat["hierarchical_memsw_limit"]; with_swap > 0)
    free_swap = std::clamp<std::int64_t>(with_swap - *bytes - stat["total_swap"], 0, free_swap);
  return MemoryLimit{*bytes, number_in(group / "memory.usage_in_bytes").value_or(0) - caches,
                     free_swap, file};
}

MemoryLimit tightest_memory_limit() {
  const MemoryLimit machine = machine_limit();
  const std::vector<std::filesystem::path> groups = cgroup_folders("memory");
  std::int64_t free_swap = machine.free_swap;
  for (const std::filesystem::path& group : groups) {
    if (const auto swap = free_swap > 0 ? number_in(group / "memory.swap.max") : std::nullopt) {
      const std::int64_t used = number_in(group / "memory.swap.current").value_or(0);
      free_swap = std::clamp<std::int64_t>(*swap - used, 0, free_swap);
    }
  }
  MemoryLimit tightest = machine;
  for (const std::filesystem::path& group : groups) {
    std::optional<MemoryLimit> limit = version_2_limit(group, free_swap);
    if (!limit) limit = version_1_limit(group, machine);
    if (limit && limit->bytes < machine.bytes && limit->room() < tightest.room()) tightest = *limit;
  }
  return tightest;
}

}  // namespace

std::uint64_t file_size_limit() { return soft_limit(RLIMIT_FSIZE); }

void check_file_size(std::uint64_t bytes) {
  if (const std::uint64_t limit = file_size_limit(); bytes > limit) {
    fail(ErrorCode::system,
         "cannot get shared memory: its file would grow to {} bytes, but this process's limit on "
         "file size is {}. Raise the limit with `ulimit -f`.",
         bytes, limit);
  }
}

bool has_address_limit() { return soft_limit(RLIMIT_AS) != RLIM_INFINITY; }

std::string describe_address_limits() {
  std::string text;
  if (const rlim_t limit = soft_limit(RLIMIT_AS); limit != RLIM_INFINITY)
    text += fmt::format(" `ulimit -v` limits this process's address space to {} bytes.", limit);
  if (const rlim_t limit = soft_limit(RLIMIT_DATA); limit != RLIM_INFINITY)
    text += fmt::format(" `ulimit -d` limits this process's private memory to {} bytes.", limit);
  return text;
}

MemoryCheck::MemoryCheck(std::size_t bytes) : total_(bytes), next_check_(bytes) {
  static std::atomic<std::size_t> since_last_check{0};
  if (bytes < unchecked_bytes && (since_last_check += bytes) < unchecked_bytes) return;
  check();
  since_last_check = 0;
}

void MemoryCheck::take(std::size_t bytes) {
  if (taken_ >= next_check_) check();
  taken_ += bytes;
}

void MemoryCheck::check() {
  const NoCancellation no_cancellation;
  MemoryLimit limit = tightest_memory_limit();
  if (std::cmp_greater(total_ - taken_, limit.room())) {
    // A cgroup's count of file cache can lag behind its usage, so one reading is not enough.
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    limit = tightest_memory_limit();
  }
  const auto room = static_cast<std::size_t>(limit.room());
  // Check again soon, since all ranks of a host may be allocating at once.
  next_check_ = taken_ + std::max(unchecked_bytes, room / 256);
  if (total_ - taken_ <= room) return;
  if (limit.file.empty()) {
    fail(ErrorCode::system,
         "cannot get {} bytes of memory: this machine has only {}, with {} free.", total_,
         limit.bytes, room + taken_);
  }
  fail(ErrorCode::system,
       "cannot get {} bytes of memory: this process's cgroup has a memory limit of {} bytes ({}), "
       "with {} free. Raise the limit of the container or job.",
       total_, limit.bytes, limit.file.string(), room + taken_);
}

}  // namespace shoal::detail
