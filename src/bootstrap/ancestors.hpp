// Which of two launchers is nested in the other, as the environments of this process's ancestors
// show it.
#pragma once

#include <string>
#include <vector>

namespace shoal::detail {

class Ancestors {
 public:
  // Reads this process, its parent and so on, as far as /proc shows them.
  Ancestors();

  // How many in that line began with these variables as they are now, before one did not. The
  // variables that were set last have the lowest count. Equal counts prove nothing.
  int sharing(const std::vector<const char*>& variables) const;

 private:
  std::vector<std::string> environments_;
};

}  // namespace shoal::detail
