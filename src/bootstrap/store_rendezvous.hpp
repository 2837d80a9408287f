// Bootstraps through a framework's key-value store. Rank 0 publishes root info with no address,
// which is all that ranks of its own host need. A rank in another host asks for an address under a
// second key. Only then does rank 0 listen on TCP, and publish the root info again.
#pragma once

#include <string>

#include "bootstrap/bootstrap.hpp"
#include "settings/settings.hpp"
#include "shoal/init.hpp"

namespace shoal::detail {

// The store and the settings must outlive the result.
Bootstrap bootstrap_by_store(Store& store, const std::string& key, const Settings& settings,
                             int rank, int size);

}  // namespace shoal::detail
