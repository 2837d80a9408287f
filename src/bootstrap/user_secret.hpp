// The user secret: a file that authenticates a user's ranks to other hosts, in jobs with no token.
#pragma once

#include <string>

namespace shoal::detail {

// Creates the file if there is none, and never replaces one. Throws if it cannot be made or used.
std::string user_secret();

// SHOAL_TOKEN, or else the user secret. Throws if the token is short enough to guess.
std::string encryption_secret();

}  // namespace shoal::detail
