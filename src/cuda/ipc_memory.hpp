// Shares device memory between processes, by CUDA IPC.
//
// Opening an allocation takes far longer than most calls, so it stays open. But CUDA leaves it
// undefined to free memory that another process has open, and tells nobody of a free. So only
// memory that Shoal itself frees is exported, and it is freed once every importer has closed it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <tuple>

#include "cuda/device_api.hpp"
#include "cuda/polling.hpp"
#include "cuda/sync_state.hpp"

namespace shoal::detail::gpu {

// A buffer as its owner describes it. `data` is null if the call does not use it.
struct DeviceBuffer {
  std::byte* data = nullptr;
  std::size_t bytes = 0;
  DeviceAllocation allocation{};
  // Set only for another process: the IPC handle, and the shared word that says whether it is open.
  IpcHandle handle{};
  Address ipc_state = 0;
};

// What this process exports and imports on one GPU. Any thread may use it.
class IpcMemory : public std::enable_shared_from_this<IpcMemory> {
 public:
  using SharedSync = std::shared_ptr<SyncState>;

  static std::shared_ptr<IpcMemory> of(const std::shared_ptr<DeviceApi>& device);
  explicit IpcMemory(std::shared_ptr<DeviceApi> device);

  std::byte* allocate(std::size_t bytes);
  // Waits for the importers. If one is slow, the memory is freed later, once that has closed it.
  void free(std::byte* memory) noexcept;
  // Whether it came from `allocate`.
  bool owns(const DeviceAllocation& allocation);

  // Fills in the IPC fields of a buffer from `allocate`. False where the system does not allow IPC.
  bool export_to(const SharedSync& sync, int importer, DeviceBuffer& buffer);
  // The buffer's address here, or null if it cannot be opened. It stays open for `kernel`.
  std::byte* import_from(const SharedSync& sync, int owner, const DeviceBuffer& buffer,
                         SlotHandle kernel);
  // Ends a group's exports and imports. The rank's streams must have passed its calls.
  void leave(const SyncState& sync) noexcept;

 private:
  struct OwnedAllocation {
    std::uint64_t id;
    std::optional<IpcHandle> handle{};
  };
  struct IpcExport {
    SharedSync sync;
    int importer;
    Address state;
  };
  struct IpcImport {
    SharedSync sync;
    int owner;
    Address state;
    std::byte* base;
    std::deque<SlotHandle> kernels{};  // The kernels that may still use it.
  };

  void await_importers(const std::function<bool()>& have_closed) noexcept;
  // Frees what all importers have closed. True if no revoked export is left.
  bool free_closed();
  // Closes the unused imports whose owner has revoked them or gone, and all those of `leaving`.
  // True if it closed any.
  bool close_imports(const SyncState* leaving);
  std::optional<Seconds> poll();

  const std::shared_ptr<DeviceApi> device_;
  // These two are held from removing an entry until the device is done with it. They are taken
  // before `mutex_`.
  std::mutex closing_mutex_;
  std::mutex freeing_mutex_;
  std::mutex mutex_;
  std::map<std::byte*, OwnedAllocation> owned_;
  std::map<std::tuple<const SyncState*, int, std::uint64_t>, IpcImport> imports_;
  std::multimap<std::byte*, IpcExport> exports_;
  std::multimap<std::byte*, IpcExport> revoked_;  // Until their importers have closed them.
  std::set<std::byte*> to_free_;
  std::shared_ptr<IpcMemory> self_;  // Keeps this alive while the thread has memory to free.
  Clock::time_point last_close_;     // Only the thread touches this.
  // Separate from the watchdog: closing and freeing may wait for a stream that it must release.
  PollingThread thread_;
};

}  // namespace shoal::detail::gpu
