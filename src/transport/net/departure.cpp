#include "transport/net/departure.hpp"

#include <algorithm>

#include "shoal/error.hpp"

namespace shoal::detail {
namespace {

// However large the job, farewells take no more descriptors than this.
constexpr std::size_t max_farewells_at_once = 64;
// For all but the data of completed calls. It allows for a lost SYN, which is resent after 1 s.
constexpr std::chrono::seconds short_wait(2);

}  // namespace

Departure::Departure(Switchboard& switchboard, std::span<const int> peers, Seconds timeout)
    : switchboard_(switchboard), timeout_(timeout) {
  for (const int peer : peers) {
    if (switchboard.has_ended(peer)) continue;
    Line* const line = switchboard.ready_line(peer, 0);
    if (line != nullptr) line->send({.kind = Frame::Kind::farewell});
    if (line == nullptr || line->has_backlog()) untold_.push_back(peer);
  }
  switchboard.mark_final_output();
}

bool Departure::advance_farewells(Clock::time_point now) {
  // If no host answers, this one is cut off.
  if (now - last_told_ > 2 * short_wait) untold_.clear();
  for (; !untold_.empty() && farewells_.size() < max_farewells_at_once; untold_.pop_back()) {
    Farewell& farewell = farewells_.emplace_back();
    farewell.is_served = false;
    farewell.deadline = now + short_wait;
    try {
      switchboard_.dial_farewell(farewell, untold_.back());
    } catch (const Error&) {
      // No descriptor is free, unless an earlier farewell gives one back.
      farewells_.pop_back();
      if (farewells_.empty()) untold_.clear();
      break;
    }
  }
  farewells_.remove_if([&](Farewell& farewell) {
    farewell.advance_handshake();
    // Nothing comes, but a read is what notices a refusal.
    std::byte unused{};
    const iovec room{&unused, 1};
    farewell.wire()->read({&room, 1});
    const bool done = !farewell.is_open() || (farewell.handshake->output().empty() &&
                                              farewell.wire()->unacknowledged() == 0);
    if (done) last_told_ = now;
    return done || now > farewell.deadline;
  });
  return !farewells_.empty() || !untold_.empty();
}

// The kernel would deliver the rest by itself, but it gives up on a stopped peer after some
// minutes, and a container's network ends with its processes.
bool Departure::advance() {
  const Clock::time_point now = Clock::now();
  try {
    if (now >= next_pulse_) {
      next_pulse_ = now + pulse_period;
      switchboard_.check_pulses(now);
    }
    switchboard_.pump_all();
  } catch (const Error&) {
    // A caller that cannot be accepted must not cost the others their data.
  }
  const bool is_telling = advance_farewells(now);
  const Switchboard::Undelivered left = switchboard_.undelivered();
  if (left.promised < least_.promised || left.all < least_.all) last_progress_ = now;
  least_ = {std::min(least_.promised, left.promised), std::min(least_.all, left.all)};
  return is_telling ||
         (left.all != 0 && now - last_progress_ < (left.promised != 0 ? timeout_ : short_wait));
}

}  // namespace shoal::detail
