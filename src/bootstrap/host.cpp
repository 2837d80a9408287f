#include "bootstrap/host.hpp"

#include <sys/socket.h>

#include <algorithm>
#include <list>
#include <set>

#include "base/fail.hpp"
#include "base/names.hpp"
#include "base/process.hpp"
#include "bootstrap/interfaces.hpp"

namespace shoal::detail {
namespace {

using namespace std::chrono_literals;
using Kind = Packet::Kind;

// Beyond these, the oldest that has said nothing is dropped. A true rank then comes again.
constexpr std::size_t most_strangers = 32;
// How long the host of a failed start stays to tell latecomers, who would otherwise wait in vain.
constexpr auto lingering = 1s;
constexpr auto knocking_period = 500ms;

class Host {
 public:
  Host(const Meeting& meeting, const std::string& token, Socket listener,
       Clock::time_point deadline)
      : meeting_(meeting),
        token_(token),
        listener_(std::move(listener)),
        deadline_(deadline),
        expected_(meeting.size),
        has_come_(meeting.size),
        is_ready_(meeting.size) {
    fill_random(std::as_writable_bytes(std::span(nonce_)));
  }

  // Forked processes may hold copies of the door.
  ~Host() { close_door(); }

  std::vector<Descriptor> gather() {
    try {
      if (meeting_.open_door) door_ = meeting_.open_door();
      job_file_ = meeting_.make_job_file();
      has_come_[meeting_.rank] = true;
      admit(meeting_.rank, meeting_.enter(job_file_.duplicate()));
      serve_until_all_are_ready();
      const auto outsider = std::find_if(guests_.begin(), guests_.end(),
                                         [](const Guest& each) { return each.socket.is_remote(); });
      if (outsider != guests_.end()) {
        collect_cards(outsider->socket.own_address());
      } else if (meeting_.needs_cards) {
        collect_cards(Endpoint::loopback());
      }
    } catch (const Error& error) {
      turn_everybody_away(error);
      throw;
    }
    // First, so that a rank which goes on to start another job with this token does not find us.
    listener_.reset();
    close_door();
    for (const Guest& guest : guests_) start(guest);
    if (!cards_.empty()) meeting_.read_cards(cards_);
    return std::move(files_);
  }

 private:
  struct Guest {
    Socket socket;
    int rank;
  };

  void close_door() {
    if (door_) shutdown(door_.get(), SHUT_RDWR);
    door_ = {};
  }

  void serve_until_all_are_ready() {
    while (ready_count_ < meeting_.size) {
      if (Clock::now() >= deadline_) time_out(fmt::format("{:g}", meeting_.timeout.count()));
      look_for_rival();
      serve();
    }
  }

  // If the guests are sent to another address, a second rank 0 may be waiting there. The address
  // may also be translated into ours, and then the nonce shows that the visitor is ourselves.
  void look_for_rival() {
    if (rival_) {
      const auto [closed, packet, files] = rival_->receive();
      if (packet && packet->kind == Kind::refusal) throw Error(packet->code, packet->text);
      if (closed) rival_.reset();
    }
    if (Clock::now() < next_knock_) return;
    if (!named_door_ && meeting_.may_be_here) named_door_ = meeting_.find_door();
    const auto is_ours = [](const Endpoint& each) {
      return each.is_loopback() || is_own_address(each);
    };
    if (!rival_ && named_door_ && std::none_of(named_door_->begin(), named_door_->end(), is_ours)) {
      rival_ = Socket::dial(*named_door_, /*route_is_optional=*/true, 100ms);
      const Packet claim{.kind = Kind::rival,
                         .rank = meeting_.rank,
                         .size = meeting_.size,
                         .text = nonce_ + token_};
      if (rival_) rival_->send(claim, deadline_);
    }
    next_knock_ = deadline_after(knocking_period);
  }

  bool is_of_this_job(const Packet& first) const {
    if (first.kind == Kind::hello) return first.text == token_;
    return first.kind == Kind::rival && first.text.size() == nonce_.size() + token_.size() &&
           first.text.ends_with(token_) && !first.text.starts_with(nonce_);
  }

  void collect_cards(Endpoint proven) {
    const std::string text(reinterpret_cast<const char*>(&proven), sizeof proven);
    for (const Guest& guest : guests_)
      guest.socket.send({.kind = Kind::card_wanted, .text = text}, deadline_);
    cards_.resize(meeting_.size);
    cards_[meeting_.rank] = meeting_.make_card(proven, true);
    ready_count_ = 1;
    for (const Guest& guest : guests_) is_ready_[guest.rank] = false;
    serve_until_all_are_ready();
  }

  void serve() {
    std::vector<pollfd> sockets{listener_->readable(), {door_.get(), POLLIN, 0}};
    for (const Guest& guest : guests_) sockets.push_back(guest.socket.readable());
    for (const Socket& stranger : strangers_) sockets.push_back(stranger.readable());
    if (rival_) sockets.push_back(rival_->readable());
    wait_for_any(sockets, std::min(deadline_, next_knock_));
    auto polled = sockets.begin() + 2;
    for (const Guest& guest : guests_) {
      if ((polled++)->revents != 0) hear(guest);
    }
    for (auto stranger = strangers_.begin(); stranger != strangers_.end();) {
      const auto current = stranger++;
      if ((polled++)->revents != 0) examine(current);
    }
    if (auto socket = listener_->accept(); socket && socket->peer_is_this_user()) {
      strangers_.push_back(std::move(*socket));
    }
    if (auto socket = (sockets[1].revents & POLLIN) != 0 ? Socket::answer(door_) : std::nullopt) {
      strangers_.push_back(std::move(*socket));
    }
    // A door that an earlier job has shut.
    if ((sockets[1].revents & POLLHUP) != 0) door_ = {};
    while (strangers_.size() > most_strangers) strangers_.pop_front();
  }

