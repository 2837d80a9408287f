// The communicator: one rank's handle to a group of ranks, on which it makes its calls.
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

/// The settings of a new communicator. Whatever is left unset comes from the parent communicator,
/// or else from the environment.
struct Options {
  /// Appears in messages. It also distinguishes a subgroup from others with the same ranks.
  std::string name{};
  /// Distinguishes a subgroup from others with the same ranks and name.
  std::uint64_t id = 0;
  /// How long a wait may last without progress. Overrides `SHOAL_TIMEOUT`.
  std::optional<std::chrono::duration<double>> timeout{};
  /// Forces an algorithm wherever it applies. Overrides `SHOAL_ALGORITHM`. All ranks must agree.
  std::string algorithm{};

  /// One collective's algorithm: `mesh`, `ring`, `rhd`, `nhr`, or empty for the automatic choice.
  struct Choice {
    Collective collective;
    std::string in_one_host{};    ///< For a group that lies in one host.
    std::string between_hosts{};  ///< For a group that spans hosts. Inside each host it uses mesh.
  };
  /// They apply where `algorithm` forces none. All ranks must agree.
  std::vector<Choice> choices{};
  /// Overrides `SHOAL_REPRODUCIBLE`. All ranks must agree.
  std::optional<bool> reproducible{};
  /// How long `init` may wait for the other ranks. The default is `timeout`.
  std::optional<std::chrono::duration<double>> start_timeout{};
  /// Overrides `SHOAL_SOCKET_IFNAME`. Only a job's start uses it, and subgroups ignore it.
  std::string interfaces{};
};

/// A communicator's asynchronous calls. Each returns a `Handle` and never waits for a peer. Any
/// thread may make them. Buffers must live until the call has ended, even if its handle is
/// destroyed first.
class SHOAL_API AsyncCalls : public Calls<AsyncCalls> {
 public:
  Handle run(const Call& call) const;
  Handle run(const Batch& batch) const;

 private:
  friend class Communicator;
  explicit AsyncCalls(std::shared_ptr<detail::CommImpl> impl) : impl_(std::move(impl)) {}
  Handle start(std::span<const Call> calls) const;

  std::shared_ptr<detail::CommImpl> impl_;
};

/// A cheap handle, whose copies all refer to the same rank of the same group. Its calls block, so
/// their buffers need only live until they return. Any thread may use it, as long as the
/// collectives start in the same order on every rank.
///
/// A bad argument throws before anything is sent, and changes nothing. A send or receive fails
/// alone if it is cancelled, or if its peer exits while nobody waits for it. Any other error fails
/// the communicator permanently: its later calls throw the same error, and its peers' calls fail
/// too. For `route`, `dispatch` and `combine`, see call.hpp.
///
/// Destroying the last copy never waits for a peer's call. What the rank has sent still arrives:
/// the last communicator of a job waits, up to the timeout, for that data to reach other hosts.
/// Unless a `Handle` or a stream still holds the communicator, unmatched sends and receives are
/// cancelled, and other unfinished calls are aborted.
class SHOAL_API Communicator : public Calls<Communicator> {
 public:
  explicit Communicator(std::shared_ptr<detail::CommImpl> impl) : impl_(std::move(impl)) {}

  int rank() const;
  int size() const;
  const std::string& name() const;
  /// Each member's rank in the communicator with which the job started.
  const std::vector<int>& world_ranks() const;

  void run(const Call& call) const;
  void run(const Batch& batch) const;
  /// `world.async().all_reduce(in, out)` starts the call and returns its `Handle`.
  AsyncCalls async() const;

  /// Returns the group of `ranks`, numbered in that order. Only its members call it, and it does
  /// not block. Groups with the same ranks, name and id are matched in the order of their creation.
  Communicator subgroup(const std::vector<int>& ranks, const Options& options = {}) const;
  /// A blocking collective, like `MPI_Comm_split`: ranks with the same colour form a group, ordered
  /// by key and then by rank. A rank with a negative colour joins none.
  std::optional<Communicator> split(int colour, int key = 0, const Options& options = {}) const;
  /// Aborts this communicator, and returns a new one of the ranks that have not died, left the job
  /// or destroyed this communicator, in the same order. Blocks until all of those have called it.
  /// Meanwhile, their calls in other groups fail if they wait for this rank. If another rank dies
  /// meanwhile, it throws, and may be called again.
  Communicator shrink() const;
  /// Like `shrink()`, but keeps all ranks except `excluded`, which do not call it, alive or not.
  /// This communicator may have failed, and is not aborted.
  Communicator shrink(const std::vector<int>& excluded, const Options& options = {}) const;
  /// Cancels this rank's unmatched sends and receives, and blocks until its other calls have
  /// completed or failed. If a member has yet to make those calls, but waits for this rank in
  /// another group, both fail at once.
  void finalize() const;

  // The remaining functions never wait for a peer.

  /// Applies to this rank's unfinished and later calls. Subgroups inherit the original timeout.
  void set_timeout(std::chrono::duration<double> timeout) const;
  /// Limits large calls to fewer threads than `SHOAL_THREADS` allows, in all of this rank's groups
  /// in the job. `threads` is at least 1.
  void set_thread_limit(int threads) const;
  /// Fails the communicator, even if no peer responds. On return, no call still uses its buffers.
  void abort() const;
  /// Like `abort`, for a rank that gives up because of a signal. Until it makes another call, peers
  /// that wait for it in any group fail too, within seconds, unless they were interrupted as well.
  void interrupt() const;
  /// The error that failed the communicator, or null.
  std::exception_ptr error() const;

 private:
  friend struct detail::CommImpl;

  std::shared_ptr<detail::CommImpl> impl_;
};

}  // namespace shoal
