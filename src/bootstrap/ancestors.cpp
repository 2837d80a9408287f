#include "bootstrap/ancestors.hpp"

#include <algorithm>
#include <fstream>
#include <sstream>

#include "base/process.hpp"

namespace shoal::detail {
namespace {

constexpr std::size_t max_ancestors = 64;

// Empty if it cannot be read.
std::string read_proc_file(const std::string& process, const char* name) {
  std::ostringstream text;
  text << std::ifstream("/proc/" + process + "/" + name).rdbuf();
  return text.str();
}

std::string parent_of(const std::string& process) {
  const std::string stat = read_proc_file(process, "stat");
  // The name, in brackets, may hold any character.
  std::istringstream rest(stat.substr(stat.rfind(')') + 1));
  std::string state;
  std::string parent = "0";
  rest >> state >> parent;
  return parent;
}

}  // namespace

Ancestors::Ancestors() {
  for (std::string process = "self"; process != "0" && environments_.size() < max_ancestors;
       process = parent_of(process)) {
    environments_.push_back('\0' + read_proc_file(process, "environ"));
  }
}

int Ancestors::sharing(const std::vector<const char*>& variables) const {
  const auto differs = [&](const std::string& entries) {
    return std::any_of(variables.begin(), variables.end(), [&](const char* name) {
      const auto value = name != nullptr ? environment(name) : std::nullopt;
      return value && entries.find('\0' + std::string(name) + '=' + *value + '\0') == entries.npos;
    });
  };
  return static_cast<int>(std::find_if(environments_.begin(), environments_.end(), differs) -
                          environments_.begin());
}

}  // namespace shoal::detail
