// The planner derives its flags by scanning the steps backwards. This shares none of that code: it
// runs the steps forwards on symbols, taking every short cut that a flag allows the engine.
#include "plan_verifier.hpp"

#include <algorithm>
#include <map>
#include <tuple>

#include "schedule/verifier/checks.hpp"

namespace shoal::detail {
namespace {

using verifier::Proof;
using verifier::StepId;

// The step that the engine takes, in a schedule's terms.
Step as_step(const LoweredStep& lowered) {
  Step step{lowered.round, lowered.slices, {}, {}, lowered.completes};
  if (lowered.sends) {
    step.sources = {{lowered.buffer, -1, lowered.sends_partial}};
    for (const int rank : lowered.peers) step.destinations.push_back(peer(rank));
    return step;
  }
  step.sources.resize(lowered.source_count);
  for (std::size_t i = 0; i < lowered.peers.size(); ++i) {
    step.sources.at(lowered.peer_positions.at(i)) = peer(lowered.peers[i]);
  }
  for (const auto& local : lowered.locals)
    step.sources.at(local.position) = {local.buffer, -1, false, local.slice};
  for (std::size_t i = 0; i < lowered.partial_sources.size(); ++i) {
    step.sources.at(i).partial = lowered.partial_sources[i] != 0;
  }
  step.destinations = {{lowered.buffer, -1, !lowered.partial_sources.empty() && !step.completes}};
  return step;
}

bool has_peer(const LoweredStep& step, int rank) {
  return std::ranges::count(step.peers, rank) != 0;
}

bool is_plain(const LoweredStep& step) {
  return step.slices.count == 1 && !step.sends_partial && step.partial_sources.empty();
}

void require(const Proof& proof, StepId at, bool holds, const char* problem) {
  if (!holds) proof.reject(Defect::wrong_flag, at, "{}", problem);
}

// The flags whose meaning does not depend on any value.
void check_form(const Proof& proof, const Plan& plan, std::span<const int> hosts, StepId at) {
  const auto require = [&](bool holds, const char* problem) {
    detail::require(proof, at, holds, problem);
  };
  const LoweredStep& step = plan.steps[at.step];
  const auto is_remote = [&](int rank) { return !hosts.empty() && hosts[rank] != hosts[at.rank]; };
  require(step.remote == (step.sends && std::ranges::any_of(step.peers, is_remote)) &&
              (!step.remote || step.peers.size() == 1),
          "takes the wrong transport");
  require(step.reduces == (step.source_count > 1 || step.completes), "takes the wrong kernel");
  require(!plan.is_plain || (is_plain(step) && hosts.empty() && !plan.gathers),
          "is not plain, though its plan is");
  require(plan.uses_scratch || step.buffer != BufferKind::scratch, "has no scratch to use");
  require(step.sends || !(step.zero_copy[0] || step.zero_copy[1]), "is zero-copy, but no send");
  require(!step.is_final || (!step.sends && step.buffer == BufferKind::output),
          "is final, but writes no output");
  if (step.is_sendrecv) {
    require(step.sends && step.peers.size() == 1, "is a sendrecv, but no send to one peer");
    const auto replies = [&](const LoweredStep& later) {
      return !later.sends && later.round == step.round && has_peer(later, step.peers[0]);
    };
    require(std::any_of(plan.steps.begin() + at.step, plan.steps.end(), replies),
            "is a sendrecv, but gets no reply in its round");
  }
  if (step.forwards_result) {
    require(at.step > 0 && plan.steps[at.step - 1].reduces &&
                plan.steps[at.step - 1].buffer == BufferKind::output &&
                plan.steps[at.step - 1].paired_send == at.step,
            "forwards a result, but follows no reduction to the output that is paired with it");
  }
  if (step.paired_send == -1) return;
  require(!step.sends && step.peers.size() == 1 && is_plain(step),
          "is paired, but is no plain write from one peer");
  require(step.paired_send >= 0 && step.paired_send < std::ssize(plan.steps),
          "is paired with a step that does not exist");
  const LoweredStep& send = plan.steps[step.paired_send];
  require(send.is_sendrecv && send.peers == step.peers && is_plain(send),
          "is paired with a step that is no plain sendrecv with its peer");
}

// Runs one rank's plan. What peers send does not matter here, since `verify` proves the results.
class FlagRun {
 public:
  FlagRun(const Proof& proof, const Plan& plan, std::span<const int> hosts, int rank, bool in_place)
      : proof_(proof), plan_(plan), hosts_(hosts), rank_(rank), in_place_(in_place) {}

