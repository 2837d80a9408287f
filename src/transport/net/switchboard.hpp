// A rank's connections to other hosts, and what they tell of its peers' lives.
#pragma once

#include <array>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "transport/net/connection.hpp"
#include "transport/net/parcel.hpp"

namespace shoal::detail {

// Where each rank listens, on each network.
using Addresses = std::vector<std::array<Endpoint, most_networks>>;

// Connections are made on first need, and all groups share them. For one thread at a time.
class Switchboard final : private Connection::Listener {
 public:
  struct Line : Connection {
    using Connection::Connection;

    int peer = -1;  // Until an incoming one has shown the key.
    int path = 0;
    // Whatever is on its way in.
    Greeting greeting{};
    Teardown teardown;
    std::unique_ptr<Report> report;
    std::unique_ptr<Parcel> parcel;
  };

  // Gets the frames that concern groups, from peers that have shown the key.
  class Client {
   public:
    virtual std::byte* begin(Line& line, const Frame& frame) = 0;
    virtual void end(Line& line, const Frame& frame) = 0;

   protected:
    ~Client() = default;
  };

  Switchboard(std::unique_ptr<Carrier> carrier, int rank, Key key, Addresses addresses,
              Client& client);

  Carrier& carrier() const { return *carrier_; }
  // The line that both ends use for this path, or null for now.
  Line* route(int peer, int path);
  // For frames whose order does not matter. Null if the peer has gone.
  Line* any_line(int peer);
  bool is_connected(int peer) const { return peers_[peer].first != nullptr; }

  // Both move what they can, and say whether anything moved.
  bool pump(Line& line);
  bool pump_all();
  void check_pulses(Clock::time_point now);
  // Whether all that was sent has reached its host, leaving out peers never heard from if asked.
  bool has_delivered(bool known_peers_only);

  // Of a peer that has gone: when that was noticed.
  Clock::time_point ended_at(int peer) const { return peers_[peer].ended_at; }
  Life life_of(int peer, Clock::time_point now);
  std::string cause_of_death(int peer) const;

 private:
  struct Peer {
    std::array<Line*, most_paths> routes{};
    std::array<bool, most_paths> dialled{};
    Line* first = nullptr;
    bool heard = false;
    bool leaving = false;
    Wire::State ending = Wire::State::open;
    int ended_path = 0;
    Clock::time_point ended_at;
  };

  std::byte* begin(Connection& connection, const Frame& frame) override;
  void end(Connection& connection, const Frame& frame) override;
  void dial(int peer, int path);
  void admit(Line& line);
  void note_end(Line& line);

  std::unique_ptr<Carrier> carrier_;
  int rank_;
  Key key_;
  Addresses addresses_;
  Client& client_;
  std::vector<Peer> peers_;
  std::list<Line> strangers_;
  std::list<Line> lines_;  // They stay when they have closed, since others point at them.
  std::vector<Wire*> ready_;
};

}  // namespace shoal::detail
