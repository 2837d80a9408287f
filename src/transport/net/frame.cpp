#include "transport/net/frame.hpp"

#include <cstring>

#include "transport/net/status_snapshot.hpp"
#include "transport/shm/teardown.hpp"

namespace shoal::detail {
namespace {

bool is_valid(Signature signature) {
  return static_cast<int>(signature.collective()) < collective_count &&
         static_cast<int>(signature.type()) < data_type_count;
}

bool is_valid(const Frame& frame) {
  using Kind = Frame::Kind;
  if (frame.channel_set >= max_channel_sets || (frame.sequence != 0 && frame.kind != Kind::data))
    return false;
  switch (frame.kind) {
    case Kind::data: return frame.bytes <= Frame::largest_data && is_valid(frame.signature);
    case Kind::snapshot: return frame.bytes == 0 || frame.bytes == sizeof(StatusSnapshot);
    case Kind::teardown: return frame.bytes == sizeof(Teardown);
    case Kind::blob: return frame.bytes <= ControlPlane::largest_blob;
    case Kind::report: return frame.bytes <= Frame::largest_report;
    case Kind::report_request:
    case Kind::connected:
    case Kind::retired:
    case Kind::retired_ack:
    case Kind::lost_peer:
    case Kind::credit:
    case Kind::probe:
    case Kind::close: return frame.bytes == 0;
  }
  return false;
}

}  // namespace

std::optional<Frame> Frame::decode(std::span<const std::byte> header) {
  Frame frame{};
  if (header.size() < sizeof frame) return std::nullopt;
  std::memcpy(&frame, header.data(), sizeof frame);
  return is_valid(frame) ? std::optional(frame) : std::nullopt;
}

}  // namespace shoal::detail
