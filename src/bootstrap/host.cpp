#include "bootstrap/host.hpp"

#include <algorithm>
#include <set>

#include "base/fail.hpp"
#include "base/mapping.hpp"
#include "base/text.hpp"
#include "bootstrap/acceptor.hpp"
#include "bootstrap/interfaces.hpp"

namespace shoal::detail {
namespace {

using namespace std::chrono_literals;
using Kind = Packet::Kind;

// How long the host of a failed start stays to tell latecomers, who would otherwise wait in vain.
constexpr auto lingering = 1s;
constexpr auto knocking_period = 500ms;
// How long a rank has to come after somebody else has claimed it with the wrong secret.
constexpr auto time_after_denial = 5s;

std::string ranks_named(const std::vector<int>& ranks) {
  return fmt::format("{} {}", ranks.size() == 1 ? "rank" : "ranks", ranges_of(ranks));
}

class Host {
 public:
  Host(const Meeting& meeting, const Credentials& credentials, Socket listener,
       Clock::time_point deadline)
      : meeting_(meeting),
        credentials_(credentials),
        acceptor_(credentials, std::move(listener), meeting.size),
        deadline_(deadline),
        expected_(meeting.size),
        has_come_(meeting.size),
        is_ready_(meeting.size) {}

  std::vector<Descriptor> gather() {
    try {
      job_file_ = meeting_.make_job_file();
      has_come_[meeting_.rank] = true;
      admit(meeting_.rank, meeting_.enter(duplicate(job_file_)));
      serve_until_all_are_ready();
      if (const std::vector<Endpoint> addresses = addresses_reached(); !addresses.empty()) {
        const Nonce salt = make_nonce();
        key_ = derive_job_key(credentials_.secret(true), salt);
        collect_cards(max_reachable(addresses).with_port(0), salt);
      } else if (meeting_.needs_cards) {
        key_ = make_nonce();
        collect_cards(Endpoint::loopback(), {});
      }
    } catch (const Error& error) {
      turn_everybody_away(error);
      throw;
    } catch (...) {
      for (const Guest& guest : guests_)
        guest.socket.send(interruption_of(meeting_.rank), Clock::now());
      throw;
    }
    // First, so that a rank which goes on to start another job with this token does not find us.
    acceptor_.close();
    for (const Guest& guest : guests_) start(guest);
    if (!cards_.empty()) meeting_.read_cards(cards_, key_);
    return std::move(files_);
  }

 private:
  // The packet that the host needs from every guest, before it goes on.
  enum class Stage : std::uint8_t { ready, probe, card };

  struct Guest {
    Socket socket;
    int rank;
  };
  struct Rival {
    Socket socket;
    ClientHandshake handshake;
  };

  void serve_until_all_are_ready() {
    while (ready_count_ < meeting_.size) {
      if (Clock::now() >= deadline_) time_out(fmt::format("{:g}", meeting_.timeout.count()));
      if (stage_ == Stage::ready) {
        if (meeting_.open_door) acceptor_.add_listeners(meeting_.open_door());
        check_denials();
      }
      look_for_rival();
      serve();
    }
  }

  // If the guests are sent to another address, a second rank 0 may be waiting there. The address
  // may also be translated into ours, and then the nonce shows that the visitor is ourselves.
  void look_for_rival() {
    if (rival_) hear_rival();
    if (Clock::now() < next_knock_) return;
    if (!named_door_ && meeting_.may_be_here) named_door_ = meeting_.find_door();
    if (!rival_ && named_door_ &&
        std::none_of(named_door_->begin(), named_door_->end(), is_in_this_host)) {
      if (auto socket = Socket::dial(*named_door_, /*route_is_optional=*/true, 100ms)) {
        const Packet claim{.kind = Kind::rival, .rank = meeting_.rank, .size = meeting_.size};
        rival_.emplace(Rival{std::move(*socket), {credentials_, /*remote=*/true, claim}});
        own_claims_.insert(rival_->handshake.hello().text);
        rival_->socket.send(rival_->handshake.hello(), deadline_);
      }
    }
    next_knock_ = deadline_after(knocking_period);
  }

  void hear_rival() {
    auto& [socket, handshake] = *rival_;
    const auto [closed, packet, files] = socket.receive();
    if (closed) return rival_.reset();
    if (!packet) return;
    if (handshake.state() == HandshakeState::accepted && packet->kind == Kind::refusal)
      throw Error(packet->code, packet->text);
    if (const auto reply = handshake.answer(*packet)) socket.send(*reply, deadline_);
  }

