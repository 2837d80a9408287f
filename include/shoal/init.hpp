// The ways to start a job. Unless noted, each blocks until all ranks have joined, or throws at the
// timeout. Any thread may call them, and none keeps its arguments after it has returned.
#pragma once

#include <array>
#include <cstddef>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "shoal/communicator.hpp"
#include "shoal/export.hpp"

namespace shoal {

/// Reads the rank and size from the environment of `shoal run`, torchrun, mpirun or srun, and from
/// `RANK_TABLE_FILE` if that is set. With no launcher, it returns a group of one.
SHOAL_API Communicator init(const Options& options = {});

/// Makes all ranks in this process, for one thread each, like `ncclCommInitAll`. Does not block.
SHOAL_API std::vector<Communicator> init_all(int size, const Options& options = {});

/// A job's secret token and address, like `ncclUniqueId`. One rank makes it, and the program copies
/// its bytes to the others.
struct RootInfo {
  std::array<std::byte, 512> bytes;
};
/// Does not block. In a job that spans hosts, the calling process must hold one of the ranks.
SHOAL_API RootInfo make_root_info(const Options& options = {});
SHOAL_API Communicator init(const RootInfo& root, int rank, int size, const Options& options = {});

/// Takes the size and rank 0's address from an Ascend rank table.
SHOAL_API Communicator init_from_rank_table(const std::filesystem::path& file, int rank,
                                            const Options& options = {});

/// A framework's key-value store, which all ranks can reach.
class SHOAL_API Store {
 public:
  virtual ~Store() = default;
  /// Replaces any earlier value.
  virtual void set(const std::string& key, const std::string& value) = 0;
  /// Blocks until the key has been set, or throws.
  virtual std::string get(const std::string& key) = 0;
  /// False if `get` would block. Overriding it lets a rank that waits for rank 0 obey the start
  /// timeout, and be interrupted. Otherwise both are up to `get`.
  virtual bool is_set(const std::string& /*key*/) { return true; }
  /// The name or address of the store's server, if it has one. The job then uses that network.
  virtual std::string server_host() { return {}; }
};
/// Jobs that share a store at the same time need different names or ids.
SHOAL_API Communicator init(Store& store, int rank, int size, const Options& options = {});

/// A framework's all-gather: fills `all` with every rank's `own`, in rank order. It is called
/// once, or twice if the job spans hosts.
using AllGather = std::function<void(std::span<const std::byte> own, std::span<std::byte> all)>;
SHOAL_API Communicator init(const AllGather& all_gather, int rank, int size,
                            const Options& options = {});

/// Returns the group of `ranks`, in which the caller is `own_rank`, both in the parent's numbering.
/// Only members call it. The group is derived from `parent`. If that is null on all members, or has
/// failed on any, they start a new job through `store`, and log a warning.
SHOAL_API Communicator init_subgroup(const Communicator* parent, Store& store,
                                     const std::vector<int>& ranks, int own_rank,
                                     const Options& options = {});

}  // namespace shoal
