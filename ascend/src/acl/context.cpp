#include "acl/context.hpp"

#include <algorithm>
#include <map>
#include <utility>

#include "acl/allocations.hpp"
#include "settings.hpp"
#include "shoal/chip.hpp"

namespace shoal::ascend {
namespace {

// A handle and not a pointer, so that it becomes invalid when any thread destroys the context.
thread_local void* current_context = nullptr;
std::atomic<bool> initialized{false};
std::atomic<int> framework_device{DeviceBackend::host};
// PyTorch's current device is the thread's. A thread that has set none gets the latest.
thread_local int own_framework_device = DeviceBackend::host;

// A device is in use while it has a context: one that was created, or the default one, which lasts
// until every aclrtSetDevice has been undone.
class Devices {
 public:
  static Devices& instance() {
    static Devices& devices = *new Devices;
    return devices;
  }

  void set(int id) {
    const std::lock_guard lock(mutex_);
    DeviceUse& use = use_of(id);
    if (use.sets.empty()) use.default_context = add_context(use);
    ++use.sets[std::this_thread::get_id()];
    current_context = use.default_context;
  }

  // Undoes one `set`: this thread's, or else another's.
  void reset(int id) {
    std::unique_lock lock(mutex_);
    const auto found = uses_.find(id);
    if (found == uses_.end() || found->second.sets.empty()) return;
    DeviceUse& use = found->second;
    auto set = use.sets.find(std::this_thread::get_id());
    const bool is_own = set != use.sets.end();
    if (!is_own) set = use.sets.begin();
    const bool is_last = --set->second == 0;
    if (is_last) use.sets.erase(set);
    if ((is_last || !is_own) && current_context == use.default_context) current_context = nullptr;
    if (use.sets.empty()) remove_context(std::exchange(use.default_context, nullptr), lock);
  }

  void* create_context(int id) {
    const std::lock_guard lock(mutex_);
    return current_context = add_context(use_of(id));
  }

  // It is made at first use, and lasts as long as the process.
  std::shared_ptr<AclContext> framework_context(int id) {
    const std::lock_guard lock(mutex_);
    DeviceUse& use = use_of(id);
    if (use.framework_context == nullptr) use.framework_context = add_context(use);
    return object_of<AclContext>(use.framework_context);
  }

  void destroy_context(void* handle) {
    std::unique_lock lock(mutex_);
    const DeviceUse& use = uses_.at(object_of<AclContext>(handle)->device->id);
    if (use.default_context == handle) {
      refuse(codes::unusable, "that is a device's default context, which aclrtResetDevice ends.");
    }
    if (use.framework_context == handle) refuse(codes::unusable, "that is PyTorch's context.");
    remove_context(handle, lock);
  }

 private:
  struct DeviceUse {
    std::shared_ptr<AclStream> default_stream;
    int contexts = 0;
    void* default_context = nullptr;
    void* framework_context = nullptr;
    std::map<std::thread::id, int> sets{};
  };

  DeviceUse& use_of(int id) {
    if (!uses_.contains(id)) {
      uses_[id] = {AclStream::make(std::make_shared<AclDevice>(id, chosen_backend()), nullptr)};
    }
    return uses_[id];
  }

  static void* add_context(DeviceUse& use) {
    const auto context = std::make_shared<AclContext>();
    context->device = use.default_stream->device;
    context->default_stream = use.default_stream;
    ++use.contexts;
    return context->handle = HandleTable<AclContext>::add(context);
  }

  void remove_context(void* handle, std::unique_lock<std::mutex>& lock) {
    const std::shared_ptr<AclDevice> device = remove_object<AclContext>(handle)->device;
    const bool is_last = --uses_.at(device->id).contexts == 0;
    if (is_last) uses_.erase(device->id);
    lock.unlock();
    std::vector<std::shared_ptr<AclStream>> ending = AclStream::all();
    std::erase_if(ending, [&](const auto& stream) {
      return stream->device != device || (!is_last && stream->context != handle);
    });
    // Close first the streams whose work will be aborted, since the others may be waiting for it.
    std::partition(ending.begin(), ending.end(),
                   [](const auto& each) { return each->has_timed_out(); });
    for (const auto& stream : ending) stream->close();
    release_freed_memory();
  }

