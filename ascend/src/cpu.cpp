// Devices that are this host's processors and memory.
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <mutex>
#include <thread>
#include <vector>

#include "backend.hpp"
#include "event.hpp"
#include "shoal/memory.hpp"
#include "shoal/stream.hpp"

namespace shoal::ascend {
namespace {

// Work on fewer bytes takes less time than a thread for it takes to start.
constexpr std::size_t least_bytes_for_a_thread = 512 << 10;

struct CpuMark : Mark {
  explicit CpuMark(shoal::Event event) : event(std::move(event)) {}
  static const CpuMark& of(const Mark& mark) { return static_cast<const CpuMark&>(mark); }

  bool wait_for(Seconds limit) const override { return event.wait_for(limit); }
  Seconds since(const Mark& earlier) const override { return *time - *of(earlier).time; }

  shoal::Event event;
  std::shared_ptr<Clock::time_point> time;
};

class CpuGate : public Gate {
 public:
  const Mark& mark() const override { return mark_; }
  void open(const Mark& after) override { mark_.event.resolve(CpuMark::of(after).event); }
  void fail(const Error& error) override {
    const shoal::Stream failed;
    failed.then([&] { throw error; });
    mark_.event.resolve(failed.record());
  }

 private:
  CpuMark mark_{shoal::Event::pending()};
};

// The thread takes none of the program's signals. Without one, the work is done here.
void run_aside(const std::function<void()>& work) {
  sigset_t blocked;
  sigset_t before;
  sigfillset(&blocked);
  for (const int fault : {SIGSEGV, SIGBUS}) sigdelset(&blocked, fault);
  pthread_sigmask(SIG_BLOCK, &blocked, &before);
  try {
    std::thread(work).detach();
  } catch (const std::exception&) {
    work();
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

// Infinity has the bits of the largest finite value, plus one.
template <class Bits>
void clamp_infinities(Output floats, Bits infinity) {
  auto* const bytes = static_cast<std::byte*>(floats.data);
  for (std::size_t index = 0; index < floats.count; ++index) {
    Bits bits = 0;
    std::memcpy(&bits, bytes + index * sizeof bits, sizeof bits);
    bits -= static_cast<Bits>(bits << 1) == static_cast<Bits>(infinity << 1);
    std::memcpy(bytes + index * sizeof bits, &bits, sizeof bits);
  }
}

class CpuQueue : public Queue {
 public:
  void copy(void* to, const void* from, std::size_t bytes) override {
    add(bytes, [=] { std::memmove(to, from, bytes); });
  }
  void fill(void* to, int value, std::size_t bytes) override {
    add(bytes, [=] { std::memset(to, value, bytes); });
  }
  void saturate(Output floats) override {
    add(floats.count * size_of(floats.type), [=] {
      switch (floats.type) {
        case DataType::float16: return clamp_infinities<std::uint16_t>(floats, 0x7C00);
        case DataType::bfloat16: return clamp_infinities<std::uint16_t>(floats, 0x7F80);
        case DataType::float32: return clamp_infinities<std::uint32_t>(floats, 0x7F800000);
        default: return clamp_infinities(floats, std::uint64_t{0x7FF} << 52);
      }
    });
  }
  std::shared_ptr<const Mark> record(bool timed) override {
    const auto time = timed ? std::make_shared<Clock::time_point>() : nullptr;
    if (timed) stream.then([time] { *time = Clock::now(); });
    auto mark = std::make_shared<CpuMark>(stream.record());
    mark->time = time;
    return mark;
  }
  void wait(const Mark& mark) override { stream.wait(CpuMark::of(mark).event); }
  bool wait_for(Seconds limit) override { return stream.record().wait_for(limit); }

  void abort() override {
    {
      const std::lock_guard lock(aside_->mutex);
      aside_->aborted = true;
    }
    stream.abort();
    try {
      stream.synchronize();
    } catch (const Error&) {
      // Whoever waits for the queue or its marks gets it too.
    }
  }

  const shoal::Stream stream;
  // Unlike its address, never reused.
  const std::uint64_t id = ++count_;

 private:
  // Work on another thread holds the mutex.
  struct Aside {
    std::mutex mutex;
    bool aborted = false;
  };

  void add(std::size_t bytes, const std::function<void()>& work) {
    if (bytes < least_bytes_for_a_thread) return stream.then(work);
    const shoal::Event done = shoal::Event::pending();
    stream.then([work, done, aside = aside_] {
      run_aside([=] {
        std::unique_lock lock(aside->mutex);
        if (aside->aborted) return;
        work();
        lock.unlock();
        done.resolve({});
      });
    });
    stream.wait(done);
  }

  static inline std::atomic<std::uint64_t> count_{0};
  const std::shared_ptr<Aside> aside_ = std::make_shared<Aside>();
};

class CpuLink : public Link {
 public:
  explicit CpuLink(const Communicator& group) : group_(group), latest_(1 + 2 * group.size()) {}

  void run(const Call& call, Queue* queue) override { run(call, {&call, 1}, queue); }
  void run(const Batch& batch, Queue* queue) override { run(batch, batch.calls(), queue); }
  std::exception_ptr error() const override { return group_.error(); }

  void close(Seconds limit) override {
    const Clock::time_point start = Clock::now();
    const auto left = [&] { return limit - (Clock::now() - start); };
    std::unique_lock lock(mutex_);
    const std::vector<Latest> all = latest_;
    lock.unlock();
    const auto ends = [&](const Latest& each) { return wait_in_turns(each.end, left()); };
    try {
      while (blocked_ != 0 && left().count() > 0) std::this_thread::sleep_for(Seconds(0.001));
      // The sends and receives come first, since `finalize` would cancel those whose peers are
      // late.
      const bool only_collectives = blocked_ == 0 && std::all_of(all.begin() + 1, all.end(), ends);
      if (only_collectives && limit == Seconds::max()) return finalize(all.front().end);
      if (only_collectives && ends(all.front())) return;
    } catch (const Error&) {
      // The calls after it must not go on either.
    }
    group_.abort();
  }

 private:
  // The last of a sequence of calls that are matched by their order.
  struct Latest {
    shoal::Event end;
    std::uint64_t queue = 0;
  };
  Latest& latest_like(const Call& call) {
    if (call.collective == Collective::send) return latest_[1 + 2 * call.peer];
    return latest_[call.collective == Collective::recv ? 2 + 2 * call.peer : 0];
  }

  // Unlike a wait, this fails if the call needs a peer that waits for this rank in another group.
  // It returns at once while the call's stream has yet to start it.
  void finalize(const shoal::Event& last_collective) const {
    while (!wait_in_turns(last_collective, Seconds(0.025))) {
      expire_event_waits();
      group_.finalize();
    }
  }

  template <class Work>
  void run(const Work& work, std::span<const Call> calls, Queue* any) {
    if (any == nullptr) return block_on(work, calls);
    const auto& queue = static_cast<CpuQueue&>(*any);
    const std::lock_guard lock(mutex_);
    for (const Call& call : calls) {
      const Latest& latest = latest_like(call);
      if (latest.queue != queue.id) queue.stream.wait(latest.end);
    }
    queue.stream.on(group_).run(work);
    for (const Call& call : calls) latest_like(call) = {queue.stream.record(), queue.id};
  }

  template <class Work>
  void block_on(const Work& work, std::span<const Call> calls) {
    struct Blocked {
      explicit Blocked(std::atomic<int>& count) : count(count) { ++count; }
      ~Blocked() { --count; }
      std::atomic<int>& count;
    } const blocked(blocked_);
    for (const Call& call : calls) {
      std::unique_lock lock(mutex_);
      const shoal::Event earlier = latest_like(call).end;
      lock.unlock();
      wait_in_turns(earlier, Seconds::max());
    }
    group_.run(work);
  }

  const Communicator group_;
  std::mutex mutex_;
  std::vector<Latest> latest_;
  std::atomic<int> blocked_{0};
};

class CpuBackend : public Backend {
 public:
  void* allocate(std::size_t bytes, int device) override {
    if (device != host) return shoal::allocate(bytes);
    void* memory = nullptr;
    if (posix_memalign(&memory, 64, bytes) != 0) throw std::bad_alloc();
    return memory;
  }
  void deallocate(void* memory, int device) override {
    device == host ? std::free(memory) : shoal::deallocate(memory);
  }
  Capacity capacity(int /*device*/) override {
    const std::size_t page = sysconf(_SC_PAGESIZE);
    Capacity capacity{sysconf(_SC_AVPHYS_PAGES) * page, sysconf(_SC_PHYS_PAGES) * page};
    // This also counts the caches that the kernel would give up.
    std::ifstream fields("/proc/meminfo");
    for (std::string word; fields >> word;) {
      std::size_t kib = 0;
      if (word == "MemAvailable:" && fields >> kib) capacity.free = kib << 10;
    }
    return capacity;
  }
  void copy(void* to, const void* from, std::size_t bytes) override {
    std::memmove(to, from, bytes);
  }
  void fill(void* to, int value, std::size_t bytes) override { std::memset(to, value, bytes); }
  bool can_saturate() const override { return true; }

  std::shared_ptr<Queue> make_queue(int /*device*/) override {
    return std::make_shared<CpuQueue>();
  }
  std::unique_ptr<Gate> make_gate() override { return std::make_unique<CpuGate>(); }
  std::unique_ptr<Link> make_link(const Communicator& group, int /*device*/) override {
    return std::make_unique<CpuLink>(group);
  }
};

}  // namespace

Backend& cpu_backend() {
  static Backend& backend = *new CpuBackend;
  return backend;
}

}  // namespace shoal::ascend
