#include "support/ranks.hpp"

#include <fcntl.h>
#include <gtest/gtest-spi.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <string_view>
#include <thread>

namespace shoal::test {
namespace {

// Gives every test a clean environment and two limits. The library's own timeout comes first,
// because its message says where each rank is.
class Watchdog : public testing::EmptyTestEventListener {
  void OnTestStart(const testing::TestInfo& /*test*/) override {
    std::vector<std::string> inherited;
    for (char** entry = environ; *entry != nullptr; ++entry) {
      const std::string_view text = *entry;
      for (const char* prefix : {"SHOAL_", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE",
                                 "MASTER_", "SLURM_", "OMPI_", "PMI", "TORCHELASTIC_", "HCCL_"}) {
        if (text.starts_with(prefix)) inherited.emplace_back(text.substr(0, text.find('=')));
      }
    }
    for (const std::string& name : inherited) unsetenv(name.c_str());
    setenv("SHOAL_TIMEOUT", "30", 1);
    if (!transport_.empty()) setenv("SHOAL_TRANSPORT", transport_.c_str(), 1);
    if (!device_.empty()) setenv("SHOAL_DEVICE", device_.c_str(), 1);

    std::signal(SIGALRM, [](int) {
      constexpr std::string_view message = "The test hangs: the watchdog ends it.\n";
      _exit(write(STDERR_FILENO, message.data(), message.size()) < 0 ? 2 : 1);
    });
    alarm(240);
  }
  void OnTestEnd(const testing::TestInfo& /*test*/) override { alarm(0); }

  // The settings that are kept, so that any test can run over a network, and ACL's on a GPU.
  const std::string transport_ =
      std::getenv("SHOAL_TRANSPORT") != nullptr ? std::getenv("SHOAL_TRANSPORT") : "";
  const std::string device_ =
      std::getenv("SHOAL_DEVICE") != nullptr ? std::getenv("SHOAL_DEVICE") : "";
};

[[maybe_unused]] const bool watchdog_installed = [] {
  testing::UnitTest::GetInstance()->listeners().Append(new Watchdog);
  return true;
}();

// Writes each result at once, so that it outlives a process that is killed.
class Forwarder : public testing::ScopedFakeTestPartResultReporter {
 public:
  explicit Forwarder(int file)
      : ScopedFakeTestPartResultReporter(INTERCEPT_ALL_THREADS, nullptr), file_(file) {}

  void ReportTestPartResult(const testing::TestPartResult& result) override {
    if (result.passed()) return;
    const std::string record = result.skipped() ? std::string("S") + result.message()
                                                : "F" + (testing::Message() << result).GetString();
    if (write(file_, record.c_str(), record.size() + 1) < 0) _exit(3);
  }

