// The public ways to start a job. Each finds a rank, a size and credentials for `Startup`.
#include "shoal/init.hpp"

#include <algorithm>

#include "base/bounds.hpp"
#include "base/fail.hpp"
#include "base/hash.hpp"
#include "bootstrap/interfaces.hpp"
#include "bootstrap/launcher.hpp"
#include "bootstrap/master_address.hpp"
#include "bootstrap/ports.hpp"
#include "bootstrap/root_info.hpp"
#include "bootstrap/store_rendezvous.hpp"
#include "comm/startup.hpp"
#include "comm/subgroups.hpp"
#include "shoal/rank_table.hpp"

namespace shoal {
namespace detail {
namespace {

void check_rank_and_size(int rank, int size) {
  if (size < 1 || size > max_ranks) {
    fail(ErrorCode::invalid_argument, "init: the size is {}, but must be from 1 to {}.", size,
         max_ranks);
  }
  check_rank("init", rank, size);
}

// The launcher that started exactly `size` ranks, if any. It is a hint for the forms of `init` that
// need no launcher, so its errors are ignored.
std::optional<LaunchInfo> launch_of_size(std::size_t size) {
  try {
    const std::optional<LaunchInfo> launch = find_launch();
    return launch && launch->size == static_cast<int>(size) ? launch : std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

// A job is identified by its table's contents, since each rank may read a copy of its own.
std::uint64_t table_hash(const RankTable& table) {
  Hash hash;
  for (const auto& each : table.ranks) hash.add(each.host).add(each.device);
  for (const auto& each : table.hosts)
    hash.add(each.id).add(each.address).add(each.port.value_or(0));
  return hash.value();
}

Communicator join_by_table(const std::filesystem::path& file, const RankTable& table, int rank,
                           const std::optional<LaunchInfo>& launch, const Options& options) {
  const Startup startup(options, "the rank table " + file.string());
  const int size = static_cast<int>(table.ranks.size());
  if (rank < 0 || rank >= size) {
    fail(ErrorCode::invalid_argument, "init: there is no rank {}. {} has ranks 0 to {}.", rank,
         file.string(), size - 1);
  }
  // One machine may stand in for all of the table's servers. The table's addresses then belong to
  // other machines, and must not be contacted.
  const RankTable::Host& first = table.hosts[table.ranks[0].host];
  const std::string& own = table.hosts[table.ranks[rank].host].address;
  const auto addresses = own.empty() ? std::vector<Endpoint>() : Endpoint::resolve(own, 0);
  const bool has_real_addresses =
      !first.address.empty() && (own.empty() || std::ranges::any_of(addresses, is_own_address));
  const HostCount host_count = launch ? launch->host_count : HostCount::unknown;
  const std::string host =
      has_real_addresses && !environment("MASTER_ADDR") ? first.address : master_host();
  const bool may_span_hosts = table.hosts.size() > 1 && host_count != HostCount::one;
  const bool serves_at_address = may_span_hosts && !host.empty();
  const bool needs_address = serves_at_address || (launch && launch->needs_address);
  Credentials credentials = credentials_from_environment(
      fmt::format("table={:x};{}", table_hash(table), launch ? launch->identity : ""),
      needs_address ? canonical_address(host) : "");
  Bootstrap bootstrap{.rank = rank, .size = size, .credentials = [&] { return credentials; }};
  if (serves_at_address)
    serve_at_master_address(bootstrap, startup.settings(), host, master_port(first.port),
                            host_count);
  try {
    return startup.join(bootstrap);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::timeout || !may_span_hosts || !host.empty()) throw;
    fail(error.code(), "{} Only this host was searched, since {}, and MASTER_ADDR is not set.",
         error.what(),
         first.address.empty() ? "the table gives rank 0's server no host_ip"
                               : fmt::format("{} in the table is not this host's address", own));
  }
}

// No TCP port is listened on before `listen_time`.
Communicator join_by_root_info(const Startup& startup, const RootInfo& info,
                               std::string_view source, int rank, int size,
                               Clock::time_point listen_time = {}) {
  Credentials credentials{.token = token_of(info, source)};
  std::vector<Descriptor> reserved = take_reserved_ports(credentials.token);
  const auto open_listeners = [&] {
    return Clock::now() < listen_time ? std::vector<Descriptor>()
                                      : listen_on_reserved(std::exchange(reserved, {}));
  };
  return startup.join({.rank = rank,
                       .size = size,
                       .credentials = [&] { return credentials; },
                       .may_serve = remote_addresses_of(info).empty(),
                       .find_server = [&] { return remote_addresses_of(info); },
                       .open_listeners = open_listeners});
}

Communicator join_by_store(const Startup& startup, Store& store, const std::string& key, int rank,
                           int size) {
  check_rank_and_size(rank, size);
  return startup.join(bootstrap_by_store(store, key, startup.settings(), rank, size));
}

// Every rank's `own`, in rank order.
template <class T>
std::vector<T> gather_by(const AllGather& all_gather, const T& own, int size) {
  std::vector<T> all(size);
  all_gather(std::as_bytes(std::span(&own, 1)), std::as_writable_bytes(std::span(all)));
  return all;
}

std::string store_key(const Options& options) {
  return fmt::format("shoal/{}/{}", options.name, options.id);
}

// Derives the subgroup if the parent is healthy on every member, and otherwise sets `reason`. A
// barrier decides that: a member whose parent has failed aborts the child in place of joining it.
std::optional<Communicator> try_to_derive(const Communicator& parent, const std::vector<int>& ranks,
                                          const Options& options, std::string& reason) {
  const std::exception_ptr failure = parent.error();
  const Communicator child = derive(*CommImpl::of(parent), ranks, options);
  try {
    if (failure) {
      child.abort();
      std::rethrow_exception(failure);
    }
    child.barrier();
    return child;
  } catch (const Error& error) {
    // A member that is dead or late would not join a start through the store either.
    if (!failure && error.code() != ErrorCode::aborted) throw;
    reason =
        fmt::format("its parent has failed ({})", failure ? error.what() : "on another member");
    return std::nullopt;
  }
}

}  // namespace
}  // namespace detail

using detail::fail;
using detail::Startup;

Communicator init(const Options& options) {
  const auto launch = detail::find_launch();
  if (const auto file = detail::environment("RANK_TABLE_FILE")) {
    const RankTable table = read_rank_table(*file);
    const std::size_t size = table.ranks.size();
    if (!launch && size > 1) {
      fail(ErrorCode::invalid_argument,
           "init: RANK_TABLE_FILE is set, but nothing gives this process a rank. Set RANK, or use "
           "a launcher.");
    }
    if (launch && launch->size && static_cast<std::size_t>(*launch->size) != size) {
      fail(ErrorCode::mismatch, "init: {} has {} ranks, but the launcher started {}.", *file, size,
           *launch->size);
    }
    return detail::join_by_table(*file, table, launch ? launch->rank : 0, launch, options);
  }
  if (!launch) return Startup(options, "no launcher").make_all_ranks(1).front();
  const Startup startup(options, fmt::format("the environment ({})", launch->launcher));
  const std::string host = detail::master_host();
  if (launch->host_count == detail::HostCount::several && host.empty()) {
    fail(ErrorCode::invalid_argument,
         "init: the job spans several hosts. Set MASTER_ADDR to rank 0's, on every rank.");
  }
  const int size = launch->size.value_or(1);
  detail::Credentials credentials = detail::credentials_from_environment(
      launch->identity, launch->needs_address && size > 1 ? detail::canonical_address(host) : "");
  if (credentials.token.empty() && credentials.identity.empty() && size > 1) {
    fail(ErrorCode::invalid_argument,
         "init: nothing tells this job from others. Set SHOAL_TOKEN or MASTER_PORT, the same on "
         "every rank.");
  }
  detail::Bootstrap bootstrap{
      .rank = launch->rank, .size = size, .credentials = [&] { return credentials; }};
  if (launch->host_count != detail::HostCount::one && !host.empty()) {
    detail::serve_at_master_address(bootstrap, startup.settings(), host, detail::master_port(),
                                    launch->host_count);
  }
  return startup.join(bootstrap);
}

std::vector<Communicator> init_all(int size, const Options& options) {
  detail::check_rank_and_size(0, size);
  return Startup(options, "init_all").make_all_ranks(size);
}

RootInfo make_root_info(const Options& options) {
  return detail::make_root_info_with_ports(detail::Settings::from_environment().with(options));
}

Communicator init(const RootInfo& root, int rank, int size, const Options& options) {
  detail::check_rank_and_size(rank, size);
  // If a launcher put this many ranks in one host, they are most likely this job's, and need no TCP
  // port. But root info may also join the ranks of two launches, so listening is only delayed.
  const auto launch = detail::launch_of_size(size);
  const bool seems_local = launch && launch->host_count == detail::HostCount::one;
  const Startup startup(options, "root info");
  const Seconds delay = std::min(Seconds(10), startup.settings().time_to_start() / 2);
  return detail::join_by_root_info(startup, root, "the root info", rank, size,
                                   deadline_after(seems_local ? delay : delay.zero()));
}

Communicator init_from_rank_table(const std::filesystem::path& file, int rank,
                                  const Options& options) {
  const RankTable table = read_rank_table(file);
  return detail::join_by_table(file, table, rank, detail::launch_of_size(table.ranks.size()),
                               options);
}

Communicator init(Store& store, int rank, int size, const Options& options) {
  return detail::join_by_store(Startup(options, "a store"), store, detail::store_key(options), rank,
                               size);
}

Communicator init(const AllGather& all_gather, int rank, int size, const Options& options) {
  detail::check_rank_and_size(rank, size);
  const Startup startup(options, "an all-gather");
  // Root info names its maker's host, so a job in one host needs one all-gather and no TCP port.
  std::vector<RootInfo> all = detail::gather_by(all_gather, detail::new_root_info(), size);
  if (!detail::are_from_one_host(all)) {
    const RootInfo own =
        rank == 0 ? detail::make_root_info_with_ports(startup.settings()) : RootInfo();
    all = detail::gather_by(all_gather, own, size);
  }
  return detail::join_by_root_info(startup, all.front(), "what the all-gather returned", rank,
                                   size);
}

Communicator init_subgroup(const Communicator* parent, Store& store, const std::vector<int>& ranks,
                           int own_rank, const Options& options) {
  detail::checked_members(ranks, own_rank, parent != nullptr ? parent->size() : detail::max_ranks);
  std::string reason = "it has no parent";
  if (parent != nullptr) {
    if (own_rank != parent->rank()) {
      fail(ErrorCode::invalid_argument, "subgroup: own_rank is {}, but this is rank {} of \"{}\".",
           own_rank, parent->rank(), parent->name());
    }
    if (auto child = detail::try_to_derive(*parent, ranks, options, reason)) return *child;
  }
  std::string key = detail::store_key(options);
  for (const int rank : ranks) key += fmt::format("/{}", rank);
  Options named = options;
  if (named.name.empty()) named.name = "subgroup";
  const Startup startup(named, "a store",
                        parent != nullptr ? detail::CommImpl::of(*parent)->settings
                                          : detail::Settings::from_environment());
  detail::warn(fmt::format("\"{}\" falls back on a full start through the store, since {}.",
                           named.name, reason));
  const auto own = std::ranges::find(ranks, own_rank);
  return detail::join_by_store(startup, store, key, static_cast<int>(own - ranks.begin()),
                               static_cast<int>(ranks.size()));
}

}  // namespace shoal
