// ACL's functions for streams.
#include "acl/allocations.hpp"
#include "acl/context.hpp"

namespace shoal::ascend {
namespace {

void create_stream(aclrtStream* handle) {
  require(handle, "stream");
  const std::shared_ptr<AclContext> context = AclContext::current();
  *handle = HandleTable<AclStream>::add(AclStream::make(context->device, context->handle));
}

}  // namespace
}  // namespace shoal::ascend

using namespace shoal::ascend;

aclError aclrtCreateStream(aclrtStream* stream) {
  return acl_call(__func__, [&] { create_stream(stream); });
}

aclError aclrtCreateStreamWithConfig(aclrtStream* stream, uint32_t /*priority*/,
                                     uint32_t /*flag*/) {
  return acl_call(__func__, [&] { create_stream(stream); });
}

aclError aclrtDestroyStream(aclrtStream stream) {
  return acl_call(__func__, [&] {
    remove_object<AclStream>(stream)->close();
    release_freed_memory();
  });
}

aclError aclrtSynchronizeStream(aclrtStream stream) {
  return acl_call(__func__, [&] {
    get_stream(stream)->synchronize();
    release_freed_memory();
  });
}

aclError aclrtSynchronizeStreamWithTimeout(aclrtStream stream, int32_t timeout) {
  return acl_call(__func__, [&] {
    if (timeout < -1) {
      refuse(codes::invalid, "the timeout is {} ms. Give 0 or more, or -1 for none.", timeout);
    }
    using shoal::Seconds;
    const Seconds limit = timeout == -1 ? Seconds::max() : Seconds(timeout / 1e3);
    if (!get_stream(stream)->synchronize(limit)) {
      refuse(codes::timeout,
             "timed out after {} ms. The work goes on until the stream is destroyed; "
             "`shoal status` shows who waits for whom.",
             timeout);
    }
    release_freed_memory();
  });
}

aclError aclrtSetStreamFailureMode(aclrtStream stream, uint64_t mode) {
  return acl_call(__func__, [&] {
    if (mode > ACL_STOP_ON_FAILURE) {
      refuse(codes::invalid, "{} is not a valid failure mode: 0 continues, and 1 stops.", mode);
    }
    get_stream(stream)->stop_on_failure(mode == ACL_STOP_ON_FAILURE);
  });
}
