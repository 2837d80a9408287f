#include "transport/ucx/context.hpp"

#include <array>
#include <string>

#include "base/fail.hpp"
#include "base/process.hpp"
#include "support/thread.hpp"

namespace shoal::detail::ucx {
namespace {

struct Setting {
  std::string_view prefix;  // UCX 1.13 takes the name without it, and later versions with it.
  const char* name;
  const char* value;
};

constexpr std::array required_settings = {
    // No peer may write to this rank's memory, since only that peer could stop doing so.
    Setting{"", "RNDV_SCHEME", "get_zcopy"},
    Setting{"TCP_", "PUT_ENABLE", "n"},
    // UCX's TCP may finish a cancelled zero-copy send with other bytes. Only a rendezvous is
    // confirmed by its sender, so smaller messages must not be sent that way.
    Setting{"", "ZCOPY_THRESH", "32K"},
    // A blocking connect would hold up the rank, and 1.13 aborts if the peer dies just after one.
    Setting{"TCP_", "CONN_NB", "y"},
    // Otherwise UCX denies shared memory to endpoints that survive a peer's death.
    Setting{"", "MM_ERROR_HANDLING", "y"},
    Setting{"POSIX_", "ERROR_HANDLING", "y"},
    Setting{"SYSV_", "ERROR_HANDLING", "y"},
    // Each segment costs a system call at both ends. These hold 256 KiB and their headers. UCX
    // aborts if ranks differ in them.
    Setting{"TCP_", "TX_SEG_SIZE", "257K"},
    Setting{"TCP_", "RX_SEG_SIZE", "257K"},
};

// The user's variable of the same name takes precedence over these.
constexpr std::array default_settings = {
    // Otherwise UCX denies single-copy reads to endpoints that survive a peer's death.
    Setting{"CMA_", "MEMORY_INVALIDATE", "y"},
};

}  // namespace

Context::ForkGuard::ForkGuard() {
  if (count_ > 0 && process_ != process_id()) {
    fail(ErrorCode::forked,
         "init: UCX cannot start in a process that was forked while its parent used UCX. "
         "Fork earlier, call exec, or use SHOAL_TRANSPORT=tcp.");
  }
  process_ = process_id();
  ++count_;
}

Context::Context() {
  // UCX's thread inherits this mask, and must not take the program's signals.
  const SignalsBlocked blocked;
  ucp_config_t* read = nullptr;
  ucp_.check(ucp_.config_read(nullptr, nullptr, &read), "read its settings");
  const std::unique_ptr<ucp_config_t, void (*)(ucp_config_t*)> config(read, ucp_.config_release);
  const auto full_name = [](const Setting& each) { return std::string(each.prefix) + each.name; };
  // Each version may refuse the spelling that it does not know.
  const auto apply = [&](const Setting& each) {
    ucp_.config_modify(read, each.name, each.value);
    if (!each.prefix.empty()) ucp_.config_modify(read, full_name(each).c_str(), each.value);
  };
  for (const Setting& each : required_settings) apply(each);
  for (const Setting& each : default_settings) {
    if (!environment(("UCX_" + full_name(each)).c_str())) apply(each);
  }
  ucp_params_t wanted{};
  wanted.field_mask = UCP_PARAM_FIELD_FEATURES;
  wanted.features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP;
  ucp_context_h context = nullptr;
  ucp_.check(ucp_.init_version(UCP_API_MAJOR, UCP_API_MINOR, &wanted, read, &context), "start");
  context_.reset(context);
}

}  // namespace shoal::detail::ucx
