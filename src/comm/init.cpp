// Every way of starting comes down to a rank, a size and a token.
#include "shoal/init.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/fail.hpp"
#include "base/hash.hpp"
#include "bootstrap/launcher.hpp"
#include "bootstrap/meeting.hpp"
#include "bootstrap/token.hpp"
#include "comm/subgroups.hpp"
#include "shoal/rank_table.hpp"
#include "transport/shm/heap.hpp"

namespace shoal {
namespace detail {
namespace {

constexpr std::uint64_t world_id = 1;

void check_seat(int rank, int size) {
  if (size < 1 || size > most_ranks) {
    fail(ErrorCode::invalid_argument, "init: the size is {}, but must be from 1 to {}.", size,
         most_ranks);
  }
  if (rank < 0 || rank >= size) {
    fail(ErrorCode::invalid_argument, "init: there is no rank {}. The ranks are 0 to {}.", rank,
         size - 1);
  }
}

// One start of a job. Making it checks the settings, before anything is sent.
class Start {
 public:
  Start(const Options& options, std::string way)
      : settings_(Settings::from_environment().with(options)),
        name_(options.name.empty() ? "world" : options.name),
        way_(std::move(way)) {}

  const Settings& settings() const { return settings_; }

  std::vector<Communicator> all_at_once(int size) const {
    const auto segment = std::make_shared<Segment>(Segment::make_file(size));
    std::vector<std::shared_ptr<Helper>> helpers(size);
    for (int rank = 0; rank < size; ++rank) helpers[rank] = enter(segment, rank);
    std::vector<Descriptor> heaps;
    heaps.push_back(Heap::of_this_process().file().duplicate());
    segment->open_heaps(std::move(heaps));
    std::vector<Communicator> worlds;
    worlds.reserve(size);
    for (const auto& helper : helpers) worlds.push_back(world_of(helper));
    return worlds;
  }

  Communicator join(int rank, int size, std::function<std::string()> token,
                    bool may_host = true) const {
    if (size == 1) return all_at_once(1).front();
    std::shared_ptr<Helper> helper;
    std::vector<Descriptor> heaps = meet({.rank = rank,
                                          .size = size,
                                          .token = std::move(token),
                                          .may_host = may_host,
                                          .timeout = settings_.timeout,
                                          .make_job_file = [&] { return Segment::make_file(size); },
                                          .enter =
                                              [&](Descriptor job_file) {
                                                helper =
                                                    enter(Segment::open(std::move(job_file)), rank);
                                                return Heap::of_this_process().file().duplicate();
                                              }});
    helper->context()->station.segment().open_heaps(std::move(heaps));
    return world_of(helper);
  }

 private:
  static std::shared_ptr<Helper> enter(std::shared_ptr<Segment> segment, int rank) {
    return std::make_shared<Helper>(std::make_shared<Context>(std::move(segment), rank));
  }

  Communicator world_of(const std::shared_ptr<Helper>& helper) const {
    Context& context = *helper->context();
    context.survey_job();
    std::vector<int> everybody(context.station.segment().ranks());
    std::iota(everybody.begin(), everybody.end(), 0);
    Communicator world(std::make_shared<Membership>(helper, world_id, std::move(everybody),
                                                    context.station.rank(), name_, settings_));
    settings_.log(LogLevel::info,
                  fmt::format("\"{}\": rank {} of {}, by a full start from {} in {:.1f} us", name_,
                              world.rank(), world.size(), way_,
                              Seconds(Clock::now() - began_).count() * 1e6));
    return world;
  }

