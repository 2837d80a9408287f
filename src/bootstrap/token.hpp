// A job's random token, as it travels in root info, a store or an all-gather.
#pragma once

#include <string>

#include "shoal/init.hpp"

namespace shoal::detail {

RootInfo make_token();
// Throws unless it came from `make_token` in this host. `source` says where we got it.
std::string read_token(const RootInfo& info, std::string_view source);

}  // namespace shoal::detail
