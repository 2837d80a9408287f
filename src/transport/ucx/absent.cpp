// Takes the place of this folder's other files where UCX's headers are missing.
#include "base/fail.hpp"
#include "transport/net/backend.hpp"

namespace shoal::detail {

std::unique_ptr<NetBackend> make_ucx_backend(Seconds /*keep_alive*/) {
  fail(ErrorCode::unsupported,
       "SHOAL_TRANSPORT=ucx: Shoal was built without UCX. Install its headers (libucx-dev on "
       "Debian and Ubuntu) and build again, or use auto or tcp.");
}

}  // namespace shoal::detail
