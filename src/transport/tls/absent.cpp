// Takes the place of this folder's other files where OpenSSL's headers are missing.
#include "base/fail.hpp"
#include "transport/tls/backend.hpp"

namespace shoal::detail {

void load_tls() {
  fail(ErrorCode::unsupported,
       "SHOAL_ENCRYPT=1: Shoal was built without OpenSSL 3. Install its headers (libssl-dev on "
       "Debian and Ubuntu) and build again.");
}

std::unique_ptr<NetBackend> make_tls_backend(std::unique_ptr<NetBackend> /*inner*/,
                                             const TlsSetup& /*setup*/) {
  load_tls();
  return nullptr;
}

}  // namespace shoal::detail
