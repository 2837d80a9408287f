// Large payloads cross the network with no copy in user space. It runs on the network that
// SHOAL_TRANSPORT names, or else on TCP.
#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "comm/comm_impl.hpp"
#include "support/ranks.hpp"

namespace shoal::test {
namespace {

using Data = std::vector<std::uint32_t>;

constexpr std::size_t part = mib / 2;  // In elements.

Data counting(std::size_t count, std::uint32_t first) {
  Data data(count);
  std::iota(data.begin(), data.end(), first);
  return data;
}

std::uint32_t first_of(int rank) { return 100'000'000U * (rank + 1); }

// Whether the part of `data` that belongs to `rank` counts up from `first`.
bool counts_from(const Data& data, int rank, std::uint32_t first) {
  const Data expected = counting(part, first);
  return std::equal(expected.begin(), expected.end(), data.data() + rank * part);
}

// The most that any rank copies during `call`, for each of the `bytes` that a rank receives.
double copies_per_byte(const Communicator& world, std::size_t bytes,
                       const std::function<void()>& call) {
  const detail::NetTransport& net = *detail::CommImpl::of(world)->context.net();
  const std::uint64_t before = net.copied_bytes();
  world.barrier();
  call();
  std::array share = {static_cast<double>(net.copied_bytes() - before) /
                      static_cast<double>(bytes)};
  world.all_reduce(share, share, Reduce::max);
  return share[0];
}

// A rank that loses its core buffers what arrives meanwhile, so the best of several calls counts.
// The allowance is for what is read along with a header.
void expect_no_copy(const Communicator& world, std::size_t elements,
                    const std::function<void()>& call) {
  constexpr double allowance = 0.03;
  double least = copies_per_byte(world, 4 * elements, call);
  for (int attempt = 0; attempt < 100 && least > allowance; ++attempt)
    least = std::min(least, copies_per_byte(world, 4 * elements, call));
  EXPECT_LE(least, allowance);
}

void on_network(const Body& body) {
  isolated([&] {
    setenv("SHOAL_TRANSPORT", "tcp", /*overwrite=*/0);
    on_processes(2, body);
  });
}

TEST(Copies, NoneInABroadcast) {
  on_network([](const Communicator& world) {
    Data data = counting(2 * part, first_of(world.rank()));
    expect_no_copy(world, data.size(), [&] { world.broadcast(data, 0); });
    EXPECT_TRUE(data == counting(2 * part, first_of(0)));
  });
}

TEST(Copies, NoneInAnAllGather) {
  on_network([](const Communicator& world) {
    const Data in = counting(part, first_of(world.rank()));
    Data out(2 * part);
    expect_no_copy(world, part, [&] { world.all_gather(in, out); });
    for (const int rank : {0, 1}) EXPECT_TRUE(counts_from(out, rank, first_of(rank)));
  });
}

TEST(Copies, NoneInAnAllToAll) {
  on_network([](const Communicator& world) {
    const Data in = counting(2 * part, first_of(world.rank()));
    Data out(2 * part);
    expect_no_copy(world, part, [&] { world.all_to_all(in, out); });
    for (const int rank : {0, 1})
      EXPECT_TRUE(counts_from(out, rank, first_of(rank) + world.rank() * part));
  });
}

// What is reduced is read once from its receive buffer, which is no copy.
TEST(Copies, NoneInAnAllReduce) {
  on_network([](const Communicator& world) {
    const Data in = counting(2 * part, first_of(world.rank()));
    Data out(2 * part);
    expect_no_copy(world, in.size(), [&] { world.all_reduce(in, out, Reduce::max); });
    EXPECT_TRUE(out == counting(2 * part, first_of(1)));
  });
}

TEST(Copies, NoneInASendAndReceive) {
  on_network([](const Communicator& world) {
    Data data = counting(2 * part, first_of(world.rank()));
    expect_no_copy(world, data.size(),
                   [&] { world.rank() == 0 ? world.send(data, 1) : world.recv(data, 0); });
    EXPECT_TRUE(data == counting(2 * part, first_of(0)));
  });
}

// Otherwise the tests above could pass with a counter that never grows.
TEST(Copies, OfSmallMessagesAreCounted) {
  on_network([](const Communicator& world) {
    Data data(500);
    EXPECT_GE(copies_per_byte(world, 4 * data.size(), [&] { world.broadcast(data, 0); }), 1);
    const auto pass = [&] { world.rank() == 0 ? world.send(data, 1) : world.recv(data, 0); };
    EXPECT_GE(copies_per_byte(world, 4 * data.size(), pass), 1);
  });
}

}  // namespace
}  // namespace shoal::test
