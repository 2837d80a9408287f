// The secret with which a user's ranks prove themselves to other hosts, where the job has no token.
#pragma once

#include <string>

namespace shoal::detail {

// As messages name the file.
inline constexpr const char* user_secret_file = "~/.shoal/secret";

// Makes the file if there is none, and never replaces one. Throws if it cannot be made or used.
std::string user_secret();

}  // namespace shoal::detail
