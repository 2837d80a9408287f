#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "engine/group.hpp"
#include "engine/progress/progress_thread.hpp"
#include "shoal/communicator.hpp"

namespace shoal::detail {

// Makes ids for new groups without any message: members that ask alike get the same.
class GroupIds {
 public:
  explicit GroupIds(std::uint64_t origin) : origin_(origin) {}

  // Another for each time that the key is used.
  std::uint64_t next(std::uint64_t key);

 private:
  std::uint64_t origin_;
  std::mutex mutex_;
  std::unordered_map<std::uint64_t, std::uint64_t> uses_;
};

// What the copies of a `Communicator` and its handles share. The engine may keep the group a little
// longer, so it is the end of this that closes it.
struct CommImpl {
  CommImpl(std::shared_ptr<ProgressThread> progress_thread, std::uint64_t id,
           std::vector<int> world_ranks, int rank, std::string name, const Settings& settings);
  CommImpl(const CommImpl&) = delete;
  CommImpl& operator=(const CommImpl&) = delete;
  ~CommImpl();

  static const std::shared_ptr<CommImpl>& of(const Communicator& communicator) {
    return communicator.impl_;
  }
  // Before anything that takes a lock or touches shared memory.
  void check_process() const {
    if (context.fork.forked()) refuse_forked();
  }
  int size() const { return static_cast<int>(world_ranks.size()); }

  std::shared_ptr<ProgressThread> progress_thread;
  Context& context;
  const std::vector<int> world_ranks;
  const int rank;
  const std::string name;
  const Settings settings;
  GroupIds children;
  // Shared with all that it shrinks to, since survivors may try again from different ones.
  std::shared_ptr<GroupIds> shrink_ids;
  std::shared_ptr<Group> group;

 private:
  [[noreturn]] void refuse_forked() const;
};

}  // namespace shoal::detail
