#include "transport/net/backend.hpp"

namespace shoal::detail {

std::unique_ptr<NetBackend> make_backend(const Settings& settings) {
  if (settings.transport == Transport::ucx) return make_ucx_backend(settings.keep_alive);
  return make_tcp_backend(settings.keep_alive);
}

}  // namespace shoal::detail