  // The distinct addresses of this host at which remote guests have arrived.
  std::vector<Endpoint> addresses_reached() const {
    std::vector<Endpoint> addresses;
    for (const Guest& guest : guests_) {
      if (!guest.socket.is_remote()) continue;
      const Endpoint address = guest.socket.own_address();
      if (std::find(addresses.begin(), addresses.end(), address) == addresses.end())
        addresses.push_back(address);
    }
    const auto is_loopback = [](const Endpoint& each) { return each.is_loopback(); };
    if (!std::all_of(addresses.begin(), addresses.end(), is_loopback))
      std::erase_if(addresses, is_loopback);
    return addresses;
  }

  // A guest may have come by a network that the others are not on, so all try each address.
  Endpoint max_reachable(const std::vector<Endpoint>& addresses) {
    if (addresses.size() == 1) return addresses.front();
    stage_ = Stage::probe;
    votes_.resize(std::min(addresses.size(), Packet::longest_text / sizeof(Endpoint)));
    std::string text;
    for (std::size_t i = 0; i < votes_.size(); ++i) text += bytes_in(addresses[i]);
    for (const Guest& guest : guests_) {
      if (guest.socket.is_remote()) ask(guest, {.kind = Kind::probe, .text = text});
    }
    serve_until_all_are_ready();
    return addresses[std::max_element(votes_.begin(), votes_.end()) - votes_.begin()];
  }

  void collect_cards(const Endpoint& proven, const Nonce& salt) {
    stage_ = Stage::card;
    for (const Guest& guest : guests_) {
      const CardRequest request{proven, guest.socket.is_remote() ? salt : key_};
      ask(guest, {.kind = Kind::card_wanted, .text = std::string(bytes_in(request))});
    }
    cards_.resize(meeting_.size);
    cards_[meeting_.rank] = meeting_.make_card(proven, true);
    serve_until_all_are_ready();
  }

  void ask(const Guest& guest, const Packet& question) {
    is_ready_[guest.rank] = false;
    --ready_count_;
    guest.socket.send(question, deadline_);
  }

  void serve() {
    std::vector<pollfd> sockets;
    acceptor_.watch(sockets);
    const std::size_t first_guest = sockets.size();
    for (const Guest& guest : guests_) sockets.push_back(guest.socket.readable());
    if (rival_) sockets.push_back(rival_->socket.readable());
    wait_for_any(sockets, std::min(deadline_, next_knock_));
    const std::size_t guests_polled = guests_.size();
    // All are listed before any is checked, so that all hear of a refusal.
    std::vector<Packet> hellos;
    for (auto& [socket, hello] : acceptor_.serve(std::span(sockets).first(first_guest))) {
      if (hello.kind == Kind::rival && own_claims_.contains(hello.text)) continue;
      ++arrivals_;
      expected_ = std::max(expected_, hello.size);
      if (refusal_) {
        socket.send(*refusal_, deadline_);
      } else {
        guests_.push_back({std::move(socket), hello.rank});
        hellos.push_back(std::move(hello));
      }
    }
    for (std::size_t i = 0; i < guests_polled; ++i) {
      if (sockets[first_guest + i].revents != 0) hear(guests_[i]);
    }
    for (std::size_t i = 0; i < hellos.size(); ++i) welcome(guests_[guests_polled + i], hellos[i]);
  }

  void welcome(const Guest& guest, const Packet& hello) {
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
    has_come_[hello.rank] = true;
    guest.socket.send({.kind = Kind::welcome, .rank = meeting_.rank, .size = meeting_.size},
                      deadline_, {&job_file_, guest.socket.is_remote() ? 0U : 1U});
  }

