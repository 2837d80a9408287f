// The one driver through which every library runs the grid. Each rank takes its orders from
// jobs.py over a socket and sleeps between them, so that libraries can take turns cell by cell.
#pragma once

#include <sched.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <span>
#include <stdexcept>
#include <string>

namespace grid {

inline constexpr std::size_t largest_bytes = std::size_t{64} << 20;

// In the order of COLLECTIVES in jobs.py.
enum class Collective : std::int64_t {
  all_reduce,
  all_gather,
  reduce_scatter,
  all_to_all,
  broadcast,
  new_group,  // Makes a group of all ranks, all-reduces in it, and destroys it.
};

struct Order {
  Collective collective;
  std::int64_t bytes;
  std::int64_t calls;
};

struct Reply {
  double mean_seconds;
  std::int64_t wrong_elements;
};

// For ranks that no launcher pins: the calling thread takes one of the cores that it may use.
inline void pin_to_core(int rank) {
  cpu_set_t cores;
  sched_getaffinity(0, sizeof cores, &cores);
  int skip = rank % CPU_COUNT(&cores);
  int core = 0;
  while (!CPU_ISSET(core, &cores) || skip-- > 0) ++core;
  CPU_ZERO(&cores);
  CPU_SET(core, &cores);
  sched_setaffinity(0, sizeof cores, &cores);
}

// Small integers, so that sums are exact in any order.
inline float value(int rank, std::size_t index, int call) {
  return static_cast<float>(((static_cast<int>(index) + call) & 0xffff) + 7 * rank);
}

inline float expected(Collective collective, int rank, int ranks, std::size_t part,
                      std::size_t index, int call) {
  const auto sum_at = [&](std::size_t at) {
    float sum = 0;
    for (int peer = 0; peer < ranks; ++peer) sum += value(peer, at, call);
    return sum;
  };
  const std::size_t own = static_cast<std::size_t>(rank) * part;
  const int sender = static_cast<int>(index / part);
  switch (collective) {
    case Collective::new_group:
    case Collective::all_reduce: return sum_at(index);
    case Collective::all_gather: return value(sender, index % part, call);
    case Collective::reduce_scatter: return sum_at(own + index);
    case Collective::all_to_all: return value(sender, own + index % part, call);
    case Collective::broadcast: break;
  }
  return value(0, index, call);
}

template <class Library>
void call_once(Library& library, Collective collective, std::span<float> in, std::span<float> out) {
  switch (collective) {
    case Collective::all_reduce: return library.all_reduce(in, out);
    case Collective::all_gather: return library.all_gather(in, out);
    case Collective::reduce_scatter: return library.reduce_scatter(in, out);
    case Collective::all_to_all: return library.all_to_all(in, out);
    case Collective::broadcast: return library.broadcast(out);
    case Collective::new_group: return library.all_reduce_in_new_group(in, out);
  }
}

// `refresh` rewrites the input for a call's number, which is 0 for the last.
template <class Library, class Refresh, class Call>
double mean_seconds(Library& library, const Order& order, Refresh refresh, Call call) {
  using Clock = std::chrono::steady_clock;
  const int calls = static_cast<int>(order.calls);
  const int warm_up = 1 + calls / 8;
  Clock::duration spent{};
  for (int number = warm_up + calls - 1; number >= 0; --number) {
    refresh(number);
    library.barrier();
    const auto start = Clock::now();
    call();
    if (number < calls) spent += Clock::now() - start;
  }
  // Nobody's check may take a core from a rank that is still being timed.
  library.barrier();
  return std::chrono::duration<double>(spent).count() / calls;
}

template <class Library>
Reply sample(Library& library, const Order& order, float* input, float* output) {
  const int rank = library.rank();
  const int ranks = library.size();
  const Collective collective = order.collective;
  const std::size_t whole = static_cast<std::size_t>(order.bytes) / sizeof(float);
  const std::size_t part = whole / static_cast<std::size_t>(ranks);
  const std::span in(input, collective == Collective::all_gather ? part : whole);
  const std::span out(output, collective == Collective::reduce_scatter ? part : whole);
  const std::span fresh =
      collective != Collective::broadcast ? in : out.first(rank == 0 ? whole : 0);

  const auto refresh = [&](int call) {
    for (std::size_t i = 0; i < fresh.size(); ++i) fresh[i] = value(rank, i, call);
  };
  const auto call = [&] { call_once(library, collective, in, out); };
  Reply reply{mean_seconds(library, order, refresh, call), 0};
  for (std::size_t i = 0; i < out.size(); ++i) {
    reply.wrong_elements += out[i] != expected(collective, rank, ranks, part, i, 0) ? 1 : 0;
  }
  return reply;
}

// Until jobs.py hangs up.
template <class Sample>
void answer_orders(const std::string& socket_path, Sample sample) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  socket_path.copy(address.sun_path, sizeof address.sun_path - 1);
  const int line = socket(AF_UNIX, SOCK_SEQPACKET, 0);
  if (connect(line, reinterpret_cast<sockaddr*>(&address), sizeof address) != 0) {
    throw std::runtime_error("cannot connect to " + socket_path);
  }
  Order order{};
  while (read(line, &order, sizeof order) == sizeof order) {
    const Reply reply = sample(order);
    if (write(line, &reply, sizeof reply) != sizeof reply) break;
  }
  close(line);
}

// Both buffers hold `largest_bytes`.
template <class Library>
void serve(Library& library, const std::string& socket_path, float* input, float* output) {
  answer_orders(socket_path,
                [&](const Order& order) { return sample(library, order, input, output); });
}

// With buffers from the ordinary heap, aligned as PyTorch aligns its tensors.
template <class Library>
void serve(Library& library, const std::string& socket_path) {
  auto* input = static_cast<float*>(std::aligned_alloc(64, largest_bytes));
  auto* output = static_cast<float*>(std::aligned_alloc(64, largest_bytes));
  serve(library, socket_path, input, output);
  std::free(input);
  std::free(output);
}

}  // namespace grid
