#include "comm/comm_impl.hpp"

#include "base/fail.hpp"
#include "base/hash.hpp"
#include "engine/progress/thread_state.hpp"

namespace shoal::detail {

std::uint64_t GroupIds::next(std::uint64_t key) {
  const std::lock_guard lock(mutex_);
  // The top bit keeps it from 0.
  return Hash().add(origin_).add(key).add(uses_[key]++).value() | std::uint64_t{1} << 63;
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
      children(id),
      shrink_ids(std::make_shared<GroupIds>(~id)),
      group(std::make_shared<Group>(this->progress_thread->context(), id, this->world_ranks, rank,
                                    this->name, settings)) {
  context.teardown.add(id, group);
}

CommImpl::~CommImpl() {
  // In a forked child the shared memory is still the parent's, and the helper thread was not
  // copied. Otherwise the process is exiting, under a thread that is still in a call.
  if (context.fork.forked() || InLibrary::is_exiting() || group->has_blocked_caller()) {
    struct Abandoned {
      std::shared_ptr<ProgressThread> progress_thread;
      std::shared_ptr<Group> group;
      Abandoned* earlier;
    };
    static std::atomic<Abandoned*> last{nullptr};
    auto* abandoned =
        new (std::nothrow) Abandoned{std::move(progress_thread), std::move(group), nullptr};
    if (abandoned != nullptr) abandoned->earlier = last.exchange(abandoned);
    return;
  }
  try {
    group->close();
  } catch (const std::exception& error) {
    warn(error.what());
  }
}

void CommImpl::refuse_forked() const {
  fail(ErrorCode::forked,
       "\"{}\" belongs to the parent of this forked process, and cannot be used here. A child may "
       "start a job of its own.",
       name);
}

}  // namespace shoal::detail
