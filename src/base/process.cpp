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
#include <vector>

#include "base/fail.hpp"
#include "base/hash.hpp"
#include "support/descriptor.hpp"

namespace shoal::detail {
namespace {

struct Process {
  std::atomic<std::uint64_t> id;
  std::uint64_t forks = 0;
  std::mutex mutex;
  std::set<Descriptor*> uninherited;
  // Apart, since a hook may open and close sockets. A forked child gets new ones.
  struct Hooks {
    std::mutex mutex;
    std::vector<const std::function<void()>*> actions;
    Hooks* inherited;
  }* hooks = new Hooks{};
};

Process& process();

void before_fork() {
  process().mutex.lock();
  ++process().forks;
}

void after_fork_in_parent() { process().mutex.unlock(); }

void after_fork_in_child() {
  Process& self = process();
  self.id = Hash().add(self.id).add(self.forks).add(getpid()).value();
  // The parent's ranks do not leave when its child exits.
  self.hooks = new Process::Hooks{{}, {}, self.hooks};
  for (Descriptor* descriptor : self.uninherited) *descriptor = {};
  self.uninherited.clear();
  self.mutex.unlock();
}

void at_exit() {
  const std::lock_guard lock(process().hooks->mutex);
  for (const auto* action : process().hooks->actions) (*action)();
}

// Never destroyed: other threads may still use it while the process exits.
Process& process() {
  static Process* const self = [] {
    std::uint64_t id = 0;
    fill_random(std::as_writable_bytes(std::span(&id, 1)));
    auto* made = new Process;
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
  const Descriptor line(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (line && connect(line.get(), reinterpret_cast<sockaddr*>(&address),
                      offsetof(sockaddr_un, sun_path) + 1 + length) == 0) {
    send(line.get(), rank, std::strlen(rank), MSG_NOSIGNAL);
  }
}

}  // namespace shoal::detail
