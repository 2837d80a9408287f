// TLS streams over a link in memory, which a test can narrow, read and alter.
#include <dlfcn.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>
#include <string>

#include "transport/tls/backend.hpp"

namespace shoal::detail {
namespace {

// One direction of the link.
struct Pipe {
  std::string bytes;  // Written, and not yet read.
  std::size_t capacity = SIZE_MAX;
  int writes = 0;
  bool is_watched = false;  // Its writer waits for room.
};

class PipeStream final : public ByteStream {
 public:
  PipeStream(Pipe& in, Pipe& out) : in_(in), out_(out) {}

  std::size_t write(std::span<const iovec> pieces) override {
    const std::size_t before = out_.bytes.size();
    for (const iovec& piece : pieces) {
      out_.bytes.append(static_cast<const char*>(piece.iov_base),
                        std::min(piece.iov_len, out_.capacity - out_.bytes.size()));
    }
    ++out_.writes;
    return out_.bytes.size() - before;
  }
  std::size_t read(std::span<const iovec> pieces) override {
    const std::size_t bytes =
        in_.bytes.copy(static_cast<char*>(pieces[0].iov_base), pieces[0].iov_len);
    in_.bytes.erase(0, bytes);
    return bytes;
  }
  void report_as(StreamTag /*tag*/) override {}
  void watch_writable(bool wanted) override { out_.is_watched = wanted; }
  std::uint64_t unacknowledged() override { return out_.bytes.size(); }
  void check_keepalive(Clock::time_point /*now*/) override {}

 private:
  Pipe& in_;
  Pipe& out_;
};

class PipeBackend final : public NetBackend {
 public:
  PipeBackend(Pipe& in, Pipe& out) : in_(in), out_(out) {}

  std::unique_ptr<ByteStream> dial(int /*network*/, const Endpoint& /*peer*/) override {
    return accept(0);
  }
  std::unique_ptr<ByteStream> accept(int /*network*/) override {
    return std::make_unique<PipeStream>(in_, out_);
  }
  std::uint16_t listen(const Endpoint& /*address*/, double /*rate*/) override { return 0; }
  void set_rate(int /*network*/, double /*rate*/) override {}
  std::size_t poll(std::span<StreamTag> /*ready*/) override { return 0; }
  int descriptor() const override { return -1; }

 private:
  Pipe& in_;
  Pipe& out_;
};

std::size_t write(ByteStream& stream, std::string bytes, std::size_t first_piece = 0) {
  first_piece = std::min(first_piece, bytes.size());
  return stream.write(std::array{iovec{bytes.data(), first_piece},
                                 iovec{bytes.data() + first_piece, bytes.size() - first_piece}});
}

std::string read(ByteStream& stream, std::size_t most = 20'000) {
  std::string bytes(most, '\0');
  bytes.resize(stream.read(std::array{iovec{bytes.data(), most}}));
  return bytes;
}

std::string read_all(ByteStream& stream) {
  std::string all;
  for (std::string more; !(more = read(stream)).empty();) all += more;
  return all;
}

std::string random_bytes(std::size_t size) {
  std::string bytes(size, '\0');
  std::ranges::generate(bytes, std::mt19937(size));
  return bytes;
}

constexpr TlsSetup no_clear_bytes{{std::byte{1}}, 0, 0};

struct Link {
  explicit Link(const TlsSetup& setup = no_clear_bytes) : Link(setup, setup) {}
  Link(const TlsSetup& dialing, const TlsSetup& accepting)
      : near(make_tls_backend(std::make_unique<PipeBackend>(back, forth), dialing)),
        far(make_tls_backend(std::make_unique<PipeBackend>(forth, back), accepting)) {}

  bool connect() const {
    std::size_t written = 0;
    for (int turn = 0; turn < 5000; ++turn) {
      if (written == 0) written = write(*dialer, "x");
      if (read(*acceptor) == "x") return true;
    }
    return false;
  }