  void examine(std::list<Socket>::iterator stranger) {
    auto [closed, hello, files] = stranger->receive();
    if (!closed && !hello) return;
    Socket socket = std::move(*stranger);
    strangers_.erase(stranger);
    if (closed || !is_of_this_job(*hello)) return;
    ++arrivals_;
    if (!door_ && !files.empty()) door_ = std::move(files.front());
    expected_ = std::max(expected_, hello->size);
    if (refusal_) return static_cast<void>(socket.send(*refusal_, deadline_));
    guests_.push_back({std::move(socket), hello->rank});
    check(*hello);
    has_come_[hello->rank] = true;
    guests_.back().socket.send(
        {.kind = Kind::welcome, .rank = meeting_.rank, .size = meeting_.size}, deadline_,
        {&job_file_, guests_.back().socket.is_remote() ? 0U : 1U});
  }

  void check(const Packet& hello) const {
    if (hello.version != wire_version) {
      fail(ErrorCode::mismatch,
           "init: rank {} speaks protocol {}, but rank {} speaks {}. Every rank needs the same "
           "version of Shoal.",
           hello.rank, hello.version, meeting_.rank, wire_version);
    }
    if (hello.size != meeting_.size) {
      fail(ErrorCode::mismatch, "init: rank {} has world size {}, but rank {} has world size {}.",
           hello.rank, hello.size, meeting_.rank, meeting_.size);
    }
    if (has_come_[hello.rank]) {
      fail(ErrorCode::mismatch,
           "init: duplicate rank: two processes or threads claim to be rank {}. Each needs a rank "
           "of its own, and each job a token of its own.",
           hello.rank);
    }
  }

  void hear(const Guest& guest) {
    auto [closed, packet, files] = guest.socket.receive();
    if (closed)
      fail(ErrorCode::peer_died, "init: rank {} died or failed while the job was starting.",
           guest.rank);
    if (!packet) return;
    if (packet->kind == Kind::give_up) time_out(packet->text);
    if (is_ready_[guest.rank]) return;
    if (packet->kind == Kind::ready && cards_.empty() &&
        files.size() == (guest.socket.is_remote() ? 0 : 1)) {
      admit(guest.rank, files.empty() ? Descriptor() : std::move(files.front()));
    } else if (packet->kind == Kind::card && !cards_.empty() &&
               packet->text.size() == cards_[meeting_.rank].size()) {
      cards_[guest.rank] = packet->text;
      admit(guest.rank, {});
    }
  }

  void admit(int rank, Descriptor file) {
    is_ready_[rank] = true;
    ++ready_count_;
    if (file && inodes_.insert(file.inode()).second) files_.push_back(std::move(file));
  }

  // A guest that has died by now is noticed by the first call that needs it.
  void start(const Guest& guest) const {
    const Clock::time_point deadline = deadline_after(meeting_.timeout);
    for (auto card = cards_.begin(); card != cards_.end();) {
      std::string some;
      while (card != cards_.end() && some.size() + card->size() <= Packet::longest_text)
        some += *card++;
      if (!guest.socket.send({.kind = Kind::cards, .text = some}, deadline)) return;
    }
    for (std::span rest(files_); !rest.empty() && !guest.socket.is_remote();) {
      const auto some = rest.first(std::min(rest.size(), Socket::most_files));
      if (!guest.socket.send({.kind = Kind::files}, deadline, some)) return;
      rest = rest.subspan(some.size());
    }
    guest.socket.send({.kind = Kind::start}, deadline);
  }

  [[noreturn]] void time_out(const std::string& seconds) const {
    std::vector<int> missing;
    for (int rank = 0; rank < meeting_.size; ++rank) {
      if (!is_ready_[rank]) missing.push_back(rank);
    }
    fail(ErrorCode::timeout,
         "init: timed out after {} s: {} {} of {} never joined. Every rank needs the same token, "
         "and a way to this host.",
         seconds, missing.size() == 1 ? "rank" : "ranks", ranges_of(missing), meeting_.size);
  }

  void turn_everybody_away(const Error& error) {
    refusal_ = {.kind = Kind::refusal, .code = error.code(), .text = error.what()};
    if (error.code() == ErrorCode::system) {
      refusal_->text = fmt::format("init: rank {} failed: {}", meeting_.rank, error.what());
    }
    next_knock_ = deadline_ = deadline_after(lingering);
    rival_.reset();
    for (const Guest& guest : guests_) guest.socket.send(*refusal_, deadline_);
    guests_.clear();
    while (error.code() != ErrorCode::timeout && arrivals_ < expected_ &&
           Clock::now() < deadline_) {
      serve();
    }
  }

  const Meeting& meeting_;
  const std::string& token_;
  std::optional<Socket> listener_;
  Clock::time_point deadline_;
  Descriptor door_;
  Descriptor job_file_;
  std::vector<std::string> cards_;
  std::list<Socket> strangers_;
  std::vector<Guest> guests_;
  int arrivals_ = 1;
  int expected_;
  int ready_count_ = 0;
  std::vector<bool> has_come_;
  std::vector<bool> is_ready_;
  std::set<std::uint64_t> inodes_;
  std::vector<Descriptor> files_;
  std::optional<Packet> refusal_;
  std::string nonce_ = std::string(16, '\0');
  std::optional<std::vector<Endpoint>> named_door_;
  std::optional<Socket> rival_;
  Clock::time_point next_knock_ = deadline_after(knocking_period);
};

}  // namespace

std::vector<Descriptor> host(const Meeting& meeting, const std::string& token, Socket listener,
                             Clock::time_point deadline) {
  return Host(meeting, token, std::move(listener), deadline).gather();
}

}  // namespace shoal::detail
