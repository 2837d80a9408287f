// Bootstraps through a configured address of rank 0, such as MASTER_ADDR.
#pragma once

#include <cstdint>
#include <string>

#include "bootstrap/bootstrap.hpp"
#include "bootstrap/launcher.hpp"
#include "settings/settings.hpp"

namespace shoal::detail {

// Maps all spellings of one address to the same text, as far as this host resolves them.
std::string canonical_address(const std::string& host);

// Makes rank 0 the server, listening at `host`, and has the other ranks look for it there.
// `settings` must outlive `bootstrap`.
void serve_at_master_address(Bootstrap& bootstrap, const Settings& settings,
                             const std::string& host, std::uint16_t port, HostCount host_count);

}  // namespace shoal::detail
