// One UCX worker: its endpoints, and the requests that are under way on them.
#pragma once

#include <sys/uio.h>

#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "support/clock.hpp"
#include "transport/ucx/buffer_pool.hpp"
#include "transport/ucx/context.hpp"
#include "transport/ucx/header.hpp"

namespace shoal::detail::ucx {

// What came with a header: the bytes of an eager message, which last only for the handler's call,
// or UCX's descriptor of a rendezvous.
struct Payload {
  void* data;
  std::size_t bytes;
};

class Worker;

struct Endpoint {
  Worker* worker = nullptr;
  int peer = 0;
  ucp_ep_h handle = nullptr;
  int operations = 0;
  std::optional<Clock::time_point> abandoned_at;
};

struct Operation {
  enum class Kind : std::uint8_t { connect, send, receive, close };

  Kind kind = Kind::send;
  int peer = 0;
  Header header;
  std::vector<iovec> pieces;
  Buffer buffer;  // Holds the pieces, unless they are the user's.
  bool has_failed = false;
  std::shared_ptr<Endpoint> endpoint;
  std::list<Operation>::iterator position;
};

// For one thread at a time.
class Worker {
 public:
  // It runs inside `progress`, so it may not call the worker. It returns true to keep a rendezvous,
  // which must then go to `receive` or `discard` before its sender is disconnected.
  using Handler = std::function<bool(const Header&, Payload)>;

  Worker(const Context& context, Handler handler);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker();

  const std::string& address() const { return address_; }
  // A `connect` operation ends once the endpoint can send at once.
  void connect(int peer, const std::string& address);
  // Sends a header that first makes the two endpoints learn each other's ids: UCX's *wireup*.
  void greet(int peer, const Header& header);
  // Cancels the peer's operations. They end in later calls of `progress`.
  void disconnect(int peer);
  // Forgets an endpoint whose wireup may be unfinished, and its operations. It is closed later.
  void abandon(int peer);
  bool has_operations(int peer) const;
  bool uses_buffers_of(std::uint64_t group) const;

  void send(int peer, const Header& header, iovec piece, Buffer buffer);
  void receive(int peer, const Header& header, void* descriptor, std::span<const iovec> pieces,
               Buffer buffer);
  void discard(void* descriptor) { ucp_.am_data_release(handle(), descriptor); }

  // Returns whether anything happened.
  bool progress() { return ucp_.worker_progress(handle()) != 0; }
  // The oldest operation that has ended, or null. It lasts until `pop_finished`.
  const Operation* finished() const { return finished_.empty() ? nullptr : &finished_.front(); }
  void pop_finished();
  std::vector<int> take_failed_peers() { return std::exchange(failed_peers_, {}); }
  bool has_news() const { return !finished_.empty() || !failed_peers_.empty(); }
  // Whether the handler has thrown, so that a message was dropped.
  bool has_lost_input() const { return has_lost_input_; }

  // If this returns true, `events` becomes readable when `progress` has new work.
  bool arm();
  int events() const { return events_; }

  // On return UCX reads and writes no operation's pieces. Only the destructor may follow.
  void park() noexcept;

 private:
  static ucs_status_t on_active_message(void* self, const void* header, std::size_t header_bytes,
                                        void* data, std::size_t bytes,
                                        const ucp_am_recv_param_t* param);
  static void on_completion(void* request, ucs_status_t status, void* operation);
  ucp_worker_h handle() const { return worker_.get(); }
  Operation& start(Operation::Kind kind, int peer);
  void submit(Operation& operation, iovec piece, std::uint32_t flags);
  void close_silently(Endpoint& endpoint);
  void progress_until_idle(Clock::duration limit);
  void track(Operation& operation, ucs_status_ptr_t request);
  void finish(Operation& operation, ucs_status_t status);
  void note_failure(int peer);

  const Ucp& ucp_ = Ucp::get();
  Handler handler_;
  std::unordered_map<int, std::shared_ptr<Endpoint>> endpoints_;
  std::vector<std::shared_ptr<Endpoint>> abandoned_;
  std::list<Operation> pending_;
  std::list<Operation> finished_;
  std::list<Operation> spare_;
  std::vector<int> failed_peers_;
  bool has_lost_input_ = false;
  bool is_parked_ = false;
  std::string address_;
  int events_ = -1;
  // Last, since its destruction runs callbacks that use the other members.
  std::unique_ptr<ucp_worker, void (*)(ucp_worker*)> worker_{nullptr, ucp_.worker_destroy};
};

}  // namespace shoal::detail::ucx
