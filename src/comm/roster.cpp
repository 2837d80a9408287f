#include "comm/roster.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "base/fail.hpp"
#include "base/hash.hpp"
#include "bootstrap/interfaces.hpp"
#include "bootstrap/token.hpp"

namespace shoal::detail {
namespace {

constexpr std::size_t folded_cores = 256;

}  // namespace

std::string Roster::make_card(const Endpoint& proven, bool with_host) {
  if (settings_.transport == Transport::shm) {
    fail(ErrorCode::unsupported,
         "init: the job spans several hosts, but rank {} has SHOAL_TRANSPORT=shm.", rank_);
  }
  Card card{};
  std::uint64_t unique = 0;
  fill_random(std::as_writable_bytes(std::span(&unique, 1)));
  // Those who met the host at its local socket have mapped its memory. Others will have to prove
  // it.
  const bool alone =
      settings_.transport != Transport::automatic || (!with_host && this_host() == 0);
  card.locality = alone ? unique : with_host ? 0 : Hash().add(this_host()).add(geteuid()).value();
  card.kernel = this_kernel();
  const Cores cores = Cores::of_this_thread();
  for (std::size_t cpu = 0; cpu < cores.allowed.size(); ++cpu) {
    if (cores.allowed[cpu]) card.cores.at(cpu % folded_cores / 64) |= std::uint64_t{1} << cpu % 64;
  }
  card.quota = cores.quota;
  card.quota_group = cores.quota_group;
  card.transport = settings_.transport;
  card.measures = settings_.measure_rates;

  backend_ = make_backend(settings_);
  for (const Interface& each : choose_interfaces(settings_, proven)) {
    if (card.networks == max_networks) break;
    const Endpoint address =
        each.address.with_port(backend_->listen(each.address, each.bytes_per_second));
    settings_.log(LogLevel::info,
                  fmt::format("rank {} listens at {} on {}", rank_, address.text(), each.name));
    card.rates.at(card.networks) = each.bytes_per_second;
    card.addresses.at(card.networks++) = address;
  }
  return {reinterpret_cast<const char*>(&card), sizeof card};
}

void Roster::read_cards(const std::vector<std::string>& texts, const Mac& job_key) {
  job_key_ = job_key;
  cards_.resize(texts.size());
  for (std::size_t rank = 0; rank < texts.size(); ++rank) {
    Card& card = cards_[rank];
    texts[rank].copy(reinterpret_cast<char*>(&card), sizeof card);
    if (card.transport != cards_[0].transport || card.measures != cards_[0].measures) {
      fail(ErrorCode::mismatch, "init: ranks 0 and {} differ in {}.", rank,
           card.transport != cards_[0].transport ? "SHOAL_TRANSPORT" : "SHOAL_BANDWIDTH");
    }
  }
}

int Roster::networks() const {
  int fewest = max_networks;
  for (const Card& card : cards_) fewest = std::min<int>(fewest, card.networks);
  return fewest;
}

Meeting Roster::meeting_of_neighbours() const {
  const std::uint64_t locality = cards_[rank_].locality;
  const auto is_near = [&](const Card& card) { return card.locality == locality; };
  Credentials credentials{
      .token = std::string(bytes_in(mac_of(bytes_in(job_key_), {"neighbours"}))),
      .identity = fmt::format("{:x}", locality)};
  return {.rank = static_cast<int>(std::count_if(cards_.begin(), cards_.begin() + rank_, is_near)),
          .size = static_cast<int>(std::count_if(cards_.begin(), cards_.end(), is_near)),
          .credentials = [credentials] { return credentials; },
          .timeout = settings_.time_to_start()};
}

Cores Roster::cores_of(const Card& card) {
  Cores cores{{}, card.quota, card.quota_group};
  for (std::size_t cpu = 0; cpu < folded_cores; ++cpu)
    cores.allowed[cpu] = (card.cores.at(cpu / 64) >> cpu % 64 & 1) != 0;
  return cores;
}

void Roster::place(Context& context) {
  Placement placement;
  Addresses addresses;
  std::vector<int> remote;
  std::map<std::uint64_t, int> hosts;
  std::map<std::uint64_t, std::vector<Cores>> kernels;
  for (std::size_t rank = 0; rank < cards_.size(); ++rank) {
    const Card& card = cards_[rank];
    placement.hosts.push_back(hosts.emplace(card.locality, hosts.size()).first->second);
    kernels[card.kernel].push_back(cores_of(card));
    addresses.push_back(card.addresses);
    if (card.locality != cards_[rank_].locality) remote.push_back(static_cast<int>(rank));
  }
  for (const auto& [kernel, cores] : kernels) {
    placement.ranks_per_core = std::max(placement.ranks_per_core, ranks_per_core(cores));
  }
  placement.oversubscription =
      oversubscription_of(cores_of(cards_[rank_]), kernels[cards_[rank_].kernel]);
  placement.own_cores = share_of(cores_of(cards_[rank_]), kernels[cards_[rank_].kernel]);
  for (int network = 0; network < networks(); ++network) {
    // The slowest host sets the pace.
    double rate = 0;
    for (const Card& card : cards_) {
      const double own = card.rates.at(network);
      if (own > 0 && (rate == 0 || own < rate)) rate = own;
    }
    placement.networks.push_back(rate > 0 ? Network::tcp(rate) : Network::tcp());
  }
  Key key{};
  static_assert(sizeof key <= sizeof(Mac));
  std::memcpy(&key, mac_of(bytes_in(job_key_), {"connections"}).data(), sizeof key);
  placement.net = std::make_unique<NetTransport>(
      std::move(backend_), rank_, key, std::move(addresses), std::move(remote),
      context.allocator.segment().record(rank_), settings_);
  context.place(std::move(placement));
}

}  // namespace shoal::detail
