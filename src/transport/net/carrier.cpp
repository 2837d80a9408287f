#include "transport/net/carrier.hpp"

namespace shoal::detail {

std::unique_ptr<Carrier> make_carrier(const Settings& settings) {
  if (settings.transport == Transport::ucx) return make_ucx_carrier(settings.keep_alive);
  return make_tcp_carrier(settings.keep_alive);
}

}  // namespace shoal::detail
