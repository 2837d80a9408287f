// Preloaded in front of libshoal, this spoils the last rank's float32 results, as TEST_FAULT says:
// "flip" changes one bit in the fifth call only, and "stale" gives each call the output of the
// last.
#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <span>
#include <string_view>
#include <vector>

#include "shoal/communicator.hpp"

void shoal::Communicator::run(const Call& call) const {
  static const auto real = reinterpret_cast<void (*)(const Communicator*, const Call&)>(
      dlsym(RTLD_NEXT, "_ZNK5shoal12Communicator3runERKNS_4CallE"));
  real(this, call);
  if (rank() != size() - 1 || call.out.type != DataType::float32 || call.out.count == 0) return;

  const std::span out(static_cast<std::byte*>(call.out.data), call.out.count * sizeof(float));
  static int calls = 0;
  static std::vector<std::byte> last(out.begin(), out.end());
  const char* fault = std::getenv("TEST_FAULT");
  if (fault != nullptr && std::string_view(fault) == "stale") {
    std::swap_ranges(last.begin(), last.end(), out.begin());
  } else if (++calls == 5) {
    out[out.size() - sizeof(float)] ^= std::byte{1};
  }
}
