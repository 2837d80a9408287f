#include "base/process.hpp"

#include <pthread.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstddef>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "base/fail.hpp"
#include "base/hash.hpp"

namespace shoal::detail {
namespace {

struct ProcessState {
  std::atomic<std::uint64_t> id;
  std::uint64_t forks = 0;
  std::mutex mutex;
  std::set<Descriptor*> uninherited;
  // They have their own mutex, since a hook may open and close sockets, which takes `mutex` above.
  struct ExitHooks {
    std::mutex mutex;
    std::vector<const std::function<void()>*> actions;
    ExitHooks* inherited;  // The parent's, which a forked child leaks and keeps reachable.
  }* hooks = new ExitHooks{};
};

ProcessState& process();

void before_fork() {
  process().mutex.lock();
  ++process().forks;
}

void after_fork_in_parent() { process().mutex.unlock(); }

void after_fork_in_child() {
  ProcessState& self = process();
  self.id = Hash().add(self.id).add(self.forks).add(getpid()).value();
  // The child starts with no exit hooks, or its exit would announce that the parent's ranks left.
  self.hooks = new ProcessState::ExitHooks{{}, {}, self.hooks};
  for (Descriptor* descriptor : self.uninherited) *descriptor = {};
  self.uninherited.clear();
  self.mutex.unlock();
}

void at_exit() {
  const std::lock_guard lock(process().hooks->mutex);
  for (const auto* action : std::exchange(process().hooks->actions, {})) (*action)();
}

// Never destroyed: other threads may still use it while the process exits.
ProcessState& process() {
  static ProcessState* const self = [] {
    const std::uint64_t id = random_word();
    auto* made = new ProcessState;
    made->id = id;
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
    std::atexit(at_exit);
    return made;
  }();
  return *self;
}

}  // namespace

void fill_random(std::span<std::byte> bytes) {
  if (getentropy(bytes.data(), bytes.size()) != 0) fail_system("get random bytes");
}

std::uint64_t random_word() {
  std::uint64_t word = 0;
  fill_random(std::as_writable_bytes(std::span(&word, 1)));
  return word;
}

std::optional<std::string> environment(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

std::uint64_t process_id() { return process().id; }

ForkCheck::ForkCheck() : current_(&process().id), made_in_(*current_) {}

ExitHook::ExitHook(std::function<void()> action) : action_(std::move(action)) {
  const std::lock_guard lock(process().hooks->mutex);
  process().hooks->actions.push_back(&action_);
}

ExitHook::~ExitHook() {
  const std::lock_guard lock(process().hooks->mutex);
  std::erase(process().hooks->actions, &action_);
}

void ExitHook::run_before_present_handlers() { std::atexit(at_exit); }

UninheritedDescriptor::UninheritedDescriptor(Descriptor descriptor)
    : descriptor_(std::move(descriptor)) {
  const std::lock_guard lock(process().mutex);
  process().uninherited.insert(&descriptor_);
}

UninheritedDescriptor::UninheritedDescriptor(const std::function<Descriptor()>& open) {
  const std::lock_guard lock(process().mutex);
  descriptor_ = open();
  process().uninherited.insert(&descriptor_);
}

UninheritedDescriptor::~UninheritedDescriptor() {
  const std::lock_guard lock(process().mutex);
  process().uninherited.erase(&descriptor_);
  descriptor_ = {};
}

void tell_launcher_of_lost_peer() {
  const char* name = std::getenv("SHOAL_RUN_SOCKET");
  const char* rank = std::getenv("RANK");
  if (name == nullptr || rank == nullptr) return;
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  const std::size_t length =
      std::string_view(name).copy(address.sun_path + 1, sizeof address.sun_path - 1);
  const Descriptor launcher(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (launcher && connect(launcher.get(), reinterpret_cast<sockaddr*>(&address),
                          offsetof(sockaddr_un, sun_path) + 1 + length) == 0) {
    send(launcher.get(), rank, std::strlen(rank), MSG_NOSIGNAL);
  }
}

}  // namespace shoal::detail
