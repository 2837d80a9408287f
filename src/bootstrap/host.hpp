// The part of the rank that listens while a job starts, and the messages that both parts share.
#pragma once

#include <vector>

#include "bootstrap/meeting.hpp"
#include "bootstrap/socket.hpp"

namespace shoal::detail {

// The text of `card_wanted`.
struct CardRequest {
  Endpoint address;  // At which other hosts reach the meeting's host.
  // The job's key goes only over local sockets. A remote rank derives it from this salt.
  Nonce key_or_salt{};
};

// What a rank tells the others when an exception that is not Shoal's ends its start.
Packet interruption_of(int rank);

// If it throws, the others that have come throw too.
std::vector<Descriptor> host(const Meeting& meeting, const Credentials& credentials,
                             Socket listener, Clock::time_point deadline);

}  // namespace shoal::detail
