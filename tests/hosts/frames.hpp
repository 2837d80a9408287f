// Helpers for tests that write the network's frames and handshakes themselves.
#pragma once

#include <string>

#include "transport/net/frame.hpp"
#include "transport/net/handshake.hpp"

namespace shoal::test {

using detail::Frame;
using Kind = Frame::Kind;

template <class T>
std::string bytes_of(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

// Returns all of this end's pending output, and marks it as sent.
inline std::string take_output(detail::Handshake& end) {
  const auto output = end.output();
  end.sent(output.size());
  return {reinterpret_cast<const char*>(output.data()), output.size()};
}

}  // namespace shoal::test