  Pipe forth;
  Pipe back;
  std::unique_ptr<NetBackend> near;
  std::unique_ptr<NetBackend> far;
  std::unique_ptr<ByteStream> dialer = near->dial(0, {});
  std::unique_ptr<ByteStream> acceptor = far->accept(0);
};

TEST(TlsStream, WhatAWriteHasTakenArrivesWithoutTheWriterAndTheRestMayMove) {
  Link link;
  ASSERT_TRUE(link.connect());
  const std::string sent = random_bytes(3'000'000);
  std::mt19937 random(1);
  std::string received;
  std::size_t offered = 0;
  int refusals = 0;
  for (std::size_t taken = 0; taken < sent.size();) {
    link.forth.capacity = 1 + random() % (1 << random() % 19);
    offered = std::min(sent.size(), std::max(offered, taken + 1 + random() % 300'000));
    taken += write(*link.dialer, sent.substr(taken, offered - taken), random() % 40'000);
    refusals += taken < offered ? 1 : 0;
    received += read_all(*link.acceptor);
    ASSERT_GE(received.size(), taken);
  }
  EXPECT_GT(refusals, 10);
  EXPECT_TRUE(received == sent);
}

TEST(TlsStream, CountsOnlyWhatItHasTakenAsUnacknowledged) {
  Link link;
  ASSERT_TRUE(link.connect());
  link.forth.capacity = 1000;
  ASSERT_EQ(write(*link.dialer, "first"), 5U);
  const std::size_t first_record = link.forth.bytes.size();
  ASSERT_EQ(write(*link.dialer, random_bytes(2000)), 0U);
  EXPECT_EQ(link.dialer->unacknowledged(), first_record);
}

TEST(TlsStream, PutsAHeaderAndItsPayloadInOneRecordAndManyRecordsInOneWrite) {
  Link link;
  ASSERT_TRUE(link.connect());
  for (const auto& [bytes, records] : {std::pair{100U, 1U}, std::pair{(128U << 10) + 32, 9U}}) {
    link.forth = {};
    ASSERT_EQ(write(*link.dialer, random_bytes(bytes), 32), bytes);
    EXPECT_EQ(link.forth.writes, 1);
    EXPECT_EQ(link.forth.bytes.size(), bytes + 22 * records);
  }
}

TEST(TlsStream, ReportsInputThatHasLeftTheSocket) {
  Link link;
  ASSERT_TRUE(link.connect());
  write(*link.dialer, "ab");
  write(*link.dialer, "c");
  for (const std::string expected : {"a", "b", "c"}) {
    EXPECT_EQ(read(*link.acceptor, 1), expected);
    EXPECT_EQ(link.forth.bytes, "");
    EXPECT_EQ(link.acceptor->has_buffered_input(), expected != "c");
  }
}

TEST(TlsStream, ChangesItsKeyAndTheReaderNeverWrites) {
  TlsSetup setup = no_clear_bytes;
  setup.records_per_key = 3;
  Link link(setup);
  ASSERT_TRUE(link.connect());
  const std::string sent = random_bytes(10 << 14);
  ASSERT_EQ(write(*link.dialer, sent), sent.size());
  // Ten records, and three KeyUpdate messages of five bytes.
  EXPECT_EQ(link.forth.bytes.size(), sent.size() + 10 * 22 + 3 * (5 + 22));
  EXPECT_TRUE(read_all(*link.acceptor) == sent);
  link.acceptor.reset();
  EXPECT_EQ(link.back.bytes, "");
}

TEST(TlsStream, AnyAlteredOrInjectedByteEndsItAfterTheRecordsBefore) {
  auto* const first_error = [] {
    load_tls();
    return reinterpret_cast<unsigned long (*)()>(
        dlsym(dlopen("libssl.so.3", RTLD_NOW | RTLD_NOLOAD), "ERR_peek_error"));
  }();
  for (std::size_t at = 0; at < 6 + 22; ++at) {
    for (const bool injects : {false, true}) {
      Link link;
      ASSERT_TRUE(link.connect());
      write(*link.dialer, "first");
      const std::size_t position = link.forth.bytes.size() + at;
      write(*link.dialer, "second");
      write(*link.dialer, random_bytes(1000));
      const char wrong = static_cast<char>(link.forth.bytes[position] ^ 1);
      link.forth.bytes.replace(position, injects ? 0 : 1, 1, wrong);
      EXPECT_EQ(read_all(*link.acceptor), "first") << at;
      EXPECT_EQ(link.acceptor->state, StreamState::altered) << at;
      EXPECT_EQ(link.back.bytes, "");
      EXPECT_EQ(first_error(), 0U);
    }
  }
}

TEST(TlsStream, RefusesAnotherKey) {
  Link link(no_clear_bytes, {{std::byte{2}}, 0, 0});
  EXPECT_FALSE(link.connect());
  EXPECT_EQ(link.acceptor->state, StreamState::invalid);
}

TEST(TlsStream, ConnectsAByteAtATime) {
  Link link;
  link.forth.capacity = link.back.capacity = 1;
  EXPECT_TRUE(link.connect());
}

TEST(TlsStream, SendsItsFirstMessagesWithNoRoundTripAndThenSleepsUntilTheAnswer) {
  Link link({{}, 5, 2});
  link.dialer->watch_writable(true);
  EXPECT_TRUE(link.forth.is_watched);
  EXPECT_EQ(write(*link.dialer, "hello, and more"), 5U);
  EXPECT_EQ(link.forth.bytes, "hello");
  EXPECT_EQ(read(*link.acceptor), "hello");
  EXPECT_EQ(write(*link.acceptor, "hi, and more"), 2U);
  EXPECT_EQ(read(*link.dialer), "hi");

  EXPECT_EQ(write(*link.dialer, "secret"), 0U);
  EXPECT_FALSE(link.forth.is_watched);
  EXPECT_EQ(read(*link.acceptor), "");
  EXPECT_EQ(read(*link.dialer), "");
  EXPECT_TRUE(link.forth.is_watched);
  EXPECT_EQ(write(*link.dialer, "secret"), 6U);
  EXPECT_EQ(read(*link.acceptor), "secret");
}

}  // namespace
}  // namespace shoal::detail
