// Every way of starting comes down to a rank, a size and the job's credentials.
#include "shoal/init.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/bounds.hpp"
#include "base/fail.hpp"
#include "base/hash.hpp"
#include "bootstrap/door.hpp"
#include "bootstrap/interfaces.hpp"
#include "bootstrap/launcher.hpp"
#include "bootstrap/master_address.hpp"
#include "bootstrap/store_rendezvous.hpp"
#include "bootstrap/token.hpp"
#include "comm/start.hpp"
#include "comm/subgroups.hpp"
#include "shoal/rank_table.hpp"

namespace shoal {
namespace detail {
namespace {

void check_seat(int rank, int size) {
  if (size < 1 || size > max_ranks) {
    fail(ErrorCode::invalid_argument, "init: the size is {}, but must be from 1 to {}.", size,
         max_ranks);
  }
  if (rank < 0 || rank >= size) {
    fail(ErrorCode::invalid_argument, "init: there is no rank {}. The ranks are 0 to {}.", rank,
         size - 1);
  }
}

// For the ways of starting that need no launcher: the one that started just `size` ranks, if any.
std::optional<Launch> launch_of_size(std::size_t size) {
  try {
    const std::optional<Launch> launch = find_launch();
    return launch && launch->size == static_cast<int>(size) ? launch : std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

Communicator join_by_table(const std::filesystem::path& file, const RankTable& table, int rank,
                           const std::optional<Launch>& launch, const Options& options) {
  const Start start(options, "the rank table " + file.string());
  const int size = static_cast<int>(table.ranks.size());
  if (rank < 0 || rank >= size) {
    fail(ErrorCode::invalid_argument, "init: there is no rank {}. {} has ranks 0 to {}.", rank,
         file.string(), size - 1);
  }
  // Of the contents, since ranks may read their own copies.
  Hash contents;
  for (const auto& each : table.ranks) contents.add(each.host).add(each.device);
  for (const auto& each : table.hosts)
    contents.add(each.id).add(each.address).add(each.port.value_or(0));
  // One machine may play all the servers. Then the table's addresses are not ours, and are left
  // alone.
  const RankTable::Host& first = table.hosts[table.ranks[0].host];
  const std::string& own = table.hosts[table.ranks[rank].host].address;
  const auto addresses = own.empty() ? std::vector<Endpoint>() : Endpoint::resolve(own, 0);
  const bool is_real =
      !first.address.empty() &&
      (own.empty() || std::any_of(addresses.begin(), addresses.end(), is_own_address));
  const Spread spread = launch ? launch->spread : Spread::unknown;
  const std::string host = is_real && !environment("MASTER_ADDR") ? first.address : meeting_host();
  const bool may_span_hosts = table.hosts.size() > 1 && spread != Spread::one_host;
  const bool meets_at_rank_0 = may_span_hosts && !host.empty();
  const bool needs_address = meets_at_rank_0 || (launch && launch->needs_address);
  Credentials credentials = credentials_from_environment(
      fmt::format("table={:x};{}", contents.value(), launch ? launch->identity : ""),
      needs_address ? canonical_address(host) : "");
  Meeting meeting{.rank = rank, .size = size, .credentials = [&] { return credentials; }};
  if (meets_at_rank_0)
    meet_at_rank_0(meeting, start.settings(), host, meeting_port(first.port), spread);
  try {
    return start.join(meeting);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::timeout || !may_span_hosts || !host.empty()) throw;
    fail(error.code(), "{} Only this host was searched, since {}, and MASTER_ADDR is not set.",
         error.what(),
         first.address.empty() ? "the table gives rank 0's server no host_ip"
                               : fmt::format("{} in the table is not this host's address", own));
  }
}

// Nothing listens for other hosts before `listen_at`.
Communicator join_by_root_info(const Start& start, const RootInfo& info, std::string_view source,
                               int rank, int size, Clock::time_point listen_at = {}) {
  Credentials credentials{.token = read_token(info, source)};
  std::vector<Descriptor> door = take_door(credentials.token);
  const auto open_door = [&] {
    return Clock::now() < listen_at ? std::vector<Descriptor>()
                                    : open_reserved(std::exchange(door, {}));
  };
  return start.join({.rank = rank,
                     .size = size,
                     .credentials = [&] { return credentials; },
                     .may_host = door_of(info).empty(),
                     .find_door = [&] { return door_of(info); },
                     .open_door = open_door});
}

Communicator join_by_store(const Start& start, Store& store, const std::string& key, int rank,
                           int size) {
  check_seat(rank, size);
  return start.join(meeting_by_store(store, key, start.settings(), rank, size));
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

// A barrier tells every member whether all have a sound parent: one that has not aborts instead.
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
    // A member that is gone, or late, would not come to a full start either.
    if (!failure && error.code() != ErrorCode::aborted) throw;
    reason =
        fmt::format("its parent has failed ({})", failure ? error.what() : "on another member");
    return std::nullopt;
  }
}

}  // namespace
}  // namespace detail

using detail::fail;
using detail::Start;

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
  if (!launch) return Start(options, "no launcher").all_at_once(1).front();
  const Start start(options, fmt::format("the environment ({})", launch->launcher));
  const std::string host = detail::meeting_host();
  if (launch->spread == detail::Spread::several_hosts && host.empty()) {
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
  detail::Meeting meeting{
      .rank = launch->rank, .size = size, .credentials = [&] { return credentials; }};
  if (launch->spread != detail::Spread::one_host && !host.empty()) {
    detail::meet_at_rank_0(meeting, start.settings(), host, detail::meeting_port(), launch->spread);
  }
  return start.join(meeting);
}

std::vector<Communicator> init_all(int size, const Options& options) {
  detail::check_seat(0, size);
  return Start(options, "init_all").all_at_once(size);
}

RootInfo make_root_info(const Options& options) {
  return detail::make_token_with_door(detail::Settings::from_environment().with(options));
}

Communicator init(const RootInfo& root, int rank, int size, const Options& options) {
  detail::check_seat(rank, size);
  // These are most likely the launcher's ranks, but root info may also join those of two launches.
  const auto launch = detail::launch_of_size(size);
  const bool seems_local = launch && launch->spread == detail::Spread::one_host;
  const Start start(options, "root info");
  const Seconds delay = std::min(Seconds(10), start.settings().time_to_start() / 2);
  return detail::join_by_root_info(start, root, "the root info", rank, size,
                                   deadline_after(seems_local ? delay : delay.zero()));
}

Communicator init_from_rank_table(const std::filesystem::path& file, int rank,
                                  const Options& options) {
  const RankTable table = read_rank_table(file);
  return detail::join_by_table(file, table, rank, detail::launch_of_size(table.ranks.size()),
                               options);
}

Communicator init(Store& store, int rank, int size, const Options& options) {
  return detail::join_by_store(Start(options, "a store"), store, detail::store_key(options), rank,
                               size);
}

Communicator init(const AllGather& all_gather, int rank, int size, const Options& options) {
  detail::check_seat(rank, size);
  const Start start(options, "an all-gather");
  // Every token says where it was made, so a job in one host needs one round, and no listener.
  std::vector<RootInfo> all = detail::gather_by(all_gather, detail::make_token(), size);
  if (!detail::are_from_one_host(all)) {
    const RootInfo own = rank == 0 ? detail::make_token_with_door(start.settings()) : RootInfo();
    all = detail::gather_by(all_gather, own, size);
  }
  return detail::join_by_root_info(start, all.front(), "what the all-gather returned", rank, size);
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
  const Start start(named, "a store",
                    parent != nullptr ? detail::CommImpl::of(*parent)->settings
                                      : detail::Settings::from_environment());
  detail::warn(fmt::format("\"{}\" falls back on a full start through the store, since {}.",
                           named.name, reason));
  const auto own = std::find(ranks.begin(), ranks.end(), own_rank);
  return detail::join_by_store(start, store, key, static_cast<int>(own - ranks.begin()),
                               static_cast<int>(ranks.size()));
}

}  // namespace shoal
