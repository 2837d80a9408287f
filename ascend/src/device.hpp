#pragma once

#include <memory>
#include <string_view>

#include "stream.hpp"

namespace shoal::ascend {

// A device in use. All its contexts share the default stream.
struct Context {
  static constexpr std::string_view kind = "context";

  // This thread's. Without one, the first gives null and the second refuses.
  static std::shared_ptr<Context> find_current();
  static std::shared_ptr<Context> current();

  std::shared_ptr<Device> device;
  std::shared_ptr<AclStream> default_stream;
  void* handle = nullptr;
};

void check_device(int id);

}  // namespace shoal::ascend
