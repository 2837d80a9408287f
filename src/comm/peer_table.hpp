// What the ranks of a job that needs a network tell each other at its start: where each listens,
// which of them share memory, and how much CPU each has.
#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "bootstrap/bootstrap.hpp"
#include "engine/context.hpp"

namespace shoal::detail {

class PeerTable {
 public:
  PeerTable(const Settings& settings, int rank) : settings_(settings), rank_(rank) {}

  // These two implement `Bootstrap`'s callbacks. The first also opens this rank's data listeners.
  std::string make_peer_info(const Endpoint& reachable, bool is_near_server);
  void set_peer_table(const std::vector<std::string>& infos, const Mac& job_key);
  bool is_set() const { return !infos_.empty(); }

  // The number of networks that every rank has.
  int networks() const;
  // Equal on all ranks, and made from no secret.
  std::uint64_t job_id() const;
  // A second bootstrap, in which ranks that joined over TCP find those that share their memory.
  Bootstrap local_bootstrap() const;
  // Gives the context the job's topology and its network transport. All local ranks must have
  // attached to the context's segment.
  void configure(Context& context);

 private:
  // Sent as bytes, so it has no padding.
  struct PeerInfo {
    std::uint64_t locality;              // Ranks with the same one share memory.
    std::uint64_t kernel;                // Ranks with the same one compete for cores.
    std::array<std::uint64_t, 4> cores;  // The affinity mask, with CPU numbers modulo 256.
    double quota;
    std::uint64_t quota_group;
    std::uint64_t secret_check;  // With encryption, a MAC of the other fields.
    Binding binding;
    std::array<double, max_networks> rates;
    std::array<Endpoint, max_networks> addresses;
    std::uint8_t networks;
    Transport transport;
    bool measures_rates;
    std::uint8_t unused;
  };
  static Cores cores_of(const PeerInfo& info);
  std::uint64_t secret_check_of(PeerInfo info) const;
  void add_secret_to_key();

  const Settings& settings_;
  int rank_;
  std::unique_ptr<NetBackend> backend_;
  std::vector<PeerInfo> infos_;
  std::string secret_;  // Only with encryption.
  Mac job_key_{};
};

}  // namespace shoal::detail
