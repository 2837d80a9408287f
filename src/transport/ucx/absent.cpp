// Takes the place of this folder's other files where UCX's headers are missing.
#include "base/fail.hpp"
#include "transport/ucx/transport.hpp"

namespace shoal::detail {

std::unique_ptr<MessageTransport> make_ucx_transport(const UcxSetup& /*setup*/) {
  fail(ErrorCode::unsupported,
       "SHOAL_TRANSPORT=ucx: Shoal was built without UCX. Install its headers (libucx-dev on "
       "Debian and Ubuntu) and build again, or use auto or tcp.");
}

}  // namespace shoal::detail
