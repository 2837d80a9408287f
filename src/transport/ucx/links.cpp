#include "transport/ucx/links.hpp"

#include <sys/epoll.h>

#include <algorithm>

#include "base/fail.hpp"
#include "base/log.hpp"
#include "base/process.hpp"
#include "base/wire.hpp"

namespace shoal::detail::ucx {
namespace {

// An endpoint also fails when its peer ends or restarts, which the control plane soon reports. The
// wait for that is counted in periods, since this process may be stopped meanwhile.
constexpr std::chrono::milliseconds grace_period(200);
constexpr int grace_periods = 3;
// A link that has worked is replaced when it fails. If it fails again this soon, the peer is given
// up.
constexpr std::chrono::seconds least_repair_interval(30);
// UCX does not promise that closing an endpoint ends all of its requests.
constexpr std::chrono::milliseconds longest_close(250);
// A rank that cannot replace its worker tries again, and finally gives its peers up.
constexpr std::chrono::milliseconds start_period(100);
constexpr std::chrono::seconds longest_start(5);

}  // namespace

Links::Links(int rank, ControlPlane& control, LinkHandler& handler, int events)
    : rank_(rank), control_(control), handler_(handler), events_(events), cookie_(random_word()) {
  start_worker();
}

void Links::start_worker() {
  // Reserve now, so that `restart` cannot throw.
  parked_.reserve(parked_.size() + 1);
  auto worker = std::make_unique<Worker>(
      *context_, [this](const Header& header, Payload data) { return on_message(header, data); });
  epoll_event event{EPOLLIN, {}};
  if (epoll_ctl(events_, EPOLL_CTL_ADD, worker->events(), &event) != 0) fail_system("watch UCX");
  worker_ = std::move(worker);
  for (const auto& [peer, link] : links_) attend_to(peer);
}

// No call fails for this, since the usual cause is a link that is down, which has its own error.
bool Links::try_to_start_worker() {
  const Clock::time_point now = Clock::now();
  if (now < next_start_) return false;
  try {
    start_worker();
    return true;
  } catch (const Error& error) {
    next_start_ = now + start_period;
    if (now - parked_at_ < longest_start) return false;
    for (auto& [peer, link] : links_) {
      if (!link.is_open()) continue;
      if (!std::exchange(has_warned_, true)) warn(error.what());
      reject(peer);
    }
    return false;
  }
}

void Links::attend_to(int peer) {
  if (std::ranges::find(unsettled_, peer) == unsettled_.end()) unsettled_.push_back(peer);
}

std::optional<Header> Links::connect(int peer) {
  Link& link = links_[peer];
  if (!std::exchange(link.is_wanted, true)) {
    attend_to(peer);
    has_new_link_ = true;
  }
  if (!link.is_open() || link.stage != Stage::greeting || !link.is_greeted) return std::nullopt;
  return header_for(link);
}

Header Links::header_for(const Link& link) const {
  return {.cookie = link.theirs.cookie, .epoch = epoch_, .source = rank_};
}

bool Links::has_ended(int peer) const {
  const auto found = links_.find(peer);
  return found != links_.end() && found->second.has_ended;
}

bool Links::is_closing() const {
  return std::ranges::any_of(unsettled_, [&](int peer) { return links_.at(peer).is_closing; });
}

bool Links::on_message(const Header& header, Payload payload) {
  const auto found = links_.find(header.source);
  if (header.cookie != cookie_ || found == links_.end()) return false;
  Link& link = found->second;
  if (!link.is_open() || header.epoch != link.theirs.epoch) return false;
  link.is_greeted = true;
  has_changed_ = true;
  return handler_.on_message(header, payload);
}

void Links::close(int peer, Link& link) {
  attend_to(peer);
  // Without a worker, `restart` has done the rest.
  if (!worker_ || std::exchange(link.is_closing, true)) return;
  link.closed_at = Clock::now();
  handler_.on_closing(peer, worker_.get());
  link.is_greeted ? worker_->disconnect(peer) : worker_->abandon(peer);
}

void Links::on_blob(int peer, std::string_view blob) {
  if (blob.size() < sizeof(Offer)) return reject(peer);
  const auto offer = from_bytes<Offer>(blob);
  Link& link = links_[peer];
  if (link.has_ended) return;
  has_changed_ = true;
  if (offer.epoch == leaving) {
    link.has_ended = true;
    return close(peer, link);
  }
  if (offer.epoch != link.theirs.epoch) {
    close(peer, link);
    link.has_failed = false;
    link.address = blob.substr(sizeof offer);
  }
  link.theirs = offer;
  attend_to(peer);
}

void Links::on_peer_ended(int peer) {
  Link& link = links_[peer];
  if (std::exchange(link.has_ended, true)) return;
  has_changed_ = true;
  // A process that dies while it writes to the worker's shared-memory queue blocks that for good.
  if (link.ours.epoch == epoch_) restart();
  close(peer, link);
}

void Links::reject(int peer) {
  Link& link = links_[peer];
  link.has_failed = true;
  link.may_repair = false;
  control_.report_unreachable(peer);
}

void Links::handle_failure(int peer, Link& link) {
  const Clock::time_point now = Clock::now();
  if (now - link.closed_at < grace_period) return;
  link.closed_at = now;
  if (++link.periods_failed != grace_periods) return;
  if (link.may_repair) {
    link.repaired_at = now;
    must_restart_ = true;
  } else {
    control_.report_unreachable(peer);
  }
}

bool Links::tend(int peer, Link& link) {
  if (link.is_closing) {
    if (worker_->has_operations(peer)) {
      must_restart_ |= Clock::now() - link.closed_at > longest_close;
      return false;
    }
    link.reset();
    has_changed_ = true;
    handler_.on_closed(peer);
  }
  if (link.has_ended) return true;
  if (link.has_failed) {
    handle_failure(peer, link);
    return false;
  }
  const bool is_answered = link.theirs.answered == epoch_;
  const bool is_peer_connected = is_answered && link.theirs.is_connected != 0;
  if (link.stage == Stage::idle && is_answered && (link.is_wanted || is_peer_connected)) {
    link.stage = Stage::connecting;
    worker_->connect(peer, link.address);
  }
  const Offer offer{epoch_, link.theirs.epoch, cookie_, link.stage >= Stage::connected ? 1U : 0U};
  // Each epoch that a stopped peer is told of would keep another parked worker.
  const bool awaits_answer =
      link.theirs.answered < link.ours.epoch && link.ours.answered == offer.answered;
  if (bytes_in(offer) != bytes_in(link.ours) && !awaits_answer) {
    const std::string blob = std::string(bytes_in(offer)) + worker_->address();
    control_.send_blob(peer, std::as_bytes(std::span(blob)));
    link.ours = offer;
  }
  if (link.stage == Stage::connected && is_peer_connected) {
    link.stage = Stage::greeting;
    worker_->greet(peer, header_for(link));
  }
  return true;
}

// A peer maps a worker's shared memory through this process's descriptors, on first need. So a
// worker must keep its descriptors until no peer will use its address.
bool Links::is_known_to_a_peer(std::uint64_t epoch) const {
  return std::ranges::any_of(links_, [&](const auto& each) {
    const Link& link = each.second;
    return !link.has_ended && link.theirs.answered <= epoch && epoch <= link.ours.epoch;
  });
}

bool Links::maintain() {
  has_new_link_ = false;
  if (worker_ && (must_restart_ || worker_->has_lost_input())) restart();
  std::erase_if(parked_, [&](const ParkedWorker& each) { return !is_known_to_a_peer(each.epoch); });
  if (!worker_ && !try_to_start_worker()) return std::exchange(has_changed_, false);
  const auto fail_link = [&](int peer, Link& link) {
    if (!link.is_open()) return;
    link.has_failed = true;
    link.periods_failed = 0;
    link.may_repair = link.is_greeted && !(link.repaired_at > Clock::now() - least_repair_interval);
    close(peer, link);
  };
  for (; worker_->finished() != nullptr; worker_->pop_finished()) {
    const Operation& operation = *worker_->finished();
    if (operation.endpoint->abandoned_at) continue;
    Link& link = links_.at(operation.peer);
    if (operation.has_failed) fail_link(operation.peer, link);
    if (!link.is_open()) continue;
    if (operation.kind == Operation::Kind::connect) {
      link.stage = Stage::connected;
      attend_to(operation.peer);
    }
    handler_.on_finished(operation);
    has_changed_ |= operation.header.is_rendezvous();
  }
  for (const int peer : worker_->take_failed_peers()) fail_link(peer, links_.at(peer));
  for (std::size_t index = unsettled_.size(); index-- != 0;) {
    if (!tend(unsettled_[index], links_.at(unsettled_[index]))) continue;
    unsettled_[index] = unsettled_.back();
    unsettled_.pop_back();
  }
  return std::exchange(has_changed_, false);
}

void Links::restart() noexcept {
  if (!worker_) return;
  epoll_ctl(events_, EPOLL_CTL_DEL, worker_->events(), nullptr);
  worker_->park();
  parked_.push_back({epoch_++, std::move(worker_)});
  parked_at_ = Clock::now();
  must_restart_ = false;
  has_changed_ = true;
  for (auto& [peer, link] : links_) {
    link.reset();
    link.has_failed = false;
    handler_.on_closing(peer, nullptr);
    handler_.on_closed(peer);
  }
}

void Links::leave() noexcept {
  if (std::exchange(has_left_, true)) return;
  restart();
  const Offer notice{.epoch = leaving};
  for (auto& [peer, link] : links_) {
    if (std::exchange(link.has_ended, true) || link.ours.epoch == 0) continue;
    try {
      control_.send_blob(peer, std::as_bytes(std::span(&notice, 1)));
    } catch (const std::exception&) {
      // The peer learns of this rank's end from the control plane.
    }
  }
}

void Links::stop() noexcept {
  leave();
  parked_.clear();
  context_.reset();
}

}  // namespace shoal::detail::ucx
