#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "bootstrap/meeting.hpp"
#include "engine/context.hpp"

namespace shoal::detail {

// What the ranks of a job that spans hosts tell each other, and what follows from it.
class Roster {
 public:
  Roster(const Settings& settings, int rank) : settings_(settings), rank_(rank) {}

  // Opens this rank's listeners. The arguments are as in `Meeting`.
  std::string make_card(const Endpoint& proven, bool with_host);
  void read_cards(const std::vector<std::string>& texts, const Mac& job_key);
  bool is_read() const { return !cards_.empty(); }

  int networks() const;
  // For the ranks that can share memory with this one.
  Meeting meeting_of_neighbours() const;
  // Once the context's segment has all its ranks.
  void place(Context& context);

 private:
  struct Card {
    std::uint64_t locality;  // Ranks with the same one share memory.
    std::uint64_t kernel;
    std::array<std::uint64_t, 4> cores;  // The affinity, folded.
    double quota;
    std::uint64_t quota_group;
    std::array<double, max_networks> rates;
    std::array<Endpoint, max_networks> addresses;
    std::uint8_t networks;
    Transport transport;
    bool measures;
    std::uint8_t unused;
  };
  static Cores cores_of(const Card& card);

  const Settings& settings_;
  int rank_;
  std::unique_ptr<NetBackend> backend_;
  std::vector<Card> cards_;
  Mac job_key_{};
};

}  // namespace shoal::detail
