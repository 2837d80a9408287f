#include "comm/comm_impl.hpp"

#include <numeric>

#include "base/hash.hpp"
#include "engine/progress/thread_state.hpp"

namespace shoal::detail {

std::uint64_t GroupIds::id_of(std::uint64_t key, std::uint64_t use) const {
  return Hash().add(seed_).add(key).add(use).value() | std::uint64_t{1} << 63;
}

std::uint64_t GroupIds::next(std::uint64_t key) {
  const std::lock_guard lock(mutex_);
  return id_of(key, uses_[key]++);
}

bool GroupIds::claim(std::uint64_t key, std::uint64_t id) {
  const std::lock_guard lock(mutex_);
  std::uint64_t& uses = uses_[key];
  if (id_of(key, uses) != id) return false;
  ++uses;
  return true;
}

CommImpl::CommImpl(std::shared_ptr<ProgressThread> progress_thread, std::uint64_t id,
                   std::vector<int> world_ranks, int rank, std::string name,
                   const Settings& settings)
    : progress_thread(std::move(progress_thread)),
      context(*this->progress_thread->context()),
      world_ranks(std::move(world_ranks)),
      rank(rank),
      name(std::move(name)),
      settings(settings),
      children(std::make_shared<GroupIds>(id)),
      shrink_ids(std::make_shared<GroupIds>(~id)),
      group(std::make_shared<Group>(this->progress_thread->context(), id, this->world_ranks, rank,
                                    this->name, settings)) {
  context.teardown.add(id, group);
}

CommImpl::~CommImpl() {
  // Leak the group where closing it is unsafe. In a forked child, the shared memory is still the
  // parent's, and the progress thread does not exist. In the other two cases the process is exiting
  // while a thread is inside a call. The list keeps the leak reachable, for leak checkers.
  if (context.fork.forked() || InLibrary::is_exiting() || group->has_blocked_caller()) {
    struct Leaked {
      std::shared_ptr<ProgressThread> progress_thread;
      std::shared_ptr<Group> group;
      Leaked* earlier;
    };
    static std::atomic<Leaked*> last{nullptr};
    auto* leaked = new (std::nothrow) Leaked{std::move(progress_thread), std::move(group), nullptr};
    if (leaked != nullptr) leaked->earlier = last.exchange(leaked);
    return;
  }
  try {
    group->close();
  } catch (const std::exception& error) {
    warn(error.what());
  }
}

Communicator make_world(const std::shared_ptr<ProgressThread>& progress_thread, std::uint64_t id,
                        std::string name, const Settings& settings) {
  const ShmAllocator& allocator = progress_thread->context()->allocator;
  std::vector<int> ranks(allocator.segment().ranks());
  std::iota(ranks.begin(), ranks.end(), 0);
  return Communicator(std::make_shared<CommImpl>(progress_thread, id, std::move(ranks),
                                                 allocator.rank(), std::move(name), settings));
}

}  // namespace shoal::detail
