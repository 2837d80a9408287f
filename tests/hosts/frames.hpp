// For tests that speak the wire's format themselves.
#pragma once

#include <string>

#include "transport/net/frame.hpp"

namespace shoal::test {

using detail::Frame;
using Kind = Frame::Kind;

template <class T>
std::string bytes_of(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

}  // namespace shoal::test
