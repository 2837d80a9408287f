#include "base/fail.hpp"

#include <cerrno>
#include <system_error>

#include "base/limits.hpp"

namespace shoal::detail {

void throw_error(ErrorCode code, fmt::string_view format, fmt::format_args args) {
  throw Error(code, fmt::vformat(format, args));
}

void fail_system(std::string_view action) {
  const int number = errno;
  const std::string limit = number == EMFILE   ? " Raise the limit with `ulimit -n`."
                            : number == ENOMEM ? describe_address_limits()
                                               : "";
  fail(ErrorCode::system, "cannot {}: {}{}{}", action, std::generic_category().message(number),
       limit.empty() ? "" : ".", limit);
}

}  // namespace shoal::detail
