// Reads Ascend rank tables: the JSON files that place each rank of a job on a host and a device.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "shoal/export.hpp"

namespace shoal {

struct RankTable {
  struct Rank {
    int host = 0;    ///< An index into `hosts`.
    int device = 0;  ///< The `device_id`.

    bool operator==(const Rank&) const = default;
  };

  struct Host {
    std::string id;  ///< The `server_id`. It need not be unique, since tables may mask it.
    /// The `host_ip` if that is an IP address, else the `server_id` if that is one, else empty.
    std::string address;
    std::optional<std::uint16_t> port;  ///< The `host_port` of the host's lowest rank that has one.
    std::string super_pod;              ///< The `super_pod_id`, or empty.

    bool operator==(const Host&) const = default;
  };

  std::vector<Rank> ranks;  ///< In rank order. Never empty.
  std::vector<Host> hosts;  ///< The servers, in file order.
};

/// Reads and checks a rank table of version 1.0, 1.2 or 2.0, a global one with a single group, or
/// one without a version. Any thread may call it. It blocks only to read the file, which may be a
/// pipe. Throws an `Error` with the code `invalid_argument` that names the file and the problem.
SHOAL_API RankTable read_rank_table(const std::filesystem::path& file);

}  // namespace shoal
