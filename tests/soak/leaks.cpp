#include "soak/leaks.hpp"

#include <malloc.h>
#include <unistd.h>

#include <algorithm>

#include "support/ranks.hpp"

namespace shoal::test {
namespace {

struct Resource {
  const char* name;
  std::size_t noise;  // Growth in a lap that means nothing.
  std::size_t (*measure)();
};

constexpr std::array<Resource, 6> resources = {{
    {"descriptors", 0, [] { return descriptors(getpid()).size(); }},
    {"threads", 0, [] { return proc_field("/proc/self/status", "Threads"); }},
    {"mappings", 0,
     []() -> std::size_t {
       const std::string maps = read_file("/proc/self/maps");
       return std::count(maps.begin(), maps.end(), '\n');
     }},
    {"bytes from malloc", 128, [] { return mallinfo2().uordblks + mallinfo2().hblkhd; }},
    // Not VmRSS: a staging ring is reserved whole, but its pages come into use over many laps.
    {"private resident bytes", 16 * kib,
     [] { return proc_field("/proc/self/status", "RssAnon") * kib; }},
    {"shared bytes", 12128, [] { return shared_bytes({getpid()}); }},
}};

}  // namespace

void ResourceLog::record() {
  std::transform(resources.begin(), resources.end(), laps_.emplace_back().begin(),
                 [](const Resource& resource) { return resource.measure(); });
}

std::string ResourceLog::steady_growth() const {
  constexpr std::size_t parts = 6;
  std::string found;
  for (std::size_t index = 0; laps_.size() >= parts && index < resources.size(); ++index) {
    // The least, since memory may be on its way back.
    std::vector<std::size_t> least(parts, SIZE_MAX);
    for (std::size_t lap = 0; lap < laps_.size(); ++lap) {
      std::size_t& part = least[lap * parts / laps_.size()];
      part = std::min(part, laps_[lap][index]);
    }
    const auto level = [&](std::size_t before, std::size_t after) {
      return after <= before + resources[index].noise * laps_.size() / parts;
    };
    if (std::adjacent_find(least.begin(), least.end(), level) == least.end()) {
      found += std::string(resources[index].name) + " " + testing::PrintToString(least) + "\n";
    }
  }
  return found;
}

}  // namespace shoal::test
