#include "transport/ucx/library.hpp"

#include <dlfcn.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <string>
#include <vector>

#include "base/fail.hpp"
#include "support/descriptor.hpp"

namespace shoal::detail::ucx {
namespace {

// As it loads, UCX would take over signals, patch mmap and malloc, and log to standard output,
// even of a peer that has merely left.
constexpr std::array ucx_defaults = {"UCX_HANDLE_ERRORS=none",  "UCX_DEBUG_SIGNO=0",
                                     "UCX_MEM_EVENTS=no",       "UCX_MEM_MMAP_HOOK_MODE=none",
                                     "UCX_MEM_MALLOC_HOOKS=no", "UCX_MEM_CUDA_HOOK_MODE=none",
                                     "UCX_MEMTYPE_CACHE=no",    "UCX_VFS_ENABLE=no",
                                     "UCX_LOG_FILE=stderr",     "UCX_LOG_LEVEL=fatal"};

// UCX can be configured that early only through the environment. setenv could free that under
// another thread's getenv, so a longer copy stands in for a moment, and is never freed. Variables
// that the user has set take precedence.
void* open_ucx() {
  static auto* const copy = new std::vector<char*>;
  copy->clear();
  char** const original = environ;
  for (char** entry = original; entry != nullptr && *entry != nullptr; ++entry)
    copy->push_back(*entry);
  for (const std::string_view entry : ucx_defaults) {
    const std::string name(entry.substr(0, entry.find('=')));
    if (std::getenv(name.c_str()) == nullptr) copy->push_back(const_cast<char*>(entry.data()));
  }
  copy->push_back(nullptr);
  environ = copy->data();
  void* const library = dlopen("libucp.so.0", RTLD_NOW | RTLD_LOCAL);
  if (environ == copy->data()) environ = original;
  if (library == nullptr) {
    fail(ErrorCode::unsupported,
         "SHOAL_TRANSPORT=ucx: {}. Install UCX (libucx0 on Debian and Ubuntu), or use auto or tcp.",
         dlerror());
  }
  return library;
}

}  // namespace

Ucp::Ucp() : library_(open_ucx()) {}

const Ucp& Ucp::get() {
  static const Ucp ucp;
  return ucp;
}

Ucp::Symbol Ucp::find(const char* name) const {
  void* const address = dlsym(library_, name);
  if (address == nullptr) {
    fail(ErrorCode::unsupported, "SHOAL_TRANSPORT=ucx: this UCX is too old, as it lacks {}.", name);
  }
  return {address};
}

void Ucp::check(ucs_status_t status, std::string_view action) const {
  if (status == UCS_OK) return;
  // UCX has no status for a lack of descriptors, so see whether those that it needs are free.
  std::array<Descriptor, 32> spares;
  for (Descriptor& spare : spares) {
    spare = Descriptor(eventfd(0, EFD_CLOEXEC));
    if (!spare) fail_system(fmt::format("have UCX {}", action));
  }
  fail(ErrorCode::system,
       "UCX cannot {}: {}. Check UCX_TLS and UCX_NET_DEVICES; UCX_LOG_LEVEL=warn tells more.",
       action, status_string_(status));
}

}  // namespace shoal::detail::ucx
