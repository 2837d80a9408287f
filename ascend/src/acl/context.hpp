// ACL's contexts, which say which device and default stream a thread uses.
#pragma once

#include <memory>
#include <string_view>

#include "acl/stream.hpp"

namespace shoal::ascend {

// All the contexts of a device share its default stream.
struct AclContext {
  static constexpr std::string_view kind = "context";

  // The calling thread's context. If it has none, the first returns null. The second then returns
  // that of the framework's device, or refuses.
  static std::shared_ptr<AclContext> find_current();
  static std::shared_ptr<AclContext> current();

  std::shared_ptr<AclDevice> device;
  std::shared_ptr<AclStream> default_stream;
  void* handle = nullptr;
};

// A null handle means the default stream of the thread's device. If the thread has no device,
// `find_stream` then returns null, and `get_stream` refuses.
std::shared_ptr<AclStream> find_stream(aclrtStream handle);
std::shared_ptr<AclStream> get_stream(aclrtStream handle);

// Call it after adding work. PyTorch gives the null stream as its own, and its next operator waits
// for nothing. So once it has a device, this waits for that stream.
void finish_framework_stream(aclrtStream handle);

// The device that PyTorch uses, once it has used one. Its memory is not from `aclrtMalloc`.
void set_framework_device(int id);
bool has_framework_device();

void check_device(int id);

}  // namespace shoal::ascend
