// Makes a user's text safe to print.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace shoal {
inline namespace support {

// The length of the UTF-8 character that begins `text`. 0 if it is invalid or a control character.
inline std::size_t printable_length(std::string_view text) {
  const auto first = static_cast<unsigned char>(text.front());
  if (first < 0x80) return first >= 0x20 && first != 0x7f ? 1 : 0;
  const std::size_t length = first >= 0xf0 ? 4 : first >= 0xe0 ? 3 : 2;
  if (first < 0xc2 || first > 0xf4 || text.size() < length) return 0;
  char32_t code = first & (0x7f >> length);
  for (const char each : text.substr(1, length - 1)) {
    if ((each & 0xc0) != 0x80) return 0;
    code = code << 6 | (each & 0x3f);
  }
  const char32_t least = length == 2 ? 0xa0 : length == 3 ? 0x800 : 0x10000;
  const bool is_surrogate = code >= 0xd800 && code < 0xe000;
  return code >= least && code <= 0x10ffff && !is_surrogate ? length : 0;
}

// Returns one line of valid UTF-8, with control characters and invalid bytes written as \x1b.
inline std::string printable(std::string_view text) {
  constexpr std::string_view digits = "0123456789abcdef";
  std::string shown;
  while (!text.empty()) {
    if (const std::size_t length = printable_length(text)) {
      shown += text.substr(0, length);
      text.remove_prefix(length);
    } else {
      const auto byte = static_cast<unsigned char>(text.front());
      shown += {'\\', 'x', digits[byte >> 4], digits[byte & 15]};
      text.remove_prefix(1);
    }
  }
  return shown;
}

}  // namespace support
}  // namespace shoal
