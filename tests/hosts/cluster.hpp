// Hosts as network namespaces, joined by a bridge for each network. The bridges are in a namespace
// of their own too, so no packet can leave, and all of it ends with the test's process.
#pragma once

#include <fcntl.h>
#include <sched.h>
#include <sys/mount.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <stdexcept>

#include "support/ranks.hpp"

namespace shoal::test {

// Each rank's host.
using Placement = std::vector<int>;

inline constexpr int master_port = 29500;

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

// Runs `ip` or `tc` with a command on each line, in the caller's namespace.
inline void configure(const std::string& tool, const std::string& lines) {
  FILE* pipe = popen((tool + " -batch -").c_str(), "we");
  checked(pipe == nullptr ? -1 : 0, "popen");
  std::fputs((lines + "\n").c_str(), pipe);
  if (pclose(pipe) != 0) throw std::runtime_error(tool + " refused:\n" + lines);
}

// The TCP ports that are listened on in the caller's namespace.
inline std::vector<int> listening_ports() {
  std::vector<int> ports;
  std::istringstream lines(read_file("/proc/thread-self/net/tcp") +
                           read_file("/proc/thread-self/net/tcp6"));
  for (std::string line; std::getline(lines, line);) {
    std::string slot;
    std::string local;
    std::string remote;
    std::string state;
    std::istringstream(line) >> slot >> local >> remote >> state;
    if (state == "0A") ports.push_back(std::stoi(local.substr(local.find(':') + 1), nullptr, 16));
  }
  return ports;
}

class Cluster {
 public:
  struct Spec {
    int hosts;
    int networks = 1;  // Network n is every host's "eth<n>".
    bool ipv6 = false;
  };

  // Runs `body` in a process of its own, which stays with the bridges.
  static void with(Spec spec, const std::function<void(const Cluster&)>& body) {
    // A job that spans hosts writes the user's secret under HOME.
    const Folder home;
    isolated([&] {
      setenv("HOME", home.path("").c_str(), 1);
      const char* path = std::getenv("PATH");
      setenv("PATH", text(path != nullptr ? path : "/usr/bin", ":/usr/sbin:/sbin").c_str(), 1);
      if (on_path("ip") && on_path("tc") && leave_the_machines_network())
        return body(Cluster(spec));
      const char* reason = "this needs ip, tc and the right to make network namespaces";
      if (std::getenv("CI") != nullptr) FAIL() << reason;
      GTEST_SKIP() << reason;
    });
  }

  std::string address(int host, int network = 0) const {
    return spec_.ipv6 ? text("fd00:", network + 1, "::", host + 1)
                      : text("10.0.", network, ".", host + 1);
  }
  // The bridge's end of a host's link.
  static std::string port(int host, int network = 0) { return text("h", host, "n", network); }

  // Drops all packets on their way to a host, where no sender can see that, until `restore`.
  static void drop_towards(int host) {
    configure("tc", "qdisc add dev " + port(host) + " root pfifo limit 0");
  }
  static void restore(int host) { configure("tc", "qdisc del dev " + port(host) + " root"); }

  // For `nsenter --net`, while the cluster lasts.
  std::string path_of(int host) const { return text("/proc/", owner_, "/fd/", hosts_.at(host)); }

  void on_host(int host, const std::function<void()>& action) const {
    enter(hosts_.at(host));
    action();
    enter(bridges_);
  }

  // Starts a process for each rank in its host, with no more than the four usual variables.
  Job launch(const Placement& placement, const Job::Rank& body) const {
    return {static_cast<int>(placement.size()), [&](const Job::Self& self) {
              enter(hosts_.at(placement[self.rank]));
              if (over_ucx()) show_interfaces();
              set_variable("RANK", self.rank);
              set_variable("WORLD_SIZE", self.size);
              setenv("MASTER_ADDR", address(placement[0]).c_str(), 1);
              set_variable("MASTER_PORT", master_port);
              body(self);
            }};
  }
  void run(const Placement& placement, const Body& body, const Options& options = {}) const {
    launch(placement, [&](const Job::Self& /*self*/) { body(init(options)); }).finish();
  }

  // All that the hosts have sent on a network so far, with packet headers.
  double bytes_sent(int network = 0) const {
    const std::string table = read_file("/proc/thread-self/net/dev");
    double bytes = 0;
    for (int host = 0; host < spec_.hosts; ++host) {
      const std::string name = port(host, network) + ":";
      bytes += std::stod(table.substr(table.find(name) + name.size()));
    }
    return bytes;
  }

 private:
  explicit Cluster(Spec spec) : spec_(spec), bridges_(this_namespace()) {
    std::string bridges;
    for (int network = 0; network < spec.networks; ++network) {
      bridges += text("link add name br", network, " up type bridge mcast_snooping 0\n");
    }
    for (int host = 0; host < spec.hosts; ++host) {
      checked(unshare(CLONE_NEWNET), "unshare");
      hosts_.push_back(this_namespace());
      std::string links = "link set dev lo up\n";
      for (int network = 0; network < spec.networks; ++network) {
        // Linux takes a second to notice the carrier of a pair whose ends have the same index.
        links +=
            text("link add name eth", network, " index ", 100 + network, " type veth peer name ",
                 port(host, network), " netns /proc/", getpid(), "/fd/", bridges_, "\naddress add ",
                 address(host, network), spec.ipv6 ? "/64 nodad" : "/24", " dev eth", network,
                 "\nlink set dev eth", network, " up\n");
        bridges += text("link set dev ", port(host, network), " master br", network, " up\n");
      }
      if (spec.ipv6) links += "address del 127.0.0.1/8 dev lo\n";
      configure("ip", links);
    }
    enter(bridges_);
    configure("ip", bridges);
  }

  static bool leave_the_machines_network() {
    if (unshare(CLONE_NEWNET) == 0) return true;
    const std::string user = text("0 ", geteuid(), " 1");
    return unshare(CLONE_NEWUSER | CLONE_NEWNET) == 0 && write_file("/proc/self/uid_map", user);
  }
  // UCX finds interfaces in sysfs, which shows the namespace of the process that mounted it.
  static void show_interfaces() {
    checked(unshare_mounts() ? mount("none", "/sys", "sysfs", 0, nullptr) : -1, "mount sysfs");
  }
  static int this_namespace() {
    return checked(open("/proc/thread-self/ns/net", O_RDONLY | O_CLOEXEC), "open a namespace");
  }
  static void enter(int network) { checked(setns(network, CLONE_NEWNET), "setns"); }

  Spec spec_;
  pid_t owner_ = getpid();
  int bridges_;
  std::vector<int> hosts_;
};

// Every collective at a small size, and one that needs several messages.
inline void check_briefly(const Communicator& group) {
  sweep(group, {1000}, {.memory = Memory::mixed, .floats = Floats::exact});
  run_case(group, {.count = 100'003, .floats = Floats::exact});
}

}  // namespace shoal::test
