#pragma once

#include <memory>
#include <string>
#include <thread>

#include "backend.hpp"
#include "shoal/chip.hpp"
#include "stream.hpp"

namespace shoal::ascend {

// An HCCL communicator. Any thread may use it.
struct Comm {
  static constexpr std::string_view kind = "communicator";

  Comm(Communicator group, std::string name, Backend& backend, int device);
  // The calling thread's, among those of this name.
  static std::shared_ptr<Comm> named(const char* name);

  // Checks a buffer of a call, as `checked_buffer` does.
  Extent checked(std::string_view what, Input buffer) const;
  // `role` is "the root", say.
  int checked_rank(std::uint32_t number, std::string_view role) const;
  // `computed` is what the call writes by arithmetic, if anything.
  void submit(const Call& call, Extent buffers, aclrtStream stream, Output computed = {}) const;
  void submit(const Batch& batch, Extent buffers, aclrtStream stream) const;
  // Blocks until its calls have ended.
  void close() const;

  const Communicator group;
  const int rank;
  const int size;
  const std::string name;
  Backend& backend;
  const int device;  // `Backend::host`, if its thread had set none.
  const Chip* const chip = Chip::from_environment();
  const std::thread::id maker = std::this_thread::get_id();
  const std::unique_ptr<Link> link;

 private:
  std::shared_ptr<AclStream> checked_stream(aclrtStream handle) const;
};

}  // namespace shoal::ascend
