#include "comm/peer_table.hpp"

#include <unistd.h>

#include <algorithm>
#include <map>

#include "base/fail.hpp"
#include "base/hash.hpp"
#include "base/process.hpp"
#include "base/wire.hpp"
#include "bootstrap/interfaces.hpp"
#include "bootstrap/user_secret.hpp"
#include "transport/tls/backend.hpp"
#include "transport/ucx/transport.hpp"

namespace shoal::detail {
namespace {

constexpr std::size_t folded_cores = 256;

}  // namespace

std::string PeerTable::make_peer_info(const Endpoint& reachable, bool is_near_server) {
  if (settings_.transport == Transport::shm) {
    fail(ErrorCode::unsupported,
         "init: the job spans several hosts, but rank {} has SHOAL_TRANSPORT=shm.", rank_);
  }
  if (settings_.encrypts) {
    load_tls();
    secret_ = encryption_secret();
  }
  PeerInfo info{};
  // The server and its local clients have mapped the same memory already. Other ranks of one host
  // and user will do so in `local_bootstrap`. A rank that shares no memory takes a random locality.
  if (settings_.transport != Transport::automatic || (!is_near_server && host_id() == 0)) {
    info.locality = random_word();
  } else if (!is_near_server) {
    info.locality = Hash().add(host_id()).add(geteuid()).value();
  }
  info.kernel = kernel_id();
  const Cores cores = Cores::of_this_thread();
  for (std::size_t cpu = 0; cpu < cores.allowed.size(); ++cpu) {
    if (cores.allowed[cpu]) info.cores.at(cpu % folded_cores / 64) |= std::uint64_t{1} << cpu % 64;
  }
  info.quota = cores.quota;
  info.quota_group = cores.quota_group;
  info.binding = Binding::of_this_thread(rank_);
  info.transport = settings_.transport;
  info.measures_rates = settings_.measure_rates;

  backend_ = make_tcp_backend(settings_.keep_alive);
  for (const HostInterface& each : choose_interfaces(settings_, reachable)) {
    if (info.networks == max_networks) break;
    const Endpoint address =
        each.address.with_port(backend_->listen(each.address, each.bytes_per_second));
    settings_.log(LogLevel::info,
                  fmt::format("rank {} listens at {} on {}{}", rank_, address.text(), each.name,
                              settings_.encrypts ? ", under TLS 1.3" : ""));
    info.rates.at(info.networks) = each.bytes_per_second;
    info.addresses.at(info.networks++) = address;
  }
  if (settings_.encrypts) info.secret_check = secret_check_of(info);
  return std::string(bytes_in(info));
}

std::uint64_t PeerTable::secret_check_of(PeerInfo info) const {
  info.secret_check = 0;
  return from_bytes<std::uint64_t>(bytes_in(mac_of(secret_, {"peer info", bytes_in(info)})));
}

// The job's key alone would not do: its token may have crossed the network in clear, through a
// store. The table goes in too, so that ranks which were given different ones cannot connect.
void PeerTable::add_secret_to_key() {
  std::string table;
  for (std::size_t rank = 0; rank < infos_.size(); ++rank) {
    if (infos_[rank].secret_check != secret_check_of(infos_[rank])) {
      fail(ErrorCode::mismatch,
           "init: SHOAL_ENCRYPT=1, but ranks {} and {} do not have the same secret. {}", rank_,
           rank, how_to_share_the_secret());
    }
    table += bytes_in(infos_[rank]);
  }
  job_key_ = mac_of(secret_, {"encrypted job", bytes_in(job_key_), table});
}

void PeerTable::set_peer_table(const std::vector<std::string>& infos, const Mac& job_key) {
  job_key_ = job_key;
  for (std::size_t rank = 0; rank < infos.size(); ++rank) {
    const PeerInfo& info = infos_.emplace_back(from_bytes<PeerInfo>(infos[rank]));
    if (info.transport != infos_[0].transport || info.measures_rates != infos_[0].measures_rates) {
      fail(ErrorCode::mismatch, "init: ranks 0 and {} differ in {}.", rank,
           info.transport != infos_[0].transport ? "SHOAL_TRANSPORT" : "SHOAL_BANDWIDTH");
    }
  }
  if (settings_.encrypts) add_secret_to_key();
}

int PeerTable::networks() const {
  int fewest = max_networks;
  for (const PeerInfo& info : infos_) fewest = std::min<int>(fewest, info.networks);
  return fewest;
}

// The kernels pick the ports at random, so those tell a job from its restarts.
std::uint64_t PeerTable::job_id() const {
  Hash hash;
  for (const PeerInfo& info : infos_)
    hash.add(info.kernel).add(info.locality).add(bytes_in(info.addresses));
  return hash.value();
}

Bootstrap PeerTable::local_bootstrap() const {
  const std::uint64_t locality = infos_[rank_].locality;
  const auto is_local = [&](const PeerInfo& info) { return info.locality == locality; };
  Credentials credentials{
      .token = std::string(bytes_in(mac_of(bytes_in(job_key_), {"neighbours"}))),
      .identity = fmt::format("{:x}", locality)};
  return {.rank = static_cast<int>(std::count_if(infos_.begin(), infos_.begin() + rank_, is_local)),
          .size = static_cast<int>(std::ranges::count_if(infos_, is_local)),
          .credentials = [credentials] { return credentials; },
          .timeout = settings_.time_to_start()};
}

Cores PeerTable::cores_of(const PeerInfo& info) {
  Cores cores{{}, info.quota, info.quota_group};
  for (std::size_t cpu = 0; cpu < folded_cores; ++cpu)
    cores.allowed[cpu] = (info.cores.at(cpu / 64) >> cpu % 64 & 1) != 0;
  return cores;
}

void PeerTable::configure(Context& context) {
  Placement placement;
  Addresses addresses;
  std::vector<int> remote;
  std::map<std::uint64_t, int> hosts;
  std::map<std::uint64_t, std::vector<Cores>> kernels;
  std::map<std::uint64_t, std::vector<Binding>> bindings;  // By kernel.
  for (std::size_t rank = 0; rank < infos_.size(); ++rank) {
    const PeerInfo& info = infos_[rank];
    placement.hosts.push_back(hosts.emplace(info.locality, hosts.size()).first->second);
    kernels[info.kernel].push_back(cores_of(info));
    bindings[info.kernel].push_back(info.binding);
    placement.locations.push_back(info.binding.location);
    addresses.push_back(info.addresses);
    if (info.locality != infos_[rank_].locality) remote.push_back(static_cast<int>(rank));
  }
  placement.caches = caches_of(bindings.begin()->second);
  for (const auto& [kernel, cores] : kernels) {
    const Caches caches = caches_of(bindings[kernel]);
    placement.caches = {std::min(placement.caches.own, caches.own),
                        std::min(placement.caches.last, caches.last)};
    placement.ranks_per_core = std::max(placement.ranks_per_core, ranks_per_core(cores));
  }
  const Cores own = cores_of(infos_[rank_]);
  placement.oversubscription = oversubscription_of(own, kernels[infos_[rank_].kernel]);
  placement.own_cores = share_of(own, kernels[infos_[rank_].kernel]);
  for (int network = 0; network < networks(); ++network) {
    // A network's rate is the lowest that any rank gives. 0 means unknown.
    double rate = 0;
    for (const PeerInfo& info : infos_) {
      const double given = info.rates.at(network);
      if (given > 0 && (rate == 0 || given < rate)) rate = given;
    }
    placement.networks.push_back(rate > 0 ? Network::tcp(rate) : Network::tcp());
    placement.networks.back().has_rendezvous = settings_.transport == Transport::ucx;
  }
  static_assert(sizeof(Key) <= sizeof(Mac));
  const auto key = from_bytes<Key>(bytes_in(mac_of(bytes_in(job_key_), {"connections"})));
  if (settings_.encrypts)
    backend_ = make_tls_backend(std::move(backend_), {mac_of(bytes_in(job_key_), {"tls"})});
  const MakeMessageTransport make_ucx = [&](ControlPlane& control, Doorbell& doorbell) {
    return make_ucx_transport({rank_, control, doorbell});
  };
  placement.net = std::make_unique<NetTransport>(
      std::move(backend_), rank_, key, std::move(addresses), std::move(remote),
      context.allocator.segment().record(rank_), settings_,
      settings_.transport == Transport::ucx ? make_ucx : nullptr, &context.allocator);
  context.place(std::move(placement));
}

}  // namespace shoal::detail