  // The first pass reads ahead for the second, and any later pair of passes is like those two.
  void run() {
    for (pass_ = 0; pass_ < 2; ++pass_) {
      std::vector<int> last_writes(plan_.slices, -1);
      const auto& posts = plan_.posts[in_place_ ? 1 : 0];
      auto post = posts.begin();
      for (index_ = 0; index_ < std::ssize(plan_.steps); ++index_) {
        for (; post != posts.end() && post->before == index_; ++post) make_post(post->write);
        step().sends ? send() : write(last_writes);
      }
      if (post != posts.end() || !posted_.empty())
        throw Violation{Defect::wrong_flag, fmt::format("rank {} has a misplaced post", rank_)};
      // A fused operator gets each slice at its `last_writes` step, and at no other.
      if (last_writes == plan_.last_writes) continue;
      throw Violation{Defect::wrong_flag, fmt::format("rank {} has the wrong last writes", rank_)};
    }
  }

 private:
  struct Chunk {
    int version = 0;  // Another for each write. 0 is what the caller left there.
    // Either means that the write may have gone past the cache, or only to a fused operator.
    bool is_final = false;
    bool is_forwarded = false;  // Then only the paired send may read it.
    int posted_for = -1;        // The step whose message may be landing here.
    // The peers that may still be reading it for a zero-copy send, and the round of each send.
    std::map<int, int> readers{};
  };
  // A paired send's payload, which the write has already copied into the block for the peer.
  struct Prefill {
    int send;
    int pass;
    int version;
  };

  const LoweredStep& step() const { return plan_.steps[index_]; }
  std::vector<int> slices() const { return proof_.slices_of(proof_.step({rank_, index_})); }
  void require(bool holds, const char* problem) const {
    detail::require(proof_, {rank_, index_}, holds, problem);
  }
  Chunk& chunk(int pass, BufferKind buffer, int slice) {
    if (in_place_ && buffer == BufferKind::input) buffer = BufferKind::output;
    return memory_[{buffer == BufferKind::scratch ? 0 : pass, buffer, slice}];
  }
  // `only` is as `StepOperand::slice`.
  void read(BufferKind buffer, bool is_paired, int only = -1) {
    for (const int slice : only < 0 ? slices() : std::vector{only}) {
      const Chunk& source = chunk(pass_, buffer, slice);
      require(source.posted_for < 0, "reads where a message may have landed");
      require(!source.is_final, "reads what was written as final");
      require(!source.is_forwarded || is_paired, "reads what was written only to be forwarded");
    }
  }

  void send() {
    const auto found = prefills_.find(step().peers[0]);
    const bool is_paired = found != prefills_.end() && found->second.send == index_;
    if (is_paired) {
      require(found->second.pass == pass_, "was prefilled for another pass");
      require(found->second.version == chunk(pass_, step().buffer, step().slices.first).version,
              "was prefilled before its source was written");
      prefills_.erase(found);
    }
    require_no_prefill();
    // Even a paired send may have to read its source, since the write may have found no block.
    read(step().buffer, is_paired);
    if (!step().zero_copy[in_place_ ? 1 : 0]) return;
    for (const int slice : slices()) {
      for (const int reader : step().peers)
        chunk(pass_, step().buffer, slice).readers[reader] = step().round;
    }
  }

  void make_post(int index) {
    require(index >= index_ && index < std::ssize(plan_.steps), "follows a post for no later step");
    const LoweredStep& write = plan_.steps[index];
    require(!write.sends && !write.reduces && write.peers.size() == 1 &&
                write.partial_sources.empty() && !hosts_.empty() &&
                hosts_[write.peers[0]] != hosts_[rank_],
            "follows a post for a step that is no copy from a remote peer");
    require(posted_.emplace(write.peers[0], index).second, "follows a second post for one peer");
    for (const int slice : proof_.slices_of(proof_.step({rank_, index}))) {
      Chunk& destination = chunk(pass_, write.buffer, slice);
      require(std::exchange(destination.posted_for, index) < 0, "follows two posts for one place");
      // A post at the write itself is as safe as the write, which `verify` judges.
      if (index == index_) continue;
      for (const auto& [reader, round] : destination.readers) {
        require(reader == write.peers[0] && round < write.round,
                "follows a post over what a peer may be reading");
      }
    }
  }

