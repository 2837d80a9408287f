// Meeting at a named address of rank 0, such as MASTER_ADDR.
#pragma once

#include <cstdint>
#include <string>

#include "bootstrap/launcher.hpp"
#include "bootstrap/meeting.hpp"
#include "settings/settings.hpp"

namespace shoal::detail {

// The same for all spellings of one address, in one host.
std::string canonical_address(const std::string& host);

// Has rank 0 host the meeting and listen at `host`, and the other ranks look for it there. The
// settings must outlive the meeting.
void meet_at_rank_0(Meeting& meeting, const Settings& settings, const std::string& host,
                    std::uint16_t port, Spread spread);

}  // namespace shoal::detail
