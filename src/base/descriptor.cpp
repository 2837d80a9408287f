#include "base/descriptor.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <memory>

#include "base/fail.hpp"
#include "base/process.hpp"

namespace shoal::detail {

Descriptor::Descriptor(int number) : number_(number) {
  // In a process that has closed a standard stream, what it prints must not land in our file.
  if (number < 0 || number > STDERR_FILENO) return;
  number_ = fcntl(number, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
  close(number);
}

Descriptor::~Descriptor() {
  if (number_ < 0) return;
  const NoCancellation no_cancellation;
  close(number_);
}

Descriptor Descriptor::duplicate() const {
  Descriptor copy(fcntl(number_, F_DUPFD_CLOEXEC, 0));
  if (!copy) fail_system("duplicate a descriptor");
  return copy;
}

std::uint64_t Descriptor::inode() const {
  struct stat status {};
  if (fstat(number_, &status) != 0) fail_system("identify a descriptor");
  return status.st_ino;
}

Descriptor make_memory_file(const char* name, std::uint64_t bytes) {
  // Going over this limit would raise SIGXFSZ, which ends the process.
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < bytes) {
    fail(ErrorCode::system,
         "cannot create shared memory: it is a large sparse file, and this process has a limit on "
         "file size. Lift that with `ulimit -f unlimited`.");
  }
  Descriptor file(memfd_create(name, MFD_CLOEXEC));
  if (!file || ftruncate(file.get(), static_cast<off_t>(bytes)) != 0) {
    fail_system("create shared memory");
  }
  return file;
}

Mapping::Mapping(int file, std::uint64_t offset, std::size_t bytes)
    : reserved_bytes_(bytes + huge_page_bytes) {
  reserved_ =
      mmap(nullptr, reserved_bytes_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (reserved_ == MAP_FAILED) fail_system("find addresses for shared memory");
  void* start = reserved_;
  std::size_t room = reserved_bytes_;
  std::align(huge_page_bytes, bytes, start, room);
  if (mmap(start, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file,
           static_cast<off_t>(offset)) == MAP_FAILED) {
    const int reason = errno;
    munmap(reserved_, reserved_bytes_);
    errno = reason;
    fail_system("map shared memory");
  }
  // A core dump would fill in every hole.
  madvise(start, bytes, MADV_DONTDUMP);
  data_ = static_cast<std::byte*>(start);
}

Mapping::~Mapping() {
  if (reserved_ != nullptr) munmap(reserved_, reserved_bytes_);
}

}  // namespace shoal::detail
