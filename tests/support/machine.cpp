#include "support/machine.hpp"

#include <netinet/in.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <set>
#include <sstream>
#include <system_error>
#include <thread>

namespace shoal::test {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

std::string descriptor_folder(pid_t pid) { return "/proc/" + std::to_string(pid) + "/fd"; }

std::string link_target(const std::string& path) {
  std::error_code closed_meanwhile;
  return fs::read_symlink(path, closed_meanwhile);
}

std::string file_for(const std::string& key) {
  return std::to_string(std::hash<std::string>()(key));
}

bool transport_is(const std::string& name) {
  const char* transport = std::getenv("SHOAL_TRANSPORT");
  return transport != nullptr && transport == name;
}

}  // namespace

int checked(long result, const char* what) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), what);
  return static_cast<int>(result);
}

bool eventually(const std::function<bool()>& condition, Seconds limit) {
  for (const auto start = Clock::now(); !condition(); sleep_for(Seconds(200e-6))) {
    if (Clock::now() - start > limit) return false;
  }
  return true;
}

void await(const std::function<bool()>& condition) {
  if (!eventually(condition, Seconds(60))) throw std::runtime_error("the test waited in vain");
}

void sleep_for(Seconds time) { std::this_thread::sleep_for(time); }

std::shared_ptr<void> map_across_fork(std::size_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  checked(memory == MAP_FAILED ? -1 : 0, "mmap");
  return {memory, [bytes](void* mapped) { munmap(mapped, bytes); }};
}

void Latch::arrive() const {
  state_->last = Clock::now();
  ++state_->arrivals;
}

void Latch::wait(int arrivals) const {
  await([&] { return state_->arrivals >= arrivals; });
}

double Latch::seconds_since_last_arrival() const {
  return Seconds(Clock::now() - state_->last.load()).count();
}

Folder::Folder() : path_(fs::temp_directory_path() / "shoal-test-XXXXXX") {
  checked(mkdtemp(path_.data()) == nullptr ? -1 : 0, "mkdtemp");
}

Folder::~Folder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

void Folder::set(const std::string& key, const std::string& value) {
  const std::string draft = path("draft-" + std::to_string(gettid()));
  checked(write_file(draft, value) ? 0 : -1, "write a key");
  fs::rename(draft, path(file_for(key)));
}

std::string Folder::get(const std::string& key) {
  await([&] { return has(key); });
  return read_file(path(file_for(key)));
}

bool Folder::has(const std::string& key) const { return fs::exists(path(file_for(key))); }

std::string read_file(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

bool write_file(const std::string& path, const std::string& text) {
  return (std::ofstream(path) << text << std::flush).good();
}

std::vector<std::string> list_folder(const std::string& path) {
  std::vector<std::string> entries;
  for (const auto& entry : fs::directory_iterator(path)) entries.push_back(entry.path());
  return entries;
}

void set_variable(const char* name, int value) { setenv(name, std::to_string(value).c_str(), 1); }

bool over_network() { return transport_is("tcp") || over_ucx(); }

bool over_ucx() { return transport_is("ucx"); }

bool unshare_mounts() {
  return unshare(CLONE_NEWNS) == 0 &&
         mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0;
}

void set_limit(int resource, std::size_t value) {
  rlimit limit{};
  getrlimit(resource, &limit);
  limit.rlim_cur = value;
  checked(setrlimit(resource, &limit), "setrlimit");
}

std::size_t proc_field(const std::string& path, const std::string& name) {
  const std::string text = read_file(path);
  const std::size_t found = text.find(name + ":");
  if (found == std::string::npos) throw std::runtime_error("no " + name + " in " + path);
  return std::stoull(text.substr(found + name.size() + 1));
}

std::vector<std::string> descriptors(pid_t pid) {
  std::vector<std::string> entries = list_folder(descriptor_folder(pid));
  for (std::string& entry : entries) entry = link_target(entry);
  return entries;
}

std::size_t shared_bytes(const std::vector<pid_t>& pids) {
  std::set<ino_t> seen;
  std::size_t bytes = 0;
  for (const pid_t pid : pids) {
    for (const std::string& entry : list_folder(descriptor_folder(pid))) {
      struct stat status {};
      if (link_target(entry).starts_with("/memfd:shoal") && stat(entry.c_str(), &status) == 0 &&
          seen.insert(status.st_ino).second) {
        bytes += status.st_blocks * 512;
      }
    }
  }
  return bytes;
}

std::size_t available_memory() {
  std::size_t bytes = proc_field("/proc/meminfo", "MemAvailable") * kib;
  std::ifstream lines("/proc/self/cgroup");
  for (std::string number, controller, path; std::getline(lines, number, ':') &&
                                             std::getline(lines, controller, ':') &&
                                             std::getline(lines, path);) {
    const fs::path mount = fs::path("/sys/fs/cgroup") / controller;
    for (const fs::path& group : {mount, mount / fs::path(path).relative_path()}) {
      for (const char* name : {"memory.max", "memory.limit_in_bytes"}) {
        std::size_t limit = 0;
        if (std::ifstream(group / name) >> limit) bytes = std::min(bytes, limit);
      }
    }
  }
  return bytes;
}

double cpu_seconds() { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

Port::Port() : socket_(checked(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket")) {
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  socklen_t length = sizeof address;
  checked(bind(socket_, reinterpret_cast<sockaddr*>(&address), length), "bind");
  checked(listen(socket_, 1), "listen");
  checked(getsockname(socket_, reinterpret_cast<sockaddr*>(&address), &length), "getsockname");
  number_ = ntohs(address.sin_port);
}

Port::~Port() { close(socket_); }

Outcome run_program(const std::vector<std::string>& arguments) {
  std::string command = "timeout -k 5 60";
  for (const std::string& argument : arguments) {
    command += " '";
    for (const char letter : argument) command += letter == '\'' ? "'\\''" : std::string(1, letter);
    command += "'";
  }
  FILE* pipe = popen((command + " </dev/null 2>&1").c_str(), "re");
  checked(pipe == nullptr ? -1 : 0, "popen");
  std::string output;
  for (int letter = 0; (letter = std::fgetc(pipe)) != EOF;) output += static_cast<char>(letter);
  const int status = pclose(pipe);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status), output};
}

bool on_path(const std::string& program) {
  return run_program({"sh", "-c", "command -v " + program}).status == 0;
}

}  // namespace shoal::test