 private:
  int file_;
};

void report_exceptions(int rank, const std::function<void()>& body) {
  try {
    body();
  } catch (const std::exception& error) {
    ADD_FAILURE() << rank_name(rank) << " threw: " << error.what();
  }
}

int make_file() { return checked(memfd_create("test-output", MFD_CLOEXEC), "memfd_create"); }

std::string contents(int file) { return read_file("/proc/self/fd/" + std::to_string(file)); }

void skip(const std::string& reason) { GTEST_SKIP() << reason; }

}  // namespace

void in_parallel(int threads, const std::function<void(int)>& body) {
  std::vector<std::jthread> running;
  running.reserve(threads);
  for (int index = 0; index < threads; ++index) {
    running.emplace_back([&, index] { report_exceptions(index, [&] { body(index); }); });
  }
}

void on_threads(int size, const Body& body, const Options& options) {
  std::vector<Communicator> ranks = init_all(size, options);
  in_parallel(size, [&](int rank) {
    // The rank leaves when its body ends, so that a failure does not keep the others waiting.
    const Communicator world = std::move(ranks[rank]);
    body(world);
  });
}

void on_processes(int size, const Body& body, const Options& options) {
  Job(size, [&](const Job::Self& self) { body(self.join(options)); }).finish();
}

void isolated(const std::function<void()>& body) {
  Job(1, [&](const Job::Self& /*self*/) { body(); }).finish();
}

struct Job::SharedState {
  RootInfo root;
  std::atomic<bool> has_root;
  std::array<std::atomic<bool>, 64> killed;
};

RootInfo Job::Self::root_info() const {
  SharedState& board = *job->shared_;
  if (rank == 0 && !board.has_root) {
    board.root = make_root_info();
    board.has_root = true;
  }
  await([&] { return board.has_root.load(); });
  return board.root;
}

Communicator Job::Self::join(const Options& options) const {
  return init(root_info(), rank, size, options);
}

void Job::Self::die() const {
  job->shared_->killed.at(rank) = true;
  raise(SIGKILL);
  std::abort();
}

Job::Job(int size, const Rank& body)
    : shared_(make_shared_across_fork<SharedState>()), processes_(size) {
  std::fflush(nullptr);
  for (int rank = 0; rank < size; ++rank) {
    Process& process = processes_[rank];
    process.results = make_file();
    process.log = make_file();
    process.pid = checked(fork(), "fork");
    if (process.pid != 0) continue;

    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(process.log, STDERR_FILENO);
    fcntl(process.results, F_SETFL, O_APPEND);
    const Forwarder forwarder(process.results);
    report_exceptions(rank, [&] { body({rank, size, this}); });
    std::exit(0);
  }
}

Job::~Job() {
  for (int rank = 0; rank < std::ssize(processes_); ++rank) {
    if (processes_[rank].running) kill(rank);
  }
  finish();
  for (const Process& process : processes_) {
    close(process.results);
    close(process.log);
  }
}

std::vector<pid_t> Job::pids() const {
  std::vector<pid_t> pids;
  pids.reserve(processes_.size());
  for (const Process& process : processes_) pids.push_back(process.pid);
  return pids;
}

void Job::kill(int rank) {
  shared_->killed.at(rank) = true;
  ::kill(pid(rank), SIGKILL);
}

void Job::stop(int rank) const {
  ::kill(pid(rank), SIGSTOP);
  siginfo_t info{};
  checked(waitid(P_PID, pid(rank), &info, WSTOPPED | WEXITED | WNOWAIT), "waitid");
}

void Job::resume(int rank) const { ::kill(pid(rank), SIGCONT); }

void Job::wait(int rank) {
  Process& process = processes_[rank];
  if (!std::exchange(process.running, false)) return;
  int status = -1;
  waitpid(process.pid, &status, 0);
  if (status != 0 && !(shared_->killed.at(rank) && WTERMSIG(status) == SIGKILL)) {
    ADD_FAILURE() << rank_name(rank) << " ended with status " << WEXITSTATUS(status) << ", signal "
                  << WTERMSIG(status) << ", and wrote:\n"
                  << log(rank);
  }
  std::istringstream results(contents(process.results));
  for (std::string record; std::getline(results, record, '\0');) {
    if (record.starts_with('S')) {
      skip(record.substr(1));
    } else {
      ADD_FAILURE() << "In process " << rank << ": " << record.substr(1);
    }
  }
}

void Job::finish() {
  for (int rank = 0; rank < std::ssize(processes_); ++rank) wait(rank);
}

std::string Job::log(int rank) const { return contents(processes_[rank].log); }

void set_launcher_variables(int rank, int size, int port) {
  for (const char* name : {"RANK", "LOCAL_RANK"}) set_variable(name, rank);
  for (const char* name : {"WORLD_SIZE", "LOCAL_WORLD_SIZE"}) set_variable(name, size);
  setenv("MASTER_ADDR", "127.0.0.1", 1);
  set_variable("MASTER_PORT", port);
}

testing::AssertionResult contains(const std::string& text, Words words) {
  for (const std::string& word : words) {
    if (text.find(word) == std::string::npos) {
      return testing::AssertionFailure() << "no \"" << word << "\" in: " << text;
    }
  }
  return testing::AssertionSuccess() << text;
}

testing::AssertionResult throws(const std::function<void()>& action, std::optional<ErrorCode> code,
                                Words words) {
  try {
    action();
  } catch (const Error& error) {
    if (!code || error.code() == *code) return contains(error.what(), words);
    return testing::AssertionFailure() << "code " << static_cast<int>(error.code()) << ", not "
                                       << static_cast<int>(*code) << ": " << error.what();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

std::string rank_name(int rank) { return "rank " + std::to_string(rank); }

}  // namespace shoal::test
