#include "run/environment.hpp"

#include <netinet/in.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>

#include "errors.hpp"

namespace shoal::cli {
namespace {

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

void set(const char* name, const std::string& value) {
  checked(setenv(name, value.c_str(), 1), "set a variable");
}

// The launcher also sets `copy`, so that a nested launcher can tell the outer job's value from one
// that the user set.
struct JobVariable {
  bool set_by_user() const { return !variable(name).empty() && variable(name) != variable(copy); }
  void publish(const std::string& value) const {
    set(name, value);
    set(copy, value);
  }

  const char* name;
  const char* copy;
};
constexpr JobVariable token{"SHOAL_TOKEN", "SHOAL_RUN_TOKEN"};
constexpr JobVariable port{"MASTER_PORT", "SHOAL_RUN_PORT"};

std::string random_token() {
  std::array<std::uint64_t, 2> bits{};
  checked(getentropy(bits.data(), sizeof bits), "make a random token");
  return fmt::format("{:016x}{:016x}", bits[0], bits[1]);
}

int free_port() {
  const Descriptor probe(checked(socket(AF_INET, SOCK_STREAM, 0), "open a socket"));
  // Any address, since that is where rank 0 may listen. Nothing can connect to the probe.
  sockaddr_in address{};
  address.sin_family = AF_INET;
  socklen_t size = sizeof address;
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  checked(bind(probe.get(), generic, size), "find a free MASTER_PORT");
  checked(getsockname(probe.get(), generic, &size), "find a free MASTER_PORT");
  return ntohs(address.sin_port);
}

// Rank 0 must be able to bind the port itself, so this binds an abstract socket named after it.
Descriptor reserve_port(int number) {
  Descriptor holder(checked(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), "open a socket"));
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  const std::string name = fmt::format("shoal-port-{}", number);
  name.copy(address.sun_path + 1, name.size());
  const bool won = bind(holder.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) == 0;
  return won ? std::move(holder) : Descriptor();
}

// In a build tree or an editable install, the file npu.link names the checkout's folder.
std::string npu_folder() {
  const auto prefix = std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path();
  std::ifstream link(prefix / "npu.link");
  std::string linked;
  return std::getline(link, linked) ? linked : (prefix / "npu").string();
}

}  // namespace

Descriptor export_job(int ranks) {
  set("WORLD_SIZE", std::to_string(ranks));
  set("LOCAL_WORLD_SIZE", std::to_string(ranks));
  if (variable("MASTER_ADDR").empty()) set("MASTER_ADDR", "127.0.0.1");
  token.publish(token.set_by_user() ? variable(token.name) : random_token());
  if (port.set_by_user()) {
    port.publish(variable(port.name));
    return {};
  }
  for (int attempt = 0; attempt < 100; ++attempt) {
    const int number = free_port();
    if (Descriptor reservation = reserve_port(number)) {
      port.publish(std::to_string(number));
      return reservation;
    }
  }
  throw Error(ErrorCode::system, "cannot claim a free port. Set MASTER_PORT to one.");
}

void export_rank(int rank) {
  set("RANK", std::to_string(rank));
  set("LOCAL_RANK", std::to_string(rank));
}

void export_npu_path() {
  const std::string folder = npu_folder();
  if (!std::filesystem::is_directory(folder + "/torch_npu")) {
    throw Error(ErrorCode::system,
                fmt::format("--npu: {} has no torch_npu. Install Shoal again.", folder));
  }
  if (folder.find(':') != std::string::npos) {
    refuse("--npu: PYTHONPATH cannot hold {}, since it has a colon.", folder);
  }
  const std::string others = variable("PYTHONPATH");
  set("PYTHONPATH", others.empty() ? folder : folder + ":" + others);
}

}  // namespace shoal::cli