  // A peer sends in a round only once it has taken the messages of earlier rounds.
  void note_receives() {
    for (const int sender : step().peers) {
      const auto post = posted_.extract(sender);
      require(!post || post.mapped() == index_, "takes the message that was posted for another");
      for (auto& [place, each] : memory_) {
        const auto found = each.readers.find(sender);
        if (found != each.readers.end() && found->second < step().round) each.readers.erase(found);
      }
    }
  }

  void write(std::vector<int>& last_writes) {
    require_no_prefill();
    note_receives();
    for (const auto& local : step().locals) read(local.buffer, false, local.slice);
    const LoweredStep* paired = step().paired_send < 0 ? nullptr : &plan_.steps[step().paired_send];
    const bool forwards = paired != nullptr && paired->forwards_result;
    const bool writes =
        !in_place_ || !verifier::copies_input_to_output(proof_.step({rank_, index_}));
    for (const int slice : slices()) {
      const int posted_for = chunk(pass_, step().buffer, slice).posted_for;
      require(posted_for < 0 || posted_for == index_, "writes where a message may have landed");
      if (writes) chunk(pass_, step().buffer, slice) = {++versions_, step().is_final, forwards};
      if (step().buffer == BufferKind::output) last_writes[slice] = index_;
    }
    if (paired == nullptr) return;
    // The engine finds the next pass's chunk by an offset, which the scratch does not have.
    require(forwards || paired->buffer != BufferKind::scratch, "reads ahead in the scratch");
    const int pass = forwards ? pass_ : pass_ + 1;
    const int version = chunk(pass, paired->buffer, paired->slices.first).version;
    require(!forwards || version == versions_, "forwards something other than its result");
    prefills_[step().peers[0]] = {step().paired_send, pass, version};
  }

  // Any other message to or from the peer could take the prefilled block, or replace it.
  void require_no_prefill() const {
    for (const int other : step().peers) {
      require(!prefills_.contains(other), "comes between a write and its paired send");
    }
  }

  const Proof& proof_;
  const Plan& plan_;
  std::span<const int> hosts_;
  int rank_;
  bool in_place_;
  int pass_ = 0;
  int index_ = 0;
  int versions_ = 0;
  std::map<std::tuple<int, BufferKind, int>, Chunk> memory_;  // By pass, buffer and slice.
  std::map<int, int> posted_;                                 // By peer: the step.
  std::map<int, Prefill> prefills_;                           // By peer.
};

}  // namespace

std::optional<Violation> verify_plans(ExpectedResult expected, std::span<const Plan> plans,
                                      std::span<const int> hosts) {
  int rounds = 1;
  std::vector<Schedule> schedules;
  for (const Plan& plan : plans) {
    Schedule& schedule = schedules.emplace_back(Schedule{plan.slices, 0, {}, plan.gathers});
    for (const LoweredStep& step : plan.steps) {
      schedule.steps.push_back(as_step(step));
      rounds = std::max(rounds, step.round + 1);
    }
  }
  for (Schedule& schedule : schedules) schedule.rounds = rounds;

  const Proof proof{expected, schedules};
  try {
    verifier::check_form(proof);
    for (int rank = 0; rank < proof.size(); ++rank) {
      for (int step = 0; step < proof.step_count(rank); ++step) {
        check_form(proof, plans[rank], hosts, {rank, step});
      }
      for (const bool in_place : {false, true})
        FlagRun(proof, plans[rank], hosts, rank, in_place).run();
    }
  } catch (const Violation& violation) {
    return violation;
  }

  // Whether a zero-copy send is safe depends on all ranks' timing, which `verify` covers.
  expected.zero_copy = [&](const Schedule& schedule, bool in_place) {
    std::vector<bool> flags;
    for (const LoweredStep& step : plans[&schedule - schedules.data()].steps) {
      flags.push_back(step.zero_copy[in_place ? 1 : 0]);
    }
    return flags;
  };
  return verify(expected, schedules);
}

}  // namespace shoal::detail
