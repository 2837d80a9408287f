// What can be checked without running the schedules: each step's form, and who receives each send.
#include <algorithm>

#include "schedule/verifier/checks.hpp"

namespace shoal::detail::verifier {
namespace {

bool has_repeats(std::vector<int> values) {
  std::ranges::sort(values);
  return std::ranges::adjacent_find(values) != values.end();
}

std::vector<int> peers_of(const Step& step) {
  std::vector<int> peers;
  for (const StepOperand& operand : step.peer_side()) {
    if (operand.is_peer()) peers.push_back(operand.peer);
  }
  return peers;
}

void check_job(const Proof& proof) {
  const auto require = [](bool holds, const char* message) {
    if (!holds) throw Violation{Defect::malformed, message};
  };
  require(!is_point_to_point(proof.expected.collective), "send and recv have no schedules");
  require(proof.expected.root >= 0 && proof.expected.root < proof.size(),
          "the root is not one of the ranks");
  for (const Schedule& each : proof.schedules) {
    require(each.slices == proof.slices(), "the ranks disagree about the number of slices");
    require(each.gathers == proof.gathers(), "the ranks disagree about whether they gather");
    require(each.rounds == proof.schedules.front().rounds,
            "the ranks disagree about the number of rounds");
  }
  // The scratch has room for a chunk per rank.
  require(proof.slices() >= 1 && proof.slices() <= proof.size(),
          "there must be at least one slice, and no more slices than ranks");
  require(!has_parts(proof.expected.collective) || proof.slices() == proof.size(),
          "this collective needs one slice for each rank");
  require(!has_parts(proof.expected.collective) || !proof.gathers(),
          "data with a part for each rank cannot be gathered in one slice");
}

void check_step(const Proof& proof, StepId at) {
  const Step& step = proof.step(at);
  const auto require = [&](bool holds, const char* message) {
    if (!holds) proof.reject(Defect::malformed, at, "{}", message);
  };
  const int earliest = at.step == 0 ? 0 : proof.step({at.rank, at.step - 1}).round;
  require(step.round >= earliest && step.round < proof.schedules[at.rank].rounds,
          "has a round that is out of order or out of range");

  const auto& [first, count, stride, listed] = step.slices;
  require(
      first >= 0 && first < proof.slices() && count >= 1 && count <= proof.slices() && stride >= 1,
      "names slices that do not exist");
  const auto exists = [&](int slice) { return slice >= 0 && slice < proof.slices(); };
  require(std::ranges::all_of(listed, exists), "lists slices that do not exist");
  require(listed.empty() || (std::ssize(listed) == count && listed.front() == first),
          "lists other slices than it counts");
  require(!has_repeats(proof.slices_of(step)), "names a slice twice");

  require(!step.sources.empty() && !step.destinations.empty(), "lacks a source or a destination");
  for (const StepOperand& from : step.sources) {
    require(from.slice < 0 || (proof.gathers() && !step.sends() && !from.is_peer() && count == 1 &&
                               exists(from.slice)),
            "reads another slice than its own where it may not");
  }
  require(step.destinations.front().slice < 0, "writes another slice than its own");
  const std::vector<int> peers = peers_of(step);
  if (step.sends()) {
    require(step.sources.size() == 1 && !step.sources.front().is_peer() && !step.completes &&
                peers.size() == step.destinations.size(),
            "is a send, so it must copy one local buffer to peers only");
  } else {
    require(step.destinations.size() == 1, "is a write, so it must have one destination");
  }
  for (const int other : peers) {
    require(other >= 0 && other < proof.size() && other != at.rank,
            "names a peer that is not another rank");
  }
  require(!has_repeats(peers), "names a peer twice");
  require(reduces(proof.expected.collective) || proof.expected.collective == Collective::barrier ||
              (step.sources.size() == 1 && !step.completes),
          "reduces, in a collective that has no operator");
}

void check_access(const Proof& proof, StepId at) {
  const Step& step = proof.step(at);
  if (step.destinations.front().buffer == BufferKind::input) {
    proof.reject(Defect::forbidden_access, at, "writes the input");
  }
  for (const int slice : proof.slices_of(step)) {
    for (const auto* operands : {&step.sources, &step.destinations}) {
      for (const StepOperand& operand : *operands) {
        if (proof.has(at.rank, operand.buffer, slice_in(operand, slice))) continue;
        proof.reject(Defect::forbidden_access, at, "uses slice {} of the {}, which this rank lacks",
                     slice, name_of(operand.buffer));
      }
    }
  }
}

void check_message(const Proof& proof, StepId from, StepId to) {
  const Step& send = proof.step(from);
  const Step& receive = proof.step(to);
  if (send.round != receive.round) {
    proof.reject(Defect::wrong_round, from, "is received by {}", proof.describe(to));
  }
  // In an all-to-all, each end files the message under the rank at the other end.
  const bool is_all_to_all = proof.expected.collective == Collective::all_to_all ||
                             proof.expected.collective == Collective::all_to_all_v;
  const bool agree = is_all_to_all ? proof.slices_of(send) == std::vector{to.rank} &&
                                         proof.slices_of(receive) == std::vector{from.rank}
                     : proof.gathers() ? send.slices.count == receive.slices.count
                                       : proof.slices_of(send) == proof.slices_of(receive);
  if (!agree) {
    proof.reject(Defect::wrong_slices, from, "sends other slices than {} expects",
                 proof.describe(to));
  }
}

}  // namespace

void check_form(const Proof& proof) {
  check_job(proof);
  for (int rank = 0; rank < proof.size(); ++rank) {
    for (int step = 0; step < proof.step_count(rank); ++step) {
      check_step(proof, {rank, step});
      check_access(proof, {rank, step});
    }
  }
}

// A channel keeps its order, so its nth send meets its nth receive.
Partners match_messages(const Proof& proof) {
  struct ChannelEnd {
    StepId at;
    std::size_t peer_index;
  };
  struct Channel {
    std::vector<ChannelEnd> sends, receives;
  };
  const int size = proof.size();
  std::vector<Channel> channels(static_cast<std::size_t>(size) * size);
  Partners partners(size);
  for (int rank = 0; rank < size; ++rank) {
    for (int index = 0; index < proof.step_count(rank); ++index) {
      const Step& step = proof.step({rank, index});
      const std::vector<int> peers = peers_of(step);
      partners[rank].emplace_back(peers.size());
      for (std::size_t i = 0; i < peers.size(); ++i) {
        auto& ends = step.sends() ? channels[rank * size + peers[i]].sends
                                  : channels[peers[i] * size + rank].receives;
        ends.push_back({{rank, index}, i});
      }
    }
  }

  for (int index = 0; index < size * size; ++index) {
    const auto& [sends, receives] = channels[index];
    if (sends.size() != receives.size()) {
      throw Violation{Defect::unmatched_message,
                      fmt::format("rank {} sends {} messages to rank {}, which receives {}",
                                  index / size, sends.size(), index % size, receives.size())};
    }
    for (std::size_t i = 0; i < sends.size(); ++i) {
      const StepId from = sends[i].at;
      const StepId to = receives[i].at;
      check_message(proof, from, to);
      partners[from.rank][from.step][sends[i].peer_index] = to;
      partners[to.rank][to.step][receives[i].peer_index] = from;
    }
  }
  return partners;
}

}  // namespace shoal::detail::verifier
