// scale size|groups|ranks NUMBER: starts a job of that size, and prints a line of JSON for each
// stage of its work, with the slowest rank's time and the memory that the whole job then holds.
#include <pthread.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <functional>
#include <shoal/shoal.hpp>
#include <string>
#include <vector>

namespace {

using Clock = std::chrono::steady_clock;
using Floats = std::vector<float>;
constexpr int max_ranks = 1024;

// Memory that the ranks share, so that they can synchronise and report without the library.
struct SharedState {
  pthread_barrier_t barrier;
  shoal::RootInfo root;
  std::array<Clock::time_point, max_ranks> starts;
  std::array<Clock::time_point, max_ranks> ends;
  std::atomic<long> private_bytes;
};

// With page tables, which grow with the mappings of peers.
long private_bytes() {
  long bytes = 0;
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word;) {
    if ((word == "RssAnon:" || word == "VmPTE:") && status >> word) bytes += std::stol(word) << 10;
  }
  return bytes;
}

// Every rank has all of the job's memory files open.
long shared_bytes() {
  std::vector<ino_t> seen;
  long bytes = 0;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    struct stat file {};
    std::error_code closed;
    if (!read_symlink(entry.path(), closed).string().starts_with("/memfd:shoal")) continue;
    if (stat(entry.path().c_str(), &file) != 0) continue;
    if (std::count(seen.begin(), seen.end(), file.st_ino) == 0) bytes += file.st_blocks * 512;
    seen.push_back(file.st_ino);
  }
  return bytes;
}

void expect_all(const Floats& values, int wanted) {
  if (std::count(values.begin(), values.end(), static_cast<float>(wanted)) != std::ssize(values)) {
    throw std::runtime_error("a wrong element");
  }
}

// Make the buffers first: only the memory that is taken after this counts.
class Rank {
 public:
  Rank(SharedState& state, int rank, int size) : state_(state), rank_(rank), size_(size) {}

  shoal::Communicator join() const {
    if (rank_ == 0) state_.root = shoal::make_root_info();
    synchronize();
    return shoal::init(state_.root, rank_, size_);
  }

  // From the first rank's start to the last one's end.
  void time(const char* stage, int repeats, const std::function<void()>& work) const {
    synchronize();
    state_.starts[rank_] = Clock::now();
    for (int turn = 0; turn < repeats; ++turn) work();
    state_.ends[rank_] = Clock::now();
    synchronize();
    state_.private_bytes += private_bytes() - at_first_;
    synchronize();
    if (rank_ != 0) return;
    const std::chrono::duration<double> taken =
        *std::max_element(state_.ends.begin(), state_.ends.begin() + size_) -
        *std::min_element(state_.starts.begin(), state_.starts.begin() + size_);
    std::printf("{\"stage\": \"%s\", \"seconds\": %g, \"bytes\": %ld}\n", stage,
                taken.count() / repeats, state_.private_bytes.exchange(0) + shared_bytes());
  }

  void time_warm(const char* stage, int repeats, const std::function<void()>& work) const {
    work();
    time(stage, repeats, work);
  }

 private:
  void synchronize() const { pthread_barrier_wait(&state_.barrier); }

  SharedState& state_;
  int rank_;
  int size_;
  long at_first_ = private_bytes();
};

void large_messages(SharedState& state, int rank, std::size_t mebibytes) {
  const Floats in((mebibytes << 20) / sizeof(float), 1);
  Floats out(in.size());
  const Rank self(state, rank, 2);
  const shoal::Communicator world = self.join();
  self.time_warm("all_reduce", 2, [&] { world.all_reduce(in, out); });
  expect_all(out, 2);
  self.time_warm("all_to_all", 2, [&] { world.all_to_all(in, out); });
  expect_all(out, 1);
}

void many_groups(SharedState& state, int rank, std::size_t count) {
  std::vector<shoal::Communicator> groups;
  std::vector<shoal::Handle> handles(count);
  Floats sums(count, 1);
  const auto sum = [&](std::size_t index) { return std::span(sums).subspan(index, 1); };
  const Rank self(state, rank, 2);
  const shoal::Communicator world = self.join();
  world.all_reduce(sums, sums, shoal::Reduce::max);
  self.time("create, and call once", 1, [&] {
    for (std::size_t i = 0; i < count; ++i) {
      groups.emplace_back(world.subgroup({0, 1}, {.id = i})).all_reduce(sum(i), sum(i));
    }
  });
  self.time_warm("a call on each", 4, [&] {
    for (std::size_t i = 0; i < count; ++i) groups[i].all_reduce(sum(i), sum(i));
  });
  // In opposite orders, so that half of them have to wait.
  self.time_warm("a call in flight on each", 2, [&] {
    for (std::size_t turn = 0; turn < count; ++turn) {
      const std::size_t i = rank == 0 ? turn : count - 1 - turn;
      handles[i] = groups[i].async().all_reduce(sum(i), sum(i));
    }
    for (const shoal::Handle& handle : handles) handle.wait();
  });
  expect_all(sums, 1 << 9);
  handles.clear();
  self.time("destroy", 1, [&] { groups.clear(); });
}

void many_ranks(SharedState& state, int rank, int size) {
  constexpr std::size_t part = 1024;
  const Floats in(std::max<std::size_t>(1 << 18, part * size), 1);
  Floats small(16);
  Floats large(1 << 18);
  Floats parts(part * size);
  const auto input_for = [&](const Floats& out) { return std::span(in).first(out.size()); };
  const Rank self(state, rank, size);
  std::optional<shoal::Communicator> world;
  self.time("start", 1, [&] { world = self.join(); });
  const auto reduce_small = [&] { world->all_reduce(input_for(small), small); };
  self.time("the first all_reduce", 1, reduce_small);
  self.time_warm("all_reduce 64 B", 30, reduce_small);
  self.time_warm("all_reduce 1 MiB", 4, [&] { world->all_reduce(input_for(large), large); });
  self.time_warm("all_to_all, 4 KiB a peer", 8,
                 [&] { world->all_to_all(input_for(parts), parts); });
  expect_all(small, size);
  expect_all(large, size);
  expect_all(parts, 1);
}

int run_rank(SharedState& state, const std::string& what, int number, int rank) try {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (what == "size") large_messages(state, rank, number);
  if (what == "groups") many_groups(state, rank, number);
  if (what == "ranks") many_ranks(state, rank, number);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "rank %d: %s\n", rank, error.what());
  return 1;
}

}  // namespace

int main(int count, char** words) {
  const std::string what = count == 3 ? words[1] : "";
  const int number = count == 3 ? std::atoi(words[2]) : 0;
  const int size = what == "ranks" ? number : what == "size" || what == "groups" ? 2 : 0;
  if (number < 1 || size < 1 || size > max_ranks) {
    std::fputs("usage: scale size MEBIBYTES | scale groups COUNT | scale ranks COUNT\n", stderr);
    return 2;
  }
  void* memory =
      mmap(nullptr, sizeof(SharedState), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return 1;
  SharedState& state = *new (memory) SharedState;
  pthread_barrierattr_t shared;
  pthread_barrierattr_init(&shared);
  pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
  pthread_barrier_init(&state.barrier, &shared, size);
  for (int rank = 0; rank < size; ++rank) {
    const pid_t pid = fork();
    if (pid < 0) return 1;
    if (pid == 0) return run_rank(state, what, number, rank);
  }
  for (int status = 0; wait(&status) > 0;) {
    if (status != 0) return 1;
  }
}
