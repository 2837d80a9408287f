// Lets the operators of the Ascend C library find one of PyTorch's groups by its name.
#pragma once

#include <string>

#include "shoal/communicator.hpp"

namespace shoal::pytorch {

// While it lives, `name` means `group` to the threads that use `device`. Nothing here blocks.
class AscendName {
 public:
  // `library` is the path of libshoal_ascend.so, which stays loaded.
  AscendName(const std::string& library, const Communicator& group, std::string name, int device);
  AscendName(const AscendName&) = delete;
  AscendName& operator=(const AscendName&) = delete;
  ~AscendName() { release_(name_.c_str(), device_); }

 private:
  const std::string name_;
  const int device_;
  void (*release_)(const char* name, int device);
};

}  // namespace shoal::pytorch
