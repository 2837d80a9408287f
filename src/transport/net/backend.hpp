// What a network must offer: ordered streams of bytes. No call waits. For one thread at a time.
#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "base/endpoint.hpp"
#include "settings/settings.hpp"
#include "support/clock.hpp"

namespace shoal::detail {

class Wire {
 public:
  enum class State : std::uint8_t {
    open,
    closed,  // In order, by the other end.
    reset,
    refused,  // By the other host's TCP, as when nothing listens.
    blocked,  // By a firewall or a route.
    silent,
    broken,    // The peer lives, but the carrier cannot reach it.
    invalid,   // This end could not take in what came.
    reported,  // No wire's own: a third rank has lost the peer.
  };

  virtual ~Wire() = default;
  // The handshake is over. From now on, only frames are written and read.
  virtual void authenticated() {}
  // Both return the bytes moved, which may be none, also while the wire is still connecting.
  virtual std::size_t write(std::span<const iovec> pieces) = 0;
  virtual std::size_t read(std::span<const iovec> pieces) = 0;
  // Whether `NetBackend::poll` should also report that `write` would take more.
  virtual void watch_room(bool wanted) = 0;
  // How many of the last bytes written would be lost if this process ended now, given that the peer
  // sends nothing.
  virtual std::uint64_t at_risk() { return 0; }
  // How many have yet to reach the other host.
  virtual std::uint64_t unacknowledged() = 0;
  // Makes the destructor reset the connection instead of closing it in order.
  virtual void reset_on_close() {}
  // The other end is probably gone, though its reset may have been lost, so ask it soon.
  virtual void expect_end() {}
  // Called a few times a second, to notice a link that has gone silent.
  virtual void check_pulse(Clock::time_point now) = 0;

  // Changes only in a `read` that finds nothing more, or in `check_pulse`.
  State state = State::open;
  void* owner = nullptr;
};

class NetBackend {
 public:
  virtual ~NetBackend() = default;

  // Networks are numbered in the order of these calls. The rate is 0 if unknown. Returns the port.
  virtual std::uint16_t listen(const Endpoint& address, double bytes_per_second) = 0;
  virtual void set_rate(int network, double bytes_per_second) = 0;
  virtual std::unique_ptr<Wire> dial(int network, const Endpoint& peer) = 0;
  // Whether an answer on the same connection saves the network an acknowledgement.
  virtual bool gains_by_half_duplex() const { return false; }
  // Appends the wires that need a `read` or have room. True if any has less at risk than before.
  virtual bool poll(std::vector<Wire*>& ready) = 0;
  // The next caller that `poll` has noticed, or null. Throws if no descriptor is free for it.
  virtual std::unique_ptr<Wire> accept() = 0;
  // A descriptor that becomes readable when `poll` has news, or -1 if it already has.
  virtual int arm() = 0;
  // The rank has left. Other threads may still call, but nothing need move any more.
  virtual void stop() {}
};

std::unique_ptr<NetBackend> make_backend(const Settings& settings);
std::unique_ptr<NetBackend> make_tcp_backend(Seconds keep_alive);
std::unique_ptr<NetBackend> make_ucx_backend(Seconds keep_alive);

}  // namespace shoal::detail
