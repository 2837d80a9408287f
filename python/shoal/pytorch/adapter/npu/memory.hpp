// The device's memory. Behind each npu storage lies a CPU storage that owns the bytes, so the CPU's
// kernels can read, write and resize them in place.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/Storage.h>

namespace shoal::pytorch::npu {

inline constexpr c10::DeviceType device_type = c10::DeviceType::PrivateUse1;
inline constexpr int max_devices = 127;  // What a `c10::DeviceIndex` holds.

// The calling thread's device.
inline thread_local c10::DeviceIndex current_index = 0;
// `index` is checked, and -1 means the calling thread's device.
c10::Device device_at(c10::DeviceIndex index);

c10::DeviceAllocator& device_allocator();
c10::Allocator& pinned_allocator();
bool is_pinned(const void* address);

// The CPU storage with the same bytes. If they came from elsewhere, it does not own them.
c10::Storage host_storage(const c10::Storage& storage);
// Call it when the host storage may have been resized.
void follow_host_storage(const c10::Storage& storage);
// Makes a CPU storage the memory of a new one on `device`.
c10::Storage adopt(c10::Storage host, c10::Device device);

// As torch_npu numbers the formats. It describes a storage, and changes no byte.
inline constexpr int plain_format = 2;
int format_of(const c10::Storage& storage);
void set_format(const c10::Storage& storage, int format);

}  // namespace shoal::pytorch::npu
