// Messages over UCX, which is loaded at run time.
#pragma once

#include <memory>

#include "base/doorbell.hpp"
#include "transport/channel.hpp"

namespace shoal::detail {

// Both references must last until the transport is destroyed.
struct UcxSetup {
  int rank;
  ControlPlane& control;
  Doorbell& doorbell;
};

// Throws `unsupported` if UCX is missing. It does not call `control` before it is used.
//
// A large stable message is read only once its receiver posts or peeks it, like a zero-copy send in
// shared memory. It shows in `unread` once its header is there.
std::unique_ptr<MessageTransport> make_ucx_transport(const UcxSetup& setup);

}  // namespace shoal::detail
