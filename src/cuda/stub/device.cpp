// Takes the place of driver/ in builds without nvcc.
#include "cuda/device_api.hpp"

#include "base/fail.hpp"

namespace shoal {

int cuda::device_count() { return 0; }

std::shared_ptr<detail::gpu::DeviceApi> detail::gpu::open_device(int number) {
  fail(ErrorCode::unsupported,
       "cannot use GPU {}: this build of Shoal has no CUDA kernels. Build it with nvcc on the "
       "PATH, and with SHOAL_CUDA on.",
       number);
}

}  // namespace shoal
