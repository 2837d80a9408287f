// For tests that speak the wire's format themselves.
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

// All that this end has yet to say, which then counts as sent.
inline std::string take_output(detail::Handshake& end) {
  const auto output = end.output();
  end.sent(output.size());
  return {reinterpret_cast<const char*>(output.data()), output.size()};
}

}  // namespace shoal::test
