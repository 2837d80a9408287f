// Ordered byte streams between hosts, with no blocking. TCP implements them, and a decorator may
// wrap that.
#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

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
  broken,    // Never a stream's state: the `MessageTransport` cannot reach the peer.
  invalid,   // This end could not authenticate or process the input.
  altered,   // The input failed TLS's integrity check.
  reported,  // Never a stream's state: a third rank has lost the peer.
};

// What `NetBackend::poll` reports. It is no pointer, since another thread may destroy the stream at
// any moment. A listener's tag is the number of its network.
using StreamTag = std::uint64_t;

// For one thread at a time.
class ByteStream {
 public:
  virtual ~ByteStream() = default;
  // From now on, `NetBackend::poll` gives this tag whenever the stream is readable.
  virtual void report_as(StreamTag tag) = 0;
  // Both return the bytes moved, which may be 0, as while the stream is still connecting. What
  // `write` has taken must arrive even if this process ends, given that the peer sends nothing.
  virtual std::size_t write(std::span<const iovec> pieces) = 0;
  virtual std::size_t read(std::span<const iovec> pieces) = 0;
  // Whether `read` would return bytes that `NetBackend::poll` does not report, as under TLS.
  virtual bool has_buffered_input() const { return false; }
  // Sets whether `NetBackend::poll` also reports this stream when `write` would take more.
  virtual void watch_writable(bool wanted) = 0;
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
};

// After the last `listen`, any number of threads may use it at once.
class NetBackend {
 public:
  virtual ~NetBackend() = default;

  // Networks are numbered in the order of these calls. The rate is 0 if unknown. Returns the port.
  virtual std::uint16_t listen(const Endpoint& address, double bytes_per_second) = 0;
  virtual void set_rate(int network, double bytes_per_second) = 0;
  virtual std::unique_ptr<ByteStream> dial(int network, const Endpoint& peer) = 0;
  // Fills in the tags of ready streams and listeners, and returns their number.
  virtual std::size_t poll(std::span<StreamTag> ready) = 0;
  // The network's next incoming stream, or null. Throws if no descriptor is free.
  virtual std::unique_ptr<ByteStream> accept(int network) = 0;
  // It is readable whenever `poll` has something to report.
  virtual int descriptor() const = 0;
};

std::unique_ptr<NetBackend> make_tcp_backend(Seconds keep_alive);

}  // namespace shoal::detail