  void hear(const Guest& guest) {
    auto [closed, packet, files] = guest.socket.receive();
    if (closed)
      fail(ErrorCode::peer_died, "init: rank {} died or failed while the job was starting.",
           guest.rank);
    if (!packet) return;
    if (packet->kind == Kind::give_up) time_out(packet->text);
    if (packet->kind == Kind::refusal) throw Error(packet->code, packet->text);
    if (packet->kind == Kind::listeners) return acceptor_.add_listeners(std::move(files));
    if (is_ready_[guest.rank]) return;
    const std::string& text = packet->text;
    if (stage_ == Stage::ready && packet->kind == Kind::ready &&
        files.size() == (guest.socket.is_remote() ? 0 : 1)) {
      admit(guest.rank, files.empty() ? Descriptor() : std::move(files.front()));
    } else if (stage_ == Stage::probe && packet->kind == Kind::probe &&
               text.size() == votes_.size()) {
      for (std::size_t i = 0; i < text.size(); ++i) votes_[i] += text[i] == '1' ? 1 : 0;
      admit(guest.rank, {});
    } else if (stage_ == Stage::card && packet->kind == Kind::card &&
               text.size() == cards_[meeting_.rank].size()) {
      cards_[guest.rank] = text;
      admit(guest.rank, {});
    }
  }

  void admit(int rank, Descriptor file) {
    is_ready_[rank] = true;
    ++ready_count_;
    if (file && inodes_.insert(inode_of(file)).second) files_.push_back(std::move(file));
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
      const auto some = rest.first(std::min(rest.size(), Socket::max_files));
      if (!guest.socket.send({.kind = Kind::files}, deadline, some)) return;
      rest = rest.subspan(some.size());
    }
    guest.socket.send({.kind = Kind::start}, deadline);
  }

  // Empty unless a rank that is still missing was claimed with the wrong secret.
  std::string denials(std::vector<int>& ranks) const {
    for (const auto& [rank, time] : acceptor_.denied_ranks()) {
      if (!has_come_[rank]) ranks.push_back(rank);
    }
    if (ranks.empty()) return "";
    if (!acceptor_.secret_problem().empty()) return acceptor_.secret_problem();
    return fmt::format("init: {} and rank {} do not have the same secret. {}", ranks_named(ranks),
                       meeting_.rank, how_to_share_the_secret());
  }

  // A denied claim is unproven, so it ends the start only if it explains every missing rank.
  void check_denials() const {
    int denied = 0;
    for (const auto& [rank, time] : acceptor_.denied_ranks()) {
      if (!has_come_[rank] && Clock::now() >= time + time_after_denial) ++denied;
    }
    if (denied == 0 || ready_count_ + denied < meeting_.size) return;
    std::vector<int> ranks;
    throw Error(ErrorCode::mismatch, denials(ranks));
  }

  [[noreturn]] void time_out(const std::string& seconds) const {
    std::vector<int> missing;
    for (int rank = 0; rank < meeting_.size; ++rank) {
      if (!is_ready_[rank]) missing.push_back(rank);
    }
    std::vector<int> denied;
    const std::string cause = denials(denied);
    const std::string addresses = acceptor_.addresses();
    fail(ErrorCode::timeout,
         "init: timed out after {} s: {} of {} never joined. Every rank needs the same token and "
         "address, and a way to this host{}.{}",
         seconds, ranks_named(missing), meeting_.size,
         addresses.empty() ? "" : ", which listens at " + addresses,
         cause.empty() ? "" : "\n" + cause);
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
  const Credentials& credentials_;
  Acceptor acceptor_;
  Clock::time_point deadline_;
  Stage stage_ = Stage::ready;
  Descriptor job_file_;
  Mac key_{};
  std::vector<int> votes_;
  std::vector<std::string> cards_;
  std::vector<Guest> guests_;
  int arrivals_ = 1;
  int expected_;
  int ready_count_ = 0;
  std::vector<bool> has_come_;
  std::vector<bool> is_ready_;
  std::set<std::uint64_t> inodes_;
  std::vector<Descriptor> files_;
  std::optional<Packet> refusal_;
  std::set<std::string> own_claims_;
  std::optional<std::vector<Endpoint>> named_door_;
  std::optional<Rival> rival_;
  Clock::time_point next_knock_ = deadline_after(knocking_period);
};

}  // namespace

Packet interruption_of(int rank) {
  return {.kind = Kind::refusal,
          .code = ErrorCode::aborted,
          .text = fmt::format(
              "init: rank {} was interrupted by an exception while the job was starting.", rank)};
}

std::vector<Descriptor> host(const Meeting& meeting, const Credentials& credentials,
                             Socket listener, Clock::time_point deadline) {
  return Host(meeting, credentials, std::move(listener), deadline).gather();
}

}  // namespace shoal::detail
