#include "soak/episode.hpp"

#include <algorithm>
#include <array>
#include <deque>
#include <future>
#include <thread>

#include "fused/cases.hpp"
#include "hosts/quantized.hpp"
#include "moe/cases.hpp"

namespace shoal::test {
namespace {

struct Team {
  std::optional<Communicator> group;  // Empty on a rank that is no member.
  bool in_rank_order;                 // Whether the library promises that for floats.
};

bool keeps_order(const std::string& algorithm) {
  return algorithm.empty() || algorithm.starts_with("mesh");
}

std::optional<Communicator> draw_subgroup(const Communicator& parent, Random rng,
                                          const Options& options) {
  std::vector<int> ranks;
  for (int rank = 0; rank < parent.size(); ++rank) {
    if (rng.one_in(4)) continue;
    const int place = rng.below(static_cast<int>(ranks.size()) + 1);
    ranks.insert(ranks.begin() + place, rank);
  }
  if (std::count(ranks.begin(), ranks.end(), parent.rank()) == 0) return std::nullopt;
  return parent.subgroup(ranks, options);
}

Communicator start_another_job(const Communicator& base, const Options& options) {
  const auto all_gather = [&](std::span<const std::byte> own, std::span<std::byte> all) {
    base.all_gather(Input(own.data(), own.size(), DataType::uint8),
                    Output(all.data(), all.size(), DataType::uint8));
  };
  return init(all_gather, base.rank(), base.size(), options);
}

Team draw_team(const Team& base, const Team& earlier, const Scenario& scenario, Random rng) {
  const Options options{.algorithm = draw_algorithm(rng)};
  const bool in_rank_order =
      scenario.reproducible ||
      (base.in_rank_order && earlier.in_rank_order && keeps_order(options.algorithm));
  // A start waits for a missing rank until the timeout.
  if (rng.one_in(16) && !scenario.can_fail()) {
    return {start_another_job(*base.group, options), in_rank_order};
  }
  if (rng.one_in(3)) {
    Random own(mix(rng.next(), base.group->rank()));
    const int colour = own.one_in(8) ? -1 : own.below(2);
    return {base.group->split(colour, own.below(3), options), in_rank_order};
  }
  const Team& parent = rng.one_in(3) ? earlier : base;
  return {parent.group ? draw_subgroup(*parent.group, rng, options) : std::nullopt, in_rank_order};
}

void check_fused_call(const Communicator& group, Random rng) {
  const Variant variant{rng.pick({DataType::float16, DataType::bfloat16, DataType::float32}),
                        rng.one_in(2), rng.one_in(2), rng.one_in(2)};
  const std::size_t rows = rng.below(rng.one_in(8) ? 150 : 6);
  const std::size_t columns = rng.below(300);
  if (rng.one_in(6) && has_matmul()) {
    const Collective collective =
        rng.pick({Collective::all_gather, Collective::reduce_scatter, Collective::all_reduce});
    check_matmul(group, collective, {rows, rng.next() % 4, columns}, variant);
  } else if (rng.one_in(2)) {
    check_all_gather_add(group, rows * columns, variant);
  } else {
    check_add_rms_norm(group, rows, columns, variant);
  }
}

void check_experts(const Communicator& group, Random rng) {
  MoeCase what = MoeCase::random(rng.next(), group.size());
  if (rng.one_in(6)) what.hidden = 3000;
  MoeRank(what, group.rank()).run(group);
}

void check_quantized_call(const Communicator& group, Random rng, bool in_place) {
  QuantizedTrial trial({rng.pick({Quantization::int8, Quantization::fp8}),
                        static_cast<std::size_t>(rng.below(rng.one_in(10) ? 200'000 : 3000)),
                        rng.pick({DataType::float16, DataType::bfloat16, DataType::float32}),
                        rng.pick({Reduce::sum, Reduce::avg}), rng.next()},
                       group, in_place);
  trial.start(group);
  trial.check();
}

void check_receives_from_any(const Communicator& group, Random rng, int tag) {
  const int root = rng.below(group.size());
  const int count = rng.below(rng.one_in(4) ? 20'000 : 100);
  const auto message_of = [&](int rank) {
    std::vector<std::uint64_t> message(count);
    for (int i = 0; i < count; ++i) message[i] = mix(tag, rank, i);
    return message;
  };
  if (group.rank() != root) return group.send(message_of(group.rank()), root, tag);
  std::vector<bool> heard(group.size());
  for (int senders = 1; senders < group.size(); ++senders) {
    std::vector<std::uint64_t> message(count);
    int source = -1;
    group.recv(message, any_source, tag, &source);
    if (source == root || heard.at(source) || message != message_of(source)) {
      throw std::runtime_error("a receive from any rank got a wrong message: " + rank_name(source));
    }
    heard[source] = true;
  }
}

// One thread's calls. All ranks go through one list of steps, and wait only for earlier steps, so
// no mix of forms can deadlock. Each rank chooses its own forms and delays.
class Caller {
 public:
  Caller(std::vector<Team> teams, const Scenario& scenario, std::uint64_t own_seed,
         std::atomic<std::uint64_t>& checked)
      : teams_(std::move(teams)), scenario_(scenario), own_(own_seed), checked_(checked) {}

  // A thread that is not `alone` may be what keeps its rank from shrinking.
  void run(Random rng, int first_tag, bool alone) {
    try {
      const std::uint64_t streamed = own_.next() & own_.next();
      const std::size_t max_in_flight = own_.pick({0, 2, 8, 64});
      listens_ = rng.one_in(3) && teams_.front().group;
      if (listens_) open_receives(first_tag + 50);
      for (int steps = 4 + rng.below(40); steps > 0; --steps) {
        const std::size_t team = rng.next() % teams_.size();
        const Random step_dice(rng.next());
        if (own_.one_in(50)) sleep_for(1us * own_.below(own_.one_in(40) ? 60'000 : 1000));
        if (!teams_[team].group) continue;
        step(teams_[team], (streamed >> team & 1) != 0, step_dice, first_tag + steps);
        while (in_flight_.size() > max_in_flight) finish_oldest();
      }
      while (!in_flight_.empty()) finish_oldest();
      if (listens_) close_receives(first_tag + 50);
    } catch (...) {
      give_up(!alone);
      throw;
    }
  }

 private:
  struct InFlight {
    InFlight(const Case& what, const Communicator& group)
        : what(what), group(group), trial(what, group) {}
    Case what;
    Communicator group;
    Trial trial;
    std::future<Handle> started_by_callback;
    Handle handle;
    Event event;
  };

  void step(const Team& team, bool streamed, Random rng, int tag) {
    const Communicator& group = *team.group;
    if (rng.one_in(8)) {
      rng.one_in(3) ? check_receives_from_any(group, rng, tag) : check_fused_call(group, rng);
      ++checked_;
      return;
    }
    if (rng.one_in(16)) {
      check_experts(group, rng);
      ++checked_;
      return;
    }
    if (rng.one_in(20)) {
      check_quantized_call(group, rng, own_.one_in(2));
      ++checked_;
      return;
    }
    InFlight& call = in_flight_.emplace_back(draw_case(team, rng), group);
    if (rng.one_in(6) && call.what.collective != Collective::send) {
      return start_with_callback(call, team, rng);
    }
    if (streamed) {
      call.trial.start(stream_.on(group));
      call.event = stream_.record();
    } else if (own_.one_in(2)) {
      call.handle = call.trial.start(group.async());
    } else {
      call.trial.start(group);
    }
  }

  // The second call is like the first but for its values, so only their order tells them apart.
  void start_with_callback(InFlight& first, const Team& team, Random rng) {
    const Communicator& group = *team.group;
    Case what = first.what;
    what.seed = rng.next();
    InFlight& second = in_flight_.emplace_back(what, group);
    const auto started = std::make_shared<std::promise<Handle>>();
    second.started_by_callback = started->get_future();
    first.handle = first.trial.start(group.async());
    first.handle.then([&second, started, group](const std::exception_ptr& /*error*/) {
      started->set_value(second.trial.start(group.async()));
    });
    what.seed = rng.next();
    InFlight& third = in_flight_.emplace_back(what, group);
    third.handle = third.trial.start(group.async());
  }

  // Receives that stay open during all the steps. One is answered at the end, and one never.
  void open_receives(int tag) {
    const Communicator& group = *teams_.front().group;
    const int before = (group.rank() + group.size() - 1) % group.size();
    stop_receive_ = group.async().recv(stop_, before, tag);
    unused_receive_ = group.async().recv(unused_, any_source, tag + 1);
  }

  void close_receives(int tag) {
    const Communicator& group = *teams_.front().group;
    group.send(std::array{tag}, (group.rank() + 1) % group.size(), tag);
    stop_receive_.wait();
    // It has ended already only if every peer has gone.
    unused_receive_.cancel();
    if (stop_[0] != tag || unused_[0] != 0) throw std::runtime_error("an open receive went wrong");
    ++checked_;
  }

  Case draw_case(const Team& team, Random rng) const {
    Case what = random_case(rng.next(), team.group->size());
    what.memory = rng.pick({Memory::heap, Memory::allocator, Memory::mixed});
    what.floats = team.in_rank_order ? Floats::any : Floats::exact;
    if (rng.one_in(40) && scenario_.impairment.empty()) {
      const bool whole =
          what.collective == Collective::all_reduce || what.collective == Collective::reduce ||
          what.collective == Collective::broadcast || what.collective == Collective::send;
      what.count = rng.below(3 * mib) / size_of(what.type) / (whole ? 1 : team.group->size());
    }
    return what;
  }

  void finish_oldest() {
    InFlight& call = in_flight_.front();
    if (call.started_by_callback.valid()) call.handle = call.started_by_callback.get();
    if (own_.one_in(4)) {
      while (!call.handle.test() || !call.event.test()) sleep_for(20us);
    } else if (own_.one_in(3)) {
      while (!call.handle.wait_for(300us) || !call.event.wait_for(300us)) continue;
    } else if (own_.one_in(2)) {
      const auto ended = std::make_shared<std::promise<void>>();
      call.handle.then([ended](const std::exception_ptr& /*error*/) { ended->set_value(); });
      ended->get_future().wait();
    }
    call.handle.wait();
    call.event.wait();
    call.trial.check();
    in_flight_.pop_front();
    ++checked_;
  }

  // Frees the buffers, and with `aborts_all` the peers that wait for this rank.
  void give_up(bool aborts_all) {
    for (const Team& team : teams_) {
      if (team.group && aborts_all) team.group->abort();
    }
    for (const InFlight& call : in_flight_) call.group.abort();
    if (listens_) teams_.front().group->abort();
    try {
      stream_.synchronize();
    } catch (const Error&) {
      // Its calls have just been aborted.
    }
    for (const InFlight& call : in_flight_) {
      // The callback uses the trial.
      if (call.started_by_callback.valid()) call.started_by_callback.wait();
      call.trial.check_guards();
    }
  }

  std::vector<Team> teams_;
  const Scenario& scenario_;
  Random own_;
  std::atomic<std::uint64_t>& checked_;
  Stream stream_;
  std::deque<InFlight> in_flight_;
  bool listens_ = false;
  std::array<int, 1> stop_{};
  std::array<int, 1> unused_{};
  Handle stop_receive_;
  Handle unused_receive_;
};

}  // namespace

void run_episode(const Communicator& base, const Scenario& scenario, int episode,
                 std::vector<Communicator>& subgroups, std::atomic<std::uint64_t>& calls_checked) {
  Random rng(mix(scenario.seed, episode % scenario.episodes));
  const bool one_host = scenario.transport == "auto" && scenario.hosts.empty();
  const Team whole{base, scenario.reproducible || (one_host && keeps_order(scenario.algorithm))};
  std::vector<Team> first{whole};
  std::vector<Team> second;
  for (int more = rng.below(5); more > 0; --more) {
    Team team = draw_team(whole, first.back(), scenario, Random(rng.next()));
    if (team.group) subgroups.push_back(*team.group);
    (rng.one_in(4) ? second : first).push_back(std::move(team));
  }
  const bool alone = second.empty();
  // A rank with two threads releases its peers itself, and only from groups that it has made.
  if (!alone && scenario.can_fail()) base.barrier();

  const auto call = [&](std::vector<Team>& teams, std::uint64_t seed) {
    // A message for any source must not meet one that a quick rank sends in a later episode.
    const int first_tag = 64 * (episode + 1);
    Caller(std::move(teams), scenario, mix(seed, base.rank()), calls_checked)
        .run(Random(seed), first_tag, alone);
  };
  std::future<void> beside;
  if (!alone) beside = std::async(std::launch::async, call, std::ref(second), rng.next());
  call(first, rng.next());
  if (beside.valid()) beside.get();
  subgroups.clear();
}

}  // namespace shoal::test
