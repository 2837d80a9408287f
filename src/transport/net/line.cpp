#include "transport/net/line.hpp"

namespace shoal::detail {

bool Line::advance_handshake() {
  bool moved = false;
  while (is_open()) {
    std::size_t written = 0;
    if (const auto output = handshake->output(); !output.empty()) {
      const iovec piece{const_cast<std::byte*>(output.data()), output.size()};
      handshake->sent(written = wire()->write({&piece, 1}));
      wire()->watch_room(!handshake->output().empty());
    }
    std::size_t read = 0;
    if (const auto input = handshake->input(); !input.empty()) {
      const iovec piece{input.data(), input.size()};
      handshake->received(read = wire()->read({&piece, 1}));
    }
    moved |= written + read != 0;
    if (read == 0) break;
  }
  return moved;
}

}  // namespace shoal::detail