  Clock::time_point began_ = Clock::now();
  Settings settings_;
  std::string name_;
  std::string way_;
};

Communicator join_by_table(const std::filesystem::path& file, int rank,
                           const std::optional<Launch>& launch, const Options& options) {
  const Start start(options, "the rank table " + file.string());
  const RankTable table = read_rank_table(file);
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
  const std::string token = token_from_environment(
      fmt::format("table={:x};{}", contents.value(), launch ? launch->identity : ""));
  return start.join(rank, size, [&] { return token; });
}

Communicator join_by_store(const Start& start, Store& store, const std::string& key, int rank,
                           int size) {
  check_seat(rank, size);
  if (rank == 0 && size > 1) {
    const RootInfo info = make_token();
    const std::string token = read_token(info, "the token");
    store.set(key, {reinterpret_cast<const char*>(info.bytes.data()), info.bytes.size()});
    return start.join(rank, size, [&] { return token; });
  }
  const auto fetch = [&] {
    RootInfo info{};
    store.get(key).copy(reinterpret_cast<char*>(info.bytes.data()), info.bytes.size());
    return read_token(info, fmt::format("the store's value for \"{}\"", key));
  };
  return start.join(rank, size, fetch, /*may_host=*/false);
}

std::string store_key(const Options& options) {
  return fmt::format("shoal/{}/{}", options.name, options.id);
}

// A barrier tells every member whether all have a sound parent: one that has not aborts instead.
std::optional<Communicator> try_to_derive(const Communicator& parent, const std::vector<int>& ranks,
                                          const Options& options, std::string& reason) {
  const std::exception_ptr failure = parent.error();
  const Communicator child = derive(*Membership::of(parent), ranks, options);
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
    const std::size_t size = read_rank_table(*file).ranks.size();
    if (!launch && size > 1) {
      fail(ErrorCode::invalid_argument,
           "init: RANK_TABLE_FILE is set, but nothing gives this process a rank. Set RANK, or use "
           "a launcher.");
    }
    if (launch && launch->size && static_cast<std::size_t>(*launch->size) != size) {
      fail(ErrorCode::mismatch, "init: {} has {} ranks, but the launcher started {}.", *file, size,
           *launch->size);
    }
    return detail::join_by_table(*file, launch ? launch->rank : 0, launch, options);
  }
  if (!launch) return Start(options, "no launcher").all_at_once(1).front();
  const Start start(options, fmt::format("the environment ({})", launch->launcher));
  const std::string token = detail::token_from_environment(launch->identity);
  if (token.empty() && launch->size > 1) {
    fail(ErrorCode::invalid_argument,
         "init: nothing tells this job from others. Set SHOAL_TOKEN or MASTER_PORT, the same on "
         "every rank.");
  }
  return start.join(launch->rank, launch->size.value_or(1), [&] { return token; });
}

std::vector<Communicator> init_all(int size, const Options& options) {
  detail::check_seat(0, size);
  return Start(options, "init_all").all_at_once(size);
}

RootInfo make_root_info() { return detail::make_token(); }

Communicator init(const RootInfo& root, int rank, int size, const Options& options) {
  detail::check_seat(rank, size);
  const Start start(options, "root info");
  const std::string token = detail::read_token(root, "the root info");
  return start.join(rank, size, [&] { return token; });
}

Communicator init_from_rank_table(const std::filesystem::path& file, int rank,
                                  const Options& options) {
  return detail::join_by_table(file, rank, std::nullopt, options);
}

Communicator init(Store& store, int rank, int size, const Options& options) {
  return join_by_store(Start(options, "a store"), store, detail::store_key(options), rank, size);
}

Communicator init(const AllGather& all_gather, int rank, int size, const Options& options) {
  detail::check_seat(rank, size);
  const Start start(options, "an all-gather");
  const RootInfo own = make_root_info();
  std::vector<RootInfo> all(size);
  all_gather(own.bytes, std::as_writable_bytes(std::span(all)));
  // Reading the last one too lets rank 0 notice a job that spans hosts.
  detail::read_token(all.back(), "what the all-gather returned");
  const std::string token = detail::read_token(all.front(), "what the all-gather returned");
  return start.join(rank, size, [&] { return token; });
}

Communicator init_subgroup(const Communicator* parent, Store& store, const std::vector<int>& ranks,
                           int own_rank, const Options& options) {
  detail::checked_members(ranks, own_rank, parent != nullptr ? parent->size() : detail::most_ranks);
  std::string reason = "it has no parent";
  Options inherited = options;
  if (parent != nullptr) {
    if (own_rank != parent->rank()) {
      fail(ErrorCode::invalid_argument, "subgroup: own_rank is {}, but this is rank {} of \"{}\".",
           own_rank, parent->rank(), parent->name());
    }
    if (auto child = detail::try_to_derive(*parent, ranks, options, reason)) return *child;
    const detail::Settings& settings = detail::Membership::of(*parent)->settings;
    if (!options.timeout) inherited.timeout = settings.timeout;
    if (options.algorithm.empty() && settings.algorithm)
      inherited.algorithm = to_string(*settings.algorithm);
  }
  std::string key = detail::store_key(options);
  for (const int rank : ranks) key += fmt::format("/{}", rank);
  if (options.name.empty()) inherited.name = "subgroup";
  const Start start(inherited, "a store");
  detail::warn(fmt::format("\"{}\" falls back on a full start through the store, since {}.",
                           inherited.name, reason));
  const auto own = std::find(ranks.begin(), ranks.end(), own_rank);
  return join_by_store(start, store, key, static_cast<int>(own - ranks.begin()),
                       static_cast<int>(ranks.size()));
}

}  // namespace shoal
