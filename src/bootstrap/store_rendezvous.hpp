// Starting through a framework's store. Rank 0 publishes a token with no address, which is all that
// ranks of its own host need. A rank in another host asks for one under a second key, and only then
// does rank 0 listen, and publish the token again.
#pragma once

#include <string>

#include "bootstrap/meeting.hpp"
#include "settings/settings.hpp"
#include "shoal/init.hpp"

namespace shoal::detail {

// The store and the settings must outlive the result.
Meeting meeting_by_store(Store& store, const std::string& key, const Settings& settings, int rank,
                         int size);

}  // namespace shoal::detail
