// ACL's functions for memory.
#include "acl/allocations.hpp"
#include "acl/context.hpp"
#include "settings.hpp"

namespace shoal::ascend {
namespace {

AddressRange checked_destination(void* to, std::size_t room, std::size_t bytes,
                                 const Chip* chip = nullptr) {
  if (to != nullptr && bytes > room) {
    refuse(codes::unusable, "{} bytes do not fit a destination of {}.", bytes, room);
  }
  return checked_buffer("the destination", to, bytes, chip);
}

AddressRange checked_copy(void* to, std::size_t room, const void* from, std::size_t bytes,
                          aclrtMemcpyKind kind) {
  check_enum(kind, ACL_MEMCPY_DEFAULT, "aclrtMemcpyKind");
  const Chip* chip = kind == ACL_MEMCPY_DEFAULT ? nullptr : Chip::from_environment();
  const bool to_device = kind == ACL_MEMCPY_HOST_TO_DEVICE || kind == ACL_MEMCPY_DEVICE_TO_DEVICE;
  const bool from_device = kind >= ACL_MEMCPY_DEVICE_TO_HOST;
  AddressRange both = checked_buffer("the source", from, bytes, from_device ? chip : nullptr);
  both |= checked_destination(to, room, bytes, to_device ? chip : nullptr);
  const auto check_is_host = [&](std::string_view name, const void* data) {
    if (find_region(data).device == DeviceBackend::host) return;
    refuse(codes::unusable,
           "the {} is device memory, but the kind of copy says host. {}, which SHOAL_SOC names, "
           "tells them apart.",
           name, chip->name);
  };
  if (chip != nullptr && bytes != 0 && !to_device) check_is_host("destination", to);
  if (chip != nullptr && bytes != 0 && !from_device) check_is_host("source", from);
  return both;
}

// The back end that can reach both addresses.
DeviceBackend& backend_for(const void* first, const void* second = nullptr) {
  for (const void* each : {first, second}) {
    const MemoryRegion region = find_region(each);
    if (region.device != DeviceBackend::host) return *region.backend;
  }
  return cpu_backend();
}

}  // namespace
}  // namespace shoal::ascend

using namespace shoal::ascend;

aclError aclrtMalloc(void** pointer, size_t size, aclrtMemMallocPolicy policy) {
  return acl_call(__func__, [&] {
    require(pointer, "pointer");
    check_enum(policy, ACL_MEM_MALLOC_NORMAL_ONLY_P2P, "aclrtMemMallocPolicy");
    const std::shared_ptr<AclDevice> device = AclContext::current()->device;
    *pointer = allocate_memory(device->backend, size, device->id);
  });
}

aclError aclrtMallocHost(void** pointer, size_t size) {
  return acl_call(__func__, [&] {
    require(pointer, "pointer");
    *pointer = allocate_memory(chosen_backend(), size, DeviceBackend::host);
  });
}

aclError aclrtFree(void* pointer) {
  return acl_call(__func__, [&] { free_memory(pointer, /*is_host=*/false); });
}

aclError aclrtFreeHost(void* pointer) {
  return acl_call(__func__, [&] { free_memory(pointer, /*is_host=*/true); });
}

aclError aclrtMemcpy(void* dst, size_t destMax, const void* src, size_t count,
                     aclrtMemcpyKind kind) {
  return acl_call(__func__, [&] {
    checked_copy(dst, destMax, src, count, kind);
    if (count != 0) backend_for(dst, src).copy(dst, src, count);
  });
}

aclError aclrtMemset(void* pointer, size_t maxCount, int32_t value, size_t count) {
  return acl_call(__func__, [&] {
    checked_destination(pointer, maxCount, count);
    if (count != 0) backend_for(pointer).fill(pointer, value, count);
  });
}

aclError aclrtMemcpyAsync(void* dst, size_t destMax, const void* src, size_t count,
                          aclrtMemcpyKind kind, aclrtStream stream) {
  return acl_call(__func__, [&] {
    const AddressRange buffers = checked_copy(dst, destMax, src, count, kind);
    get_stream(stream)->add(buffers, [&](DeviceQueue& queue) {
      if (count != 0) queue.copy(dst, src, count);
    });
    finish_framework_stream(stream);
  });
}

aclError aclrtMemsetAsync(void* pointer, size_t maxCount, int32_t value, size_t count,
                          aclrtStream stream) {
  return acl_call(__func__, [&] {
    const AddressRange buffer = checked_destination(pointer, maxCount, count);
    get_stream(stream)->add(buffer, [&](DeviceQueue& queue) {
      if (count != 0) queue.fill(pointer, value, count);
    });
    finish_framework_stream(stream);
  });
}

aclError aclrtGetMemInfo(aclrtMemAttr attr, size_t* free, size_t* total) {
  return acl_call(__func__, [&] {
    require(free, "free");
    require(total, "total");
    check_enum(attr, ACL_HBM_MEM_NORMAL, "aclrtMemAttr");
    const std::shared_ptr<AclDevice> device = AclContext::current()->device;
    const DeviceBackend::MemoryInfo capacity = device->backend.capacity(device->id);
    *free = capacity.free;
    *total = capacity.total;
  });
}
