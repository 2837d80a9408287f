#include "engine/trace/trace_file.hpp"

#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <cerrno>
#include <filesystem>
#include <system_error>

#include "base/fail.hpp"
#include "base/hash.hpp"
#include "base/limits.hpp"
#include "base/log.hpp"
#include "engine/trace/trace_names.hpp"
#include "support/clock.hpp"
#include "support/printable.hpp"

namespace shoal::detail {
namespace {

[[noreturn]] void throw_errno() { throw std::system_error(errno, std::generic_category()); }

// Reserves the file's blocks, and returns whether a store to a mapping of it is then sure to find
// room. A file system that copies on write may need more later, and raises SIGBUS if it is full.
bool reserve_for_mapping(int file) {
  // Growing past the limit would raise SIGXFSZ.
  if (trace_format::file_bytes > file_size_limit())
    throw std::system_error(EFBIG, std::generic_category());
  // A signal undoes a whole fallocate, so under a profiler's timer a large one would never finish.
  constexpr std::size_t piece = std::size_t{256} << 10;
  for (std::size_t done = 0; done < trace_format::file_bytes; done += piece) {
    const auto bytes = static_cast<off_t>(std::min(piece, trace_format::file_bytes - done));
    while (fallocate(file, 0, static_cast<off_t>(done), bytes) != 0) {
      if (errno == EINTR) continue;
      if (errno == ENOSPC || errno == EDQUOT || ftruncate(file, trace_format::file_bytes) != 0)
        throw_errno();
      return false;
    }
  }
  struct statfs system {};
  return fstatfs(file, &system) == 0 &&
         (system.f_type == EXT4_SUPER_MAGIC || system.f_type == TMPFS_MAGIC);
}

trace_format::Header trace_header_of(const TraceFile::Owner& owner) {
  trace_format::Header header{};
  header.magic = trace_format::magic;
  header.version = trace_format::version;
  header.pid = getpid();
  header.job = owner.job;
  header.rank = owner.rank;
  header.ranks = owner.ranks;
  gethostname(header.host.data(), header.host.size() - 1);
  // Each time namespace has a monotonic clock of its own.
  struct stat time_namespace {};
  stat("/proc/self/ns/time", &time_namespace);
  header.clock = Hash()
                     .add(owner.kernel != 0 ? owner.kernel : process_id())
                     .add(time_namespace.st_ino)
                     .value();
  header.started = TraceFile::now();
  header.started_since_1970 =
      std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
  TraceNames::get().text().copy(header.names.data(), header.names.size() - 1);
  return header;
}

}  // namespace

std::unique_ptr<TraceFile> TraceFile::create(const std::string& folder, const Owner& owner) {
  const NoCancellation no_cancellation;
  const std::string path =
      fmt::format("{}/{:016x}-rank{}{}", folder, owner.job, owner.rank, trace_format::extension);
  bool is_made = false;
  try {
    std::error_code ignored;  // `open` gives the reason, unless another rank has made the folder.
    std::filesystem::create_directories(folder, ignored);
    Descriptor file(open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0644));
    if (!file && errno == ENOENT && ignored) throw std::system_error(ignored);
    if (!file) throw_errno();
    is_made = true;
    return std::make_unique<TraceFile>(path, std::move(file), owner);
  } catch (const std::exception& error) {
    if (is_made) unlink(path.c_str());
    warn(fmt::format("SHOAL_TRACE: rank {} runs without a trace, since it cannot write in {}: {}",
                     owner.rank, printable(folder), error.what()));
    return nullptr;
  }
}

TraceFile::TraceFile(std::string path, Descriptor file, const Owner& owner)
    : path_(std::move(path)),
      file_(std::move(file)),
      lock_file_([&] { return Descriptor(open(path_.c_str(), O_RDWR | O_CLOEXEC)); }) {
  struct flock whole_file {};
  whole_file.l_type = F_WRLCK;
  fcntl(lock_file_.get(), F_OFD_SETLK, &whole_file);
  is_mapped_ = reserve_for_mapping(file_.get());
  contents_ = is_mapped_ ? Mapping(file_.get(), 0, trace_format::file_bytes)
                         : Mapping::anonymous(trace_format::file_bytes);
  groups_.slots = reinterpret_cast<GroupRecord*>(contents_.data() + trace_format::groups_offset);
  groups_.is_held.resize(trace_format::group_slots);
  calls_.slots = reinterpret_cast<CallRecord*>(contents_.data() + trace_format::calls_offset);
  calls_.is_held.resize(trace_format::call_slots);
  save(new (contents_.data()) trace_format::Header(trace_header_of(owner)),
       sizeof(trace_format::Header));
  exit_hook_.emplace([this] { mark_as_left(); });
}

TraceFile::~TraceFile() {
  exit_hook_.reset();
  mark_as_left();
}

std::int64_t TraceFile::now() {
  return std::chrono::nanoseconds(Clock::now().time_since_epoch()).count();
}

void TraceFile::mark_as_left() {
  std::int64_t& left = reinterpret_cast<trace_format::Header*>(contents_.data())->left;
  left = now();
  save(&left, sizeof left);
}

void TraceFile::write_to_file(const void* data, std::size_t bytes) {
  if (has_failed_.load(std::memory_order_relaxed)) return;
  const NoCancellation no_cancellation;
  const off_t offset = static_cast<const std::byte*>(data) - contents_.data();
  if (TEMP_FAILURE_RETRY(pwrite(file_.get(), data, bytes, offset)) == static_cast<ssize_t>(bytes))
    return;
  if (!has_failed_.exchange(true)) warn("SHOAL_TRACE: a write failed, so this file ends: ", path_);
}

}  // namespace shoal::detail
