// Synchronises test processes without the library, and observes them from outside it.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "shoal/init.hpp"

namespace shoal::test {

inline constexpr std::size_t kib = 1 << 10;
inline constexpr std::size_t mib = 1 << 20;

// Throws if a system call's result is negative.
int checked(long result, const char* what);

// Polls. The first returns false at the limit, and the second throws after a minute.
bool eventually(const std::function<bool()>& condition, std::chrono::duration<double> limit);
void await(const std::function<bool()>& condition);
void sleep_for(std::chrono::duration<double> time);

std::shared_ptr<void> map_across_fork(std::size_t bytes);
template <class T>
std::shared_ptr<T> make_shared_across_fork() {
  const std::shared_ptr<void> memory = map_across_fork(sizeof(T));
  return {memory, new (memory.get()) T{}};
}

// Counts the arrivals of threads, or of processes forked after it was made.
class Latch {
 public:
  void arrive() const;
  void wait(int arrivals = 1) const;
  int arrivals() const { return state_->arrivals; }
  double seconds_since_last_arrival() const;

 private:
  struct State {
    std::atomic<int> arrivals;
    std::atomic<std::chrono::steady_clock::time_point> last;
  };
  std::shared_ptr<State> state_ = make_shared_across_fork<State>();
};

// A folder that lasts as long as this object, and a store that keeps its keys there.
class Folder : public Store {
 public:
  Folder();
  ~Folder() override;

  std::string path(const std::string& name) const { return path_ + "/" + name; }
  void set(const std::string& key, const std::string& value) override;
  std::string get(const std::string& key) override;
  bool has(const std::string& key) const;

 private:
  std::string path_;
};

// Empty if the file cannot be read.
std::string read_file(const std::string& path);
bool write_file(const std::string& path, const std::string& text);
std::vector<std::string> list_folder(const std::string& path);
void set_variable(const char* name, int value);

// Whether the test was started with a setting that puts all ranks on the network.
bool over_network();
bool over_ucx();
// False if this process may not have mounts of its own.
bool unshare_mounts();
void set_limit(int resource, std::size_t value);

// A number from a file like /proc/meminfo, as it is written there.
std::size_t proc_field(const std::string& path, const std::string& name);
// What each descriptor of a process refers to.
std::vector<std::string> descriptors(pid_t pid);
// The memory that is in use in the library's shared files, each counted once.
std::size_t shared_bytes(const std::vector<pid_t>& pids);
std::size_t available_memory();
double cpu_seconds();

// A loopback port that is listened on as long as this object lasts, as torchrun's store does.
class Port {
 public:
  Port();
  Port(const Port&) = delete;
  Port& operator=(const Port&) = delete;
  ~Port();

  int number() const { return number_; }

 private:
  int socket_;
  int number_;
};

struct Outcome {
  int status;
  std::string output;  // Standard output and standard error.
};
// Stops the program after a minute.
Outcome run_program(const std::vector<std::string>& arguments);
bool on_path(const std::string& program);

}  // namespace shoal::test
