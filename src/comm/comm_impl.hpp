// The state behind a public `Communicator`.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/fail.hpp"
#include "engine/group.hpp"
#include "engine/progress/progress_thread.hpp"
#include "shoal/communicator.hpp"

namespace shoal::detail {

// Makes ids for new groups without communication: ranks that make the same sequence of calls with a
// key get the same ids.
class GroupIds {
 public:
  explicit GroupIds(std::uint64_t seed) : seed_(seed) {}

  // Returns a different id each time that the key is used. It is never 0.
  std::uint64_t next(std::uint64_t key);
  // Like `next`, but does nothing and returns false unless that would give `id`.
  bool claim(std::uint64_t key, std::uint64_t id);

 private:
  std::uint64_t id_of(std::uint64_t key, std::uint64_t use) const;

  std::uint64_t seed_;
  std::mutex mutex_;
  std::unordered_map<std::uint64_t, std::uint64_t> uses_;
};

// The copies of a `Communicator` and its handles share this. It names the members, and owns the
// engine's `Group`, which runs the calls. The engine may keep that object alive a little longer, so
// it is this destructor that closes it.
struct CommImpl {
  CommImpl(std::shared_ptr<ProgressThread> progress_thread, std::uint64_t id,
           std::vector<int> world_ranks, int rank, std::string name, const Settings& settings);
  ~CommImpl();

  static const std::shared_ptr<CommImpl>& of(const Communicator& communicator) {
    return communicator.impl_;
  }
  // Throws in a forked child. Call it before taking any lock or touching shared memory.
  void check_process() const {
    if (!context.fork.forked()) return;
    fail(
        ErrorCode::forked,
        "\"{}\" belongs to the parent of this forked process, and cannot be used here. A child may "
        "start a job of its own.",
        name);
  }
  Group& checked_group() const {
    check_process();
    return *group;
  }
  int size() const { return static_cast<int>(world_ranks.size()); }

  std::shared_ptr<ProgressThread> progress_thread;
  Context& context;
  const std::vector<int> world_ranks;
  const int rank;
  const std::string name;
  const Settings settings;
  std::shared_ptr<GroupIds> children;  // The ids of the groups that are derived from this one.
  // Shared with every communicator that this one shrinks to, since after a failed shrink the
  // survivors may retry from different ones.
  std::shared_ptr<GroupIds> shrink_ids;
  std::shared_ptr<Group> group;
};

// A communicator of all the job's ranks.
Communicator make_world(const std::shared_ptr<ProgressThread>& progress_thread, std::uint64_t id,
                        std::string name, const Settings& settings);

}  // namespace shoal::detail
