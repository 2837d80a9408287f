#include "base/fail.hpp"

#include <cerrno>
#include <system_error>

namespace shoal::detail {

void throw_error(ErrorCode code, fmt::string_view format, fmt::format_args args) {
  throw Error(code, fmt::vformat(format, args));
}

void fail_system(std::string_view action) {
  const int number = errno;
  fail(ErrorCode::system, "cannot {}: {}{}", action, std::generic_category().message(number),
       number == EMFILE ? ". Raise the limit with `ulimit -n`." : "");
}

}  // namespace shoal::detail
