// The parsing of frames from streams that are damaged, or cut into arbitrary pieces.
#include "hosts/frames.hpp"

#include <algorithm>
#include <cstring>
#include <random>

#include "support/ranks.hpp"
#include "transport/net/frame_stream.hpp"
#include "transport/net/status_snapshot.hpp"
#include "transport/shm/teardown.hpp"

namespace shoal::test {
namespace {

// Gives out a stream in pieces of random sizes.
class ScriptedStream : public detail::ByteStream {
 public:
  ScriptedStream(std::string_view bytes, std::uint64_t seed) : rest(bytes), random_(seed) {}

  std::size_t read(std::span<const iovec> pieces) override {
    const std::size_t max_bytes = random_() % (std::size_t{2} << random_() % 16);
    std::size_t moved = 0;
    for (const iovec& piece : pieces) {
      moved += rest.copy(static_cast<char*>(piece.iov_base),
                         std::min(piece.iov_len, max_bytes - moved), moved);
    }
    rest.remove_prefix(moved);
    return moved;
  }
  std::size_t write(std::span<const iovec> /*pieces*/) override { return 0; }
  void report_as(detail::StreamTag /*tag*/) override {}
  void watch_writable(bool /*wanted*/) override {}
  std::uint64_t unacknowledged() override { return 0; }
  void check_keepalive(Clock::time_point /*now*/) override {}

  std::string_view rest;

 private:
  std::mt19937_64 random_;
};

// Writes the frames that it is given back into a stream.
struct Recorder final : detail::FrameHandler<detail::FrameStream> {
  void on_header(detail::FrameStream& source, const Frame& frame) override {
    if (frame.bytes > 4 * mib) throw std::length_error("a length was not bounded");
    payload.assign(frame.bytes + guard.size(), guard[0]);
    source.receive_into(payload.data());
  }
  void on_frame(detail::FrameStream& /*source*/, const Frame& frame) override {
    EXPECT_TRUE(payload.ends_with(guard));
    stream += bytes_of(frame) + payload.substr(0, frame.bytes);
  }

  const std::string guard = std::string(64, '#');
  std::string payload;
  std::string stream;
};

// The rules of the format, stated apart from the decoder.
bool is_legal(const Frame& frame) {
  if (frame.kind > Kind::report || frame.channel_set > 9) return false;
  if (frame.sequence != 0 && frame.kind != Kind::data) return false;
  if (frame.kind == Kind::teardown) return frame.bytes == sizeof(detail::Teardown);
  if (frame.kind == Kind::snapshot && frame.bytes == sizeof(detail::StatusSnapshot)) return true;
  if (frame.kind == Kind::blob) return frame.bytes <= 64 * 1024;
  if (frame.kind == Kind::report) return frame.bytes <= 64 * mib;
  if (frame.kind != Kind::data) return frame.bytes == 0;
  return frame.bytes <= 4 * mib && frame.signature.collective() <= Collective::recv &&
         frame.signature.type() <= DataType::boolean;
}

// Up to eight frames, of which about one in ten is damaged.
std::string random_stream(std::mt19937_64& random) {
  std::string stream;
  for (std::size_t frames = 1 + random() % 8; frames > 0; --frames) {
    Frame frame{.kind = random() % 2 == 0 ? Kind::data : static_cast<Kind>(random() % 13),
                .channel_set = static_cast<std::uint8_t>(random() % 9),
                .group = random()};
    if (frame.kind == Kind::data) frame.sequence = random();
    if (frame.kind == Kind::teardown) frame.bytes = sizeof(detail::Teardown);
    if (frame.kind == Kind::snapshot) frame.bytes = random() % 2 * sizeof(detail::StatusSnapshot);
    if (frame.kind == Kind::data || frame.kind == Kind::blob || frame.kind == Kind::report)
      frame.bytes = random() % (std::size_t{1} << random() % 16);
    std::string header = bytes_of(frame);
    if (random() % 10 == 0) header[random() % header.size()] = static_cast<char>(random());
    stream += header;
    for (std::size_t i = 0; i < frame.bytes; i += 8)
      stream += bytes_of(random()).substr(0, frame.bytes - i);
  }
  if (random() % 4 == 0) stream.resize(random() % stream.size());
  return stream;
}

TEST(Frames, ArriveWholeUpToTheFirstIllegalHeaderHoweverTheStreamIsCut) {
  int refused = 0;
  for (std::uint64_t seed = 0; seed < 4000; ++seed) {
    std::mt19937_64 random(seed);
    const std::string stream = random_stream(random);
    std::size_t whole = 0;
    bool legal = true;
    for (Frame frame{}; legal && whole + sizeof frame <= stream.size();) {
      std::memcpy(&frame, &stream[whole], sizeof frame);
      legal = is_legal(frame);
      const auto header = std::as_bytes(std::span(&frame, 1));
      ASSERT_EQ(Frame::decode(header).has_value(), legal) << "seed " << seed;
      ASSERT_FALSE(Frame::decode(header.first(random() % sizeof frame)));
      if (!legal || whole + sizeof frame + frame.bytes > stream.size()) break;
      whole += sizeof frame + frame.bytes;
    }
    refused += legal ? 0 : 1;

    detail::FrameStream connection;
    connection.attach(std::make_unique<ScriptedStream>(stream, seed));
    const auto& script = static_cast<const ScriptedStream&>(*connection.stream());
    Recorder recorder;
    while (connection.is_open() && !script.rest.empty()) connection.receive(recorder);
    ASSERT_EQ(connection.is_open(), legal) << "seed " << seed;
    ASSERT_TRUE(recorder.stream == stream.substr(0, whole)) << "seed " << seed;
  }
  EXPECT_GT(refused, 100);
}

}  // namespace
}  // namespace shoal::test
