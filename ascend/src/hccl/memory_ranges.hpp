// The reserved addresses that a program has given to one communicator, and their active parts.
#pragma once

#include <map>
#include <mutex>

#include "acl/stream.hpp"

namespace shoal::ascend {

// Shoal's calls take any memory, so this serves to refuse what is out of order. Any thread may use
// it.
class MemoryRanges {
 public:
  void set(void* base, std::size_t bytes);
  void unset(void* base);
  // Maps the memory too, unless the program has. `deactivate` then unmaps it.
  void activate(void* address, std::size_t bytes, std::size_t offset, aclrtDrvMemHandle handle);
  void deactivate(void* address);

 private:
  struct ActivePart {
    AddressRange range;
    bool owns_mapping;
  };

  std::mutex mutex_;
  std::map<void*, AddressRange> ranges_;
  std::map<void*, ActivePart> active_;
};

}  // namespace shoal::ascend
