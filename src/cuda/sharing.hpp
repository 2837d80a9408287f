// Device memory across processes, by CUDA IPC.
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

#include "cuda/board.hpp"
#include "cuda/device.hpp"
#include "cuda/polling.hpp"

namespace shoal::detail::gpu {

// A buffer as its owner describes it. Null if the call does not use it.
struct Buffer {
  std::byte* data = nullptr;
  std::size_t bytes = 0;
  Allocation allocation{};
  // Only for another process: the allocation's handle, and a word that says whether it is open.
  IpcHandle handle{};
  Address export_state = 0;
};

// What this process exports and imports on one GPU. Any thread may use it.
class IpcMemory : public std::enable_shared_from_this<IpcMemory> {
 public:
  using SharedBoard = std::shared_ptr<Board>;

  static std::shared_ptr<IpcMemory> of(const std::shared_ptr<Device>& device);
  explicit IpcMemory(std::shared_ptr<Device> device);

  Device& device() const { return *device_; }

  std::byte* allocate(std::size_t bytes);
  // Waits for the importers. If one is slow, the memory is freed later, once that has closed it.
  void free(std::byte* memory) noexcept;
  // Whether it came from `allocate`.
  bool owns(const Allocation& allocation);

  // Completes the description of a buffer that it owns. False where the system does not allow it.
  bool export_to(const SharedBoard& board, int importer, Buffer& buffer);
  // The buffer's address here, or null if it cannot be opened. It stays open for `kernel`.
  std::byte* import_from(const SharedBoard& board, int owner, const Buffer& buffer, Ticket kernel);
  // Ends a group's exports and imports. The rank's streams must have passed its calls.
  void leave(const Board& board) noexcept;

 private:
  struct Owned {
    std::uint64_t id;
    std::optional<IpcHandle> handle{};
  };
  struct Export {
    SharedBoard board;
    int importer;
    Address state;
  };
  struct Import {
    SharedBoard board;
    int owner;
    Address state;
    std::byte* base;
    std::deque<Ticket> kernels{};  // Those that may still use it.
  };

  void await_importers(const std::function<bool()>& have_closed) noexcept;
  // True if no more waits to be freed or forgotten.
  bool free_closed();
  // True if it closed any.
  bool close_imports(const Board* leaving);
  std::optional<Seconds> poll();

  const std::shared_ptr<Device> device_;
  // Held from taking an entry out until the device is done with it. Taken before `mutex_`.
  std::mutex closing_mutex_;
  std::mutex freeing_mutex_;
  std::mutex mutex_;
  std::map<std::byte*, Owned> owned_;
  std::map<std::tuple<const Board*, int, std::uint64_t>, Import> imports_;
  std::multimap<std::byte*, Export> exports_;
  std::multimap<std::byte*, Export> revoked_;  // Until their importers have closed them.
  std::set<std::byte*> to_free_;
  std::shared_ptr<IpcMemory> self_;  // While the thread has memory to free.
  Clock::time_point last_close_;     // Only the thread touches this.
  // The watchdog will not do: closing and freeing may wait for a stream that it has to release.
  PollingThread thread_;
};

}  // namespace shoal::detail::gpu
