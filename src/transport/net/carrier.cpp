#include "transport/net/carrier.hpp"

#include "base/fail.hpp"

namespace shoal::detail {

std::unique_ptr<Carrier> make_carrier(const Settings& settings) {
  if (settings.transport == Transport::ucx) {
    fail(ErrorCode::unsupported,
         "SHOAL_TRANSPORT=ucx is not available in this version. Use auto, shm or tcp.");
  }
  return make_tcp_carrier(settings.keep_alive);
}

}  // namespace shoal::detail
