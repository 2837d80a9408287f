// The object behind an `HcclComm`.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <thread>

#include "acl/context.hpp"
#include "backend/backend.hpp"
#include "hccl/memory_ranges.hpp"
#include "shoal/chip.hpp"

namespace shoal::ascend {

// Any thread may use it.
struct Comm {
  static constexpr std::string_view kind = "communicator";

  // A PyTorch group. Only operators reach it, by its name, and their calls block. PyTorch's own
  // work is on no ACL stream, so nothing else would order the two.
  struct Adopted {
    int rank;
    int size;
    std::unique_ptr<CommBackend> backend;
  };

  Comm(const Communicator& group, std::string name, DeviceBackend& backend, int device);
  Comm(Adopted group, std::string name, int device);
  // Finds a communicator by name. If there are several, the thread's device decides, or else which
  // thread created them.
  static std::shared_ptr<Comm> named(const char* name);

  // Checks a buffer of a call, as `checked_buffer` does.
  AddressRange checked(std::string_view what, Input buffer) const;
  // `role` names the rank in the error, as in "the root".
  int checked_rank(std::uint32_t number, std::string_view role) const;
  // Adds a `Call` or a `Batch` to the stream, or with no stream, runs it. `computed` is what it
  // writes by arithmetic, if anything.
  template <class Work>
  void submit(const Work& work, AddressRange buffers, aclrtStream stream,
              Output computed = {}) const {
    const std::shared_ptr<AclStream> found = checked_stream(stream);
    if (!found) return comm_backend->run(work, nullptr);
    if (is_adopted()) {
      found->synchronize();
      comm_backend->run(work, nullptr);
    }
    const auto add = [&](DeviceQueue& queue) {
      if (!is_adopted()) comm_backend->run(work, &queue);
      if (is_float(computed.type) && found->device->saturates) queue.saturate(computed);
    };
    found->add(buffers, add, comm_backend.get());
    finish_if_eager(*found, stream);
  }
  // Like `submit`, for a short function that uses the buffers from the host.
  void submit_function(const std::function<void()>& function, AddressRange buffers,
                       aclrtStream stream) const {
    const std::shared_ptr<AclStream> found = checked_stream(stream);
    if (!found) return function();
    found->add(buffers, [&](DeviceQueue& queue) { queue.stream.then(function); });
    finish_if_eager(*found, stream);
  }
  // Blocks until its calls have ended.
  void close() const;
  bool is_adopted() const { return !group; }

  const std::optional<Communicator> group;
  const int rank;
  const int size;
  const std::string name;
  DeviceBackend& backend;
  const int device;  // `DeviceBackend::host`, if its thread had set none.
  const Chip* const chip = Chip::from_environment();
  const std::thread::id creator = std::this_thread::get_id();
  const std::unique_ptr<CommBackend> comm_backend;
  MemoryRanges memory_ranges;

 private:
  void finish_if_eager(AclStream& stream, aclrtStream handle) const {
    if (is_adopted() || (handle == nullptr && has_framework_device())) stream.synchronize();
  }
  std::shared_ptr<AclStream> checked_stream(aclrtStream handle) const;
};

}  // namespace shoal::ascend
