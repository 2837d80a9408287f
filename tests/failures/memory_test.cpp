// A thread whose every allocation fails, so that not even a message can be made.
#include <array>
#include <cstdlib>
#include <new>

#include "support/ranks.hpp"

namespace shoal::test {
namespace {

thread_local bool starving = false;

struct Starvation {
  Starvation() { starving = true; }
  ~Starvation() { starving = false; }
};

auto starved(std::function<void()> action) {
  return [action = std::move(action)] {
    const Starvation starvation;
    action();
  };
}

TEST(NoMemory, FailsTheCallOnEveryRank) {
  isolated([] {
    const auto ranks = init_all(2, {.timeout = 3s});
    const Handle waiting = ranks[1].async().barrier();
    EXPECT_TRUE(throws(starved([&] { ranks[0].barrier(); }), ErrorCode::system, {"memory"}));
    EXPECT_TRUE(throws([&] { waiting.wait(); }, ErrorCode::system, {"rank 0", "memory"}));
  });
}

// The list of a rank's stalled groups has room for 64 at first.
TEST(NoMemory, ToListOneMoreStalledGroupFailsOnlyThatOne) {
  isolated([] {
    const auto ranks = init_all(2, {.timeout = 3s});
    const Handle first = ranks[1].async().barrier();
    ranks[0].barrier();
    first.wait();
    std::vector<Handle> stalled(64);
    for (Handle& each : stalled) each = ranks[0].subgroup({0, 1}).async().barrier();
    EXPECT_TRUE(throws(starved([&] { ranks[0].barrier(); }), ErrorCode::system, {"memory"}));
    for (const Handle& each : stalled) {
      ranks[1].subgroup({0, 1}).barrier();
      each.wait();
    }
  });
}

TEST(NoMemory, InADestructorOrACallbackDoesNotEndTheProcess) {
  isolated([] {
    const auto ranks = init_all(2);
    std::optional<Event> gate = Event::pending();
    const Stream stream;
    stream.wait(*gate);
    stream.on(ranks[0]).barrier();
    const Handle unfinished = ranks[0].async().barrier();
    unfinished.then([](const std::exception_ptr& error) { std::rethrow_exception(error); });
    std::optional<Vector<float>> buffer(std::in_place, 100'000);
    starved([&] {
      gate.reset();
      buffer.reset();
    })();
    EXPECT_THROW(stream.record().wait_for(10s), std::bad_alloc);
    EXPECT_TRUE(throws([&] { unfinished.wait_for(10s); }, ErrorCode::system, {"memory"}));
  });
}

}  // namespace
}  // namespace shoal::test

// Not inlined, or the compiler would see `new` paired with `free`.
[[gnu::noinline]] void* operator new(std::size_t bytes) {
  void* const memory = shoal::test::starving ? nullptr : std::malloc(bytes);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
[[gnu::noinline]] void* operator new(std::size_t bytes, std::align_val_t alignment) {
  void* memory = nullptr;
  const auto unit = std::max(static_cast<std::size_t>(alignment), sizeof memory);
  if (shoal::test::starving || posix_memalign(&memory, unit, bytes) != 0) throw std::bad_alloc();
  return memory;
}
[[gnu::noinline]] void operator delete(void* memory, std::align_val_t /*alignment*/) noexcept {
  std::free(memory);
}
[[gnu::noinline]] void operator delete(void* memory, std::size_t /*bytes*/,
                                       std::align_val_t /*alignment*/) noexcept {
  std::free(memory);
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t /*bytes*/) noexcept {
  std::free(memory);
}
