#pragma once
#include <cstdlib>
#include <string>
inline long knob(const char* name, long fallback) {
  const char* v = std::getenv((std::string("K_") + name).c_str());
  return v ? std::atol(v) : fallback;
}
