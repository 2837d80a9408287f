// A process may hold two copies of this library: the Python package's, and that of another
// installed tree. Programs reach the one that was loaded first, so everything is passed on to that
// one.
#include "bridge.hpp"

#include <dlfcn.h>

#include <cstdio>
#include <cstring>
#include <map>

#include "acl/context.hpp"
#include "hccl/communicator.hpp"

namespace shoal::ascend {

// One copy's side of the bridge. Each copy has its own libshoal, so a `Communicator` cannot cross.
// Its `CommBackend` can, since virtual calls lead back to the copy that made it.
struct Bridge {
  void (*adopt)(Comm::Adopted group, const char* name, int device);
  void (*release)(const char* name, int device);
  void (*use_device)(int device);
  void (*finish_device)(int device);
};

namespace {

// Copies that give the same text agree on `Bridge` and on what crosses it.
const char* bridge_version() {
  static const auto& text =
      *new std::string(fmt::format("{}+{}.{}", SHOAL_VERSION, sizeof(Call), sizeof(Fusion)));
  return text.c_str();
}

// Sets the handle of an adopted communicator, and drops the one that it had.
void replace_adopted(const char* name, int device, void* handle) {
  static std::mutex mutex;
  static auto& handles = *new std::map<std::pair<std::string, int>, void*>;
  std::unique_lock lock(mutex);
  const auto before = handles.extract({name, device});
  if (handle != nullptr) handles[{name, device}] = handle;
  lock.unlock();
  if (before) HandleTable<Comm>::remove(before.mapped());
}

constexpr Bridge own_bridge{
    [](Comm::Adopted group, const char* name, int device) {
      const auto comm = std::make_shared<Comm>(std::move(group), name, device);
      replace_adopted(name, device, HandleTable<Comm>::add(comm));
      if (!has_framework_device()) set_framework_device(device);
    },
    [](const char* name, int device) { replace_adopted(name, device, nullptr); },
    set_framework_device,
    [](int device) {
      for (const auto& stream : AclStream::all()) {
        if (stream->device->id == device) stream->finish();
      }
    }};

const Bridge& find_bridge() {
  void* const first = dlopen("libshoal_ascend.so", RTLD_LAZY | RTLD_NOLOAD);
  if (first == nullptr) return own_bridge;
  using Entry = const Bridge* (*)(const char* version);
  const auto entry = reinterpret_cast<Entry>(dlsym(first, "shoal_bridge"));
  if (const Bridge* found = entry != nullptr ? entry(bridge_version()) : nullptr) return *found;
  std::fputs(
      "shoal: this process has loaded the Ascend libraries of another version of Shoal, which will "
      "not know PyTorch's groups. Use those under `shoal paths ascend`.\n",
      stderr);
  return own_bridge;
}

const Bridge& bridge() {
  static const Bridge& found = find_bridge();
  return found;
}

}  // namespace
}  // namespace shoal::ascend

using namespace shoal::ascend;

extern "C" const Bridge* shoal_bridge(const char* version) {
  return std::strcmp(version, bridge_version()) == 0 ? &own_bridge : nullptr;
}

int shoal_adopt_communicator(const void* communicator, const char* name, int device) {
  return hccl_call(__func__, [&] {
    const auto& group = require(static_cast<const shoal::Communicator*>(communicator), "the group");
    require(name, "the name");
    if (device < 0) refuse(codes::no_such_device, "there is no device {}.", device);
    bridge().adopt({group.rank(), group.size(), cpu_backend().make_comm(group, device)}, name,
                   device);
  });
}

void shoal_release_communicator(const char* name, int device) {
  guarded(__func__, [&] { bridge().release(&require(name, "the name"), device); });
}

void shoal_use_device(int device) {
  guarded(__func__, [&] { bridge().use_device(device); });
}

void shoal_finish_device(int device) {
  guarded(__func__, [&] { bridge().finish_device(device); });
}
