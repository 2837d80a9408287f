// What a network (TCP or UCX) offers: ordered byte streams, with no blocking. Not thread-safe.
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

enum class StreamState : std::uint8_t {
  open,
  closed,  // The other end closed it in order.
  reset,
  refused,   // The other host's TCP refused it, as when nothing listens.
  blocked,   // A firewall or a route rejected it.
  silent,    // Nothing answered within the keepalive limit.
  broken,    // The peer lives, but the backend cannot reach it.
  invalid,   // This end could not authenticate or process the input.
  reported,  // Never a stream's state: a third rank has lost the peer.
};

class ByteStream {
 public:
  virtual ~ByteStream() = default;
  // The handshake is over. From now on, only frames are written and read.
  virtual void authenticated() {}
  // Both return the bytes moved, which may be 0, as while the stream is still connecting.
  virtual std::size_t write(std::span<const iovec> pieces) = 0;
  virtual std::size_t read(std::span<const iovec> pieces) = 0;
  // Whether `read` would return bytes that `NetBackend::poll` does not report, as under TLS.
  virtual bool has_buffered_input() const { return false; }
  // Sets whether `NetBackend::poll` also reports this stream when `write` would take more.
  virtual void watch_writable(bool wanted) = 0;
  // How many of the last bytes written would be lost if this process ended now, given that the peer
  // sends nothing.
  virtual std::uint64_t at_risk() { return 0; }
  // How many of the bytes written have yet to reach the other host.
  virtual std::uint64_t unacknowledged() = 0;
  // Makes the destructor reset the connection instead of closing it in order.
  virtual void reset_on_close() {}
  // The other end is probably gone, but its reset may have been lost. Probes it sooner than usual.
  virtual void expect_end() {}
  // Called a few times a second, to notice a link that has gone silent.
  virtual void check_keepalive(Clock::time_point now) = 0;

  // Changes only in a `read` that finds nothing more, or in `check_keepalive`.
  StreamState state = StreamState::open;
  void* owner = nullptr;
};

class NetBackend {
 public:
  virtual ~NetBackend() = default;

  // Networks are numbered in the order of these calls. The rate is 0 if unknown. Returns the port.
  virtual std::uint16_t listen(const Endpoint& address, double bytes_per_second) = 0;
  virtual void set_rate(int network, double bytes_per_second) = 0;
  virtual std::unique_ptr<ByteStream> dial(int network, const Endpoint& peer) = 0;
  // Whether a reply on the same stream saves the network a separate acknowledgement.
  virtual bool gains_by_half_duplex() const { return false; }
  // Appends the streams that are readable or writable. True if any stream's `at_risk` has fallen.
  virtual bool poll(std::vector<ByteStream*>& ready) = 0;
  // The next incoming stream that `poll` has noticed, or null. Throws if no descriptor is free.
  virtual std::unique_ptr<ByteStream> accept() = 0;
  // Returns a descriptor that becomes readable when `poll` has work, or -1 if it already has.
  virtual int arm() = 0;
  // The rank has left. Other threads may still call, but nothing need move any more.
  virtual void stop() {}
};

std::unique_ptr<NetBackend> make_tcp_backend(Seconds keep_alive);

}  // namespace shoal::detail
