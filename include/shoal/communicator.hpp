#pragma once

#include <chrono>
#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "shoal/call.hpp"
#include "shoal/export.hpp"
#include "shoal/handle.hpp"

namespace shoal {

/// What is left unset comes from the parent communicator, or else from the environment.
struct Options {
  /// Appears in messages. A subgroup's name also tells it from others with the same ranks.
  std::string name{};
  /// Tells a subgroup from others with the same ranks and name.
  std::uint64_t id = 0;
  /// How long a wait may last without progress, as `SHOAL_TIMEOUT`.
  std::optional<std::chrono::duration<double>> timeout{};
  /// Forces an algorithm where it applies, as `SHOAL_ALGORITHM`. All ranks must agree.
  std::string algorithm{};

  /// One collective's algorithm: `mesh`, `ring`, `rhd`, `nhr`, or empty for the automatic choice.
  struct Choice {
    Collective collective;
    std::string in_one_host{};    ///< For a group that lies in one host.
    std::string between_hosts{};  ///< For one that does not. Its ranks in each host use mesh.
  };
  /// For where no algorithm is forced. All ranks must agree.
  std::vector<Choice> choices{};
  /// As `SHOAL_REPRODUCIBLE`. All ranks must agree.
  std::optional<bool> reproducible{};
  /// How long a job's start may take, if not `timeout`.
  std::optional<std::chrono::duration<double>> start_timeout{};
  /// As `SHOAL_SOCKET_IFNAME`. Only a job's start uses it.
  std::string interfaces{};
};

/// The calls of a communicator in the form that returns a `Handle` and never waits for a peer. Any
/// thread may use them. Buffers must live until the call has ended, even if its handle goes first.
class SHOAL_API AsyncCalls : public Calls<AsyncCalls> {
 public:
  Handle run(const Call& call) const;
  Handle run(const Batch& batch) const;

 private:
  friend class Communicator;
  explicit AsyncCalls(std::shared_ptr<detail::CommImpl> membership)
      : impl_(std::move(membership)) {}
  Handle start(std::span<const Call> calls) const;

  std::shared_ptr<detail::CommImpl> impl_;
};

/// One rank's place in a group: a cheap handle, whose copies share the group. Its calls block.
/// Any thread may use it, as long as the collectives start in the same order on every rank.
///
/// A bad argument throws before anything is sent, and changes nothing. A send or receive that is
/// cancelled, or whose peer goes while nobody waits for it, fails alone. Any other error fails the
/// communicator for good: its later calls throw the same error, and its peers' calls fail too.
///
/// Destroying the last copy never waits for a peer's call. What the rank has sent still arrives:
/// the last communicator of a job waits, up to the timeout, for that to reach other hosts. Unless
/// a `Handle` or a stream still holds the communicator, unmatched sends and receives are cancelled,
/// and other unfinished calls are aborted.
class SHOAL_API Communicator : public Calls<Communicator> {
 public:
  explicit Communicator(std::shared_ptr<detail::CommImpl> membership)
      : impl_(std::move(membership)) {}

  int rank() const;
  int size() const;
  const std::string& name() const;
  /// Each member's rank in the communicator with which the job started.
  const std::vector<int>& world_ranks() const;

  void run(const Call& call) const;
  void run(const Batch& batch) const;
  /// `world.async().all_reduce(in, out)` starts the call and returns its `Handle`.
  AsyncCalls async() const;

  /// The group of `ranks`, numbered in that order. Only its members call, and none waits.
  /// Groups with the same ranks, name and id are matched in the order of their creation.
  Communicator subgroup(const std::vector<int>& ranks, const Options& options = {}) const;
  /// A blocking collective: ranks with one colour form a group, ordered by key and then by rank.
  /// A negative colour joins none.
  std::optional<Communicator> split(int colour, int key = 0, const Options& options = {}) const;
  /// Aborts this communicator and returns one of the ranks that have not died, left the job or
  /// destroyed this communicator, in the same order. Blocks until all of those have called, and
  /// meanwhile fails their calls that wait for this rank in other groups. If another dies
  /// meanwhile it throws, and may be called again.
  Communicator shrink() const;
  /// Likewise, but of all ranks except `excluded`, which do not call, whether or not they live.
  /// This communicator may have failed, and is not aborted.
  Communicator shrink(const std::vector<int>& excluded, const Options& options = {}) const;
  /// Cancels this rank's unmatched sends and receives, and blocks until its other calls have ended,
  /// well or not. If a member would have to make those calls, but waits for this rank in another
  /// group, both fail at once.
  void finalize() const;

  // The rest never wait for a peer.

  /// For this rank's unfinished and later calls. New groups still inherit the first timeout.
  void set_timeout(std::chrono::duration<double> timeout) const;
  /// Keeps large calls to fewer threads than `SHOAL_THREADS` allows, in all the groups that this
  /// rank has in the job. At least 1.
  void set_thread_limit(int threads) const;
  /// Fails the communicator without the peers' help. On return, no call uses its buffers any more.
  void abort() const;
  /// As `abort`, for a rank that gives up at a signal. Until it makes another call, the peers that
  /// wait for it in any group fail too, within seconds, unless they were interrupted as well.
  void interrupt() const;
  /// The error that failed the communicator, or null.
  std::exception_ptr error() const;

 private:
  friend struct detail::CommImpl;

  std::shared_ptr<detail::CommImpl> impl_;
};

}  // namespace shoal
