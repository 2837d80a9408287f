#include "base/mapping.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>

#include "base/fail.hpp"
#include "base/limits.hpp"
#include "support/thread.hpp"

namespace shoal::detail {
namespace {

constexpr int anonymous_flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

// A substitute for fallocate, which some sandboxes lack. Unlike ftruncate, it cannot shorten a file
// that another process is lengthening.
bool write_zeros(int file, std::uint64_t start, std::size_t bytes) {
  static constexpr std::array<char, 4096> zeros{};
  for (std::size_t done = 0; done < bytes;) {
    const ssize_t count = pwrite(file, zeros.data(), std::min(zeros.size(), bytes - done),
                                 static_cast<off_t>(start + done));
    if (count < 0) return false;
    done += count;
  }
  return true;
}

}  // namespace

Descriptor duplicate(const Descriptor& file) {
  Descriptor copy(fcntl(file.get(), F_DUPFD_CLOEXEC, 0));
  if (!copy) fail_system("duplicate a descriptor");
  return copy;
}

std::uint64_t inode_of(const Descriptor& file) {
  struct stat status {};
  if (fstat(file.get(), &status) != 0) fail_system("identify a descriptor");
  return status.st_ino;
}

Descriptor make_memory_file(const char* name, std::uint64_t bytes) {
  check_file_size(bytes);
  Descriptor file(memfd_create(name, MFD_CLOEXEC));
  if (!file || ftruncate(file.get(), static_cast<off_t>(bytes)) != 0) {
    fail_system("create shared memory");
  }
  return file;
}

void commit_file(int file, std::uint64_t start, std::size_t bytes) {
  const NoCancellation no_cancellation;
  check_file_size(start + bytes);
  MemoryCheck check(bytes);
  // A signal undoes a whole fallocate, so under a profiler's timer a large one would never finish.
  constexpr std::size_t piece = std::size_t{1} << 20;
  for (std::size_t done = 0; done < bytes; done += piece) {
    const std::size_t length = std::min(piece, bytes - done);
    check.take(length);
    while (fallocate(file, 0, static_cast<off_t>(start + done), static_cast<off_t>(length)) != 0) {
      const bool is_missing = errno == ENOSYS || errno == EOPNOTSUPP || errno == EPERM;
      if (is_missing && write_zeros(file, start + done, length)) break;
      if (errno != EINTR) fail_system(fmt::format("get {} bytes of shared memory", bytes));
    }
  }
}

std::size_t system_page_bytes() { return static_cast<std::size_t>(getpagesize()); }

bool replace_pages(std::byte* start, std::size_t bytes, int protection) {
  return mmap(start, bytes, protection, anonymous_flags | MAP_FIXED, -1, 0) != MAP_FAILED;
}

Mapping::Mapping(std::size_t bytes, int protection) : bytes_(round_up(bytes, system_page_bytes())) {
  const std::size_t slack = std::min(std::bit_floor(bytes_), huge_page_bytes);
  void* const start = mmap(nullptr, bytes_ + slack, protection, anonymous_flags, -1, 0);
  if (start == MAP_FAILED) fail_system(fmt::format("map {} bytes of memory", bytes));
  const std::size_t before = slack == 0 ? 0 : -reinterpret_cast<std::uintptr_t>(start) % slack;
  data_ = static_cast<std::byte*>(start) + before;
  if (before > 0) munmap(start, before);
  if (slack > before) munmap(data_ + bytes_, slack - before);
}

Mapping::Mapping(int file, std::uint64_t offset, std::size_t bytes) : Mapping(bytes, PROT_NONE) {
  if (mmap(data_, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file,
           static_cast<off_t>(offset)) == MAP_FAILED) {
    fail_system("map shared memory");
  }
  // A core dump would allocate every hole of the sparse file.
  madvise(data_, bytes_, MADV_DONTDUMP);
}

Mapping Mapping::anonymous(std::size_t bytes) {
  Mapping mapping(bytes, PROT_READ | PROT_WRITE);
  if (bytes >= huge_page_bytes) madvise(mapping.data_, bytes, MADV_HUGEPAGE);
  return mapping;
}

Mapping::~Mapping() {
  if (data_ != nullptr) munmap(data_, bytes_);
}

}  // namespace shoal::detail