  std::mutex mutex_;
  std::map<int, DeviceUse> uses_;
};

void synchronize_device(const std::shared_ptr<AclDevice>& device) {
  std::exception_ptr first;
  for (const auto& stream : AclStream::all()) {
    try {
      if (stream->device == device && !stream->is_recovering()) stream->synchronize();
    } catch (const Error&) {
      if (!first) first = std::current_exception();
    }
  }
  release_freed_memory();
  if (first) std::rethrow_exception(first);
}

}  // namespace

std::shared_ptr<AclContext> AclContext::find_current() {
  return current_context != nullptr ? HandleTable<AclContext>::find(current_context) : nullptr;
}

std::shared_ptr<AclContext> AclContext::current() {
  if (auto context = find_current()) return context;
  if (has_framework_device()) {
    const int id = own_framework_device >= 0 ? own_framework_device : framework_device.load();
    return Devices::instance().framework_context(id);
  }
  refuse(codes::no_context,
         "this thread has no context. Call aclrtSetDevice or aclrtSetCurrentContext first.");
}

std::shared_ptr<AclStream> find_stream(aclrtStream handle) {
  if (handle != nullptr) return object_of<AclStream>(handle);
  const std::shared_ptr<AclContext> context = AclContext::find_current();
  return context ? context->default_stream : nullptr;
}

std::shared_ptr<AclStream> get_stream(aclrtStream handle) {
  return handle != nullptr ? object_of<AclStream>(handle) : AclContext::current()->default_stream;
}

void finish_framework_stream(aclrtStream handle) {
  if (handle == nullptr && has_framework_device()) get_stream(handle)->synchronize();
}

void set_framework_device(int id) { framework_device = own_framework_device = id; }
bool has_framework_device() { return framework_device >= 0; }

void check_device(int id) {
  if (const int count = device_count(); id < 0 || id >= count) {
    refuse(codes::no_such_device,
           "there is no device {}. The devices are 0 to {}; SHOAL_DEVICE_COUNT gives more.", id,
           count - 1);
  }
}

}  // namespace shoal::ascend

using namespace shoal::ascend;

aclError aclInit(const char* /*configPath*/) {
  return acl_call(__func__, [] {
    // Read the settings now, so that a bad one is reported at once.
    chosen_backend();
    device_count();
    shoal::Chip::from_environment();
    if (initialized.exchange(true)) refuse(codes::repeated, "ACL is already initialized.");
  });
}

aclError aclFinalize() {
  return acl_call(__func__, [] {
    initialized = false;
    // The program may exit next, which would lose the work.
    for (const auto& stream : AclStream::all()) stream->finish();
    release_freed_memory();
  });
}

const char* aclrtGetSocName() {
  const char* name = nullptr;
  guarded(__func__, [&] { name = shoal::Chip::reported_name(); });
  return name;
}

aclError aclrtGetDeviceCount(uint32_t* count) {
  return acl_call(__func__, [&] { require(count, "count") = device_count(); });
}

aclError aclrtSetDevice(int32_t deviceId) {
  return acl_call(__func__, [&] {
    check_device(deviceId);
    Devices::instance().set(deviceId);
  });
}

aclError aclrtResetDevice(int32_t deviceId) {
  return acl_call(__func__, [&] {
    check_device(deviceId);
    Devices::instance().reset(deviceId);
  });
}

aclError aclrtGetDevice(int32_t* deviceId) {
  return acl_call(__func__, [&] {
    require(deviceId, "deviceId");
    *deviceId = AclContext::current()->device->id;
  });
}

aclError aclrtSynchronizeDevice() {
  return acl_call(__func__, [] { synchronize_device(AclContext::current()->device); });
}

aclError aclrtSetDeviceSatMode(aclrtFloatOverflowMode mode) {
  return acl_call(__func__, [&] {
    check_enum(mode, ACL_RT_OVERFLOW_MODE_INFNAN, "aclrtFloatOverflowMode");
    const std::shared_ptr<AclDevice> device = AclContext::current()->device;
    const bool saturates = mode == ACL_RT_OVERFLOW_MODE_SATURATION;
    if (saturates && !device->backend.can_saturate()) {
      refuse(codes::unsupported, "this kind of device cannot saturate.");
    }
    device->saturates = saturates;
  });
}

aclError aclrtCreateContext(aclrtContext* context, int32_t deviceId) {
  return acl_call(__func__, [&] {
    require(context, "context");
    check_device(deviceId);
    *context = Devices::instance().create_context(deviceId);
  });
}

aclError aclrtDestroyContext(aclrtContext context) {
  return acl_call(__func__, [&] { Devices::instance().destroy_context(context); });
}

aclError aclrtSetCurrentContext(aclrtContext context) {
  return acl_call(__func__, [&] { current_context = object_of<AclContext>(context)->handle; });
}

aclError aclrtGetCurrentContext(aclrtContext* context) {
  return acl_call(__func__, [&] {
    require(context, "context");
    *context = AclContext::current()->handle;
  });
}
