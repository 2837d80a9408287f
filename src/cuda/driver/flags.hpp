// Words of shared host memory that streams write and wait for. That takes cuMemHostRegister and
// stream memory operations, which some systems lack.
#pragma once

#include <cstddef>
#include <mutex>
#include <span>

#include "cuda/device_api.hpp"
#include "cuda/driver/context.hpp"

namespace shoal::detail::gpu {

// Implements the flag functions of `DeviceApi`. Any thread may use it.
class StreamFlags {
 public:
  explicit StreamFlags(const PrimaryContext& context) : context_(context) {}
  ~StreamFlags();

  bool are_supported();
  std::byte* pin(std::byte* pages, std::size_t bytes);
  void unpin(std::byte* pages) noexcept;
  CUresult signal(Stream stream, std::span<const Flag> awaited, std::span<const Flag> written);

 private:
  bool probe();
  bool works(CUresult result) const;

  const Driver& cu_ = Driver::get();
  const PrimaryContext& context_;
  std::once_flag probed_;
  bool are_supported_ = false;
  // The probe's resources are kept, since releasing them may wait for the whole device.
  struct {
    std::byte* page = nullptr;
    std::byte* address = nullptr;
    Stream stream = nullptr;
  } probe_;
};

}  // namespace shoal::detail::gpu
