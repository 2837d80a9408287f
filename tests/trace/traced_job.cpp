// The jobs that test_trace.py traces. Usage: traced_job SCENARIO [GROUP_NAME]
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <thread>
#include <vector>

#include "shoal/shoal.hpp"

namespace {

using shoal::Communicator;

// For three ranks. The group's ranks 0 and 1 are the job's 2 and 1.
void make_every_kind(const Communicator& world, const char* name) {
  std::vector<float> data(6, 1);
  std::vector<float> whole(18);
  world.all_reduce(data, data, shoal::Reduce::max);
  world.all_gather_add(data, std::vector<float>(18), whole);
  shoal::Routing routing;
  const std::array<std::int32_t, 1> ids = {world.rank()};
  world.route({.ids = ids, .tokens = 1, .top_k = 1}, {.count = 3}, routing);
  world.dispatch(routing, data, whole, 6);
  if (world.rank() == 0) return;
  const Communicator pair = world.subgroup({2, 1}, {.name = name});
  pair.broadcast(data, 0);
  if (pair.rank() == 0) pair.send(data, 1, 7);
  if (pair.rank() == 1) pair.async().recv(data, shoal::any_source, 7).wait();
}

// Rank 0's receives overlap, and do not nest.
void overlap(const Communicator& world) {
  std::array<std::array<int, 1>, 3> data{};
  std::vector<shoal::Handle> receives;
  for (int tag = 0; tag < 3 && world.rank() == 0; ++tag)
    receives.push_back(world.async().recv(data.at(tag), 1, tag));
  for (int tag = 0; tag < 3; ++tag) {
    world.barrier();
    if (world.rank() == 0) receives[tag].wait();
    if (world.rank() == 1) world.send(data.at(tag), 0, tag);
  }
}

// Rank 1 stops in a receive, from which rank 0 takes it out by dying or leaving.
void get_stuck(const Communicator& world, bool is_killed) {
  std::array<int, 1> data{};
  world.barrier();
  if (world.rank() == 0 && !is_killed) {
    std::getchar();
    return;
  }
  if (world.rank() == 0) {
    const shoal::Handle open = world.async().all_reduce(data, data);
    std::raise(SIGKILL);
  }
  try {
    world.recv(data, 0);
  } catch (const shoal::Error&) {
    // The trace has it.
  }
}

void fill_the_ring(const Communicator& world) {
  std::array<int, 1> data{};
  const shoal::Handle open = world.async().recv(data, 0);
  for (int call = 0; call < 70000; ++call) world.barrier();
  std::raise(SIGKILL);
}

void fork_a_job(const Communicator& world) {
  world.barrier();
  if (fork() == 0) {
    shoal::init_all(1, {.name = "child"}).front().barrier();
    std::exit(0);
  }
  wait(nullptr);
  world.barrier();
  std::raise(SIGKILL);
}

void call_at_intervals(const Communicator& world, bool only_messages) {
  std::array<int, 1> data{};
  const int next = (world.rank() + 1) % world.size();
  const int previous = (world.rank() + world.size() - 1) % world.size();
  for (int call = 0; call < 30; ++call) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1 + world.rank()));
    if (only_messages) {
      world.send(data, next);
      world.recv(data, previous);
    } else {
      world.all_reduce(data, data);
    }
  }
}

}  // namespace

int main(int argc, char** argv) {
  const std::string_view scenario = argv[1];
  const Communicator world = shoal::init();
  if (scenario == "kinds") make_every_kind(world, argc > 2 ? argv[2] : "pair");
  if (scenario == "overlap") overlap(world);
  if (scenario == "killed" || scenario == "stuck") get_stuck(world, scenario == "killed");
  if (scenario == "many") fill_the_ring(world);
  if (scenario == "fork") fork_a_job(world);
  if (scenario == "collectives" || scenario == "messages")
    call_at_intervals(world, scenario == "messages");
}
