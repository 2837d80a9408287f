#include "rank_table/source.hpp"

#include <iconv.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <utility>

#include "base/fail.hpp"

namespace shoal::detail::rank_table {
namespace {

using namespace std::string_view_literals;

// The no-break, zero-width and ideographic spaces, and the byte-order mark.
constexpr std::array wide_spaces{"\u00A0"sv, "\u200B"sv, "\u3000"sv, "\uFEFF"sv};
constexpr std::size_t max_quoted_bytes = 80;

bool is_ascii_space(char c) { return c == ' ' || (c >= '\t' && c <= '\r'); }

// Moves `offset` back to the start of the UTF-8 character that it lies in.
std::size_t character_start(std::string_view text, std::size_t offset) {
  for (int step = 0; step < 3 && offset > 0 && offset < text.size(); ++step) {
    if ((text[offset] & 0xC0) == 0x80) --offset;
  }
  return offset;
}

// The name of the encoding, or null for UTF-8. A table starts with an ASCII character, so UTF-16
// can be detected even without a byte-order mark.
const char* wide_encoding(std::string_view bytes) {
  if (bytes.starts_with("\xFF\xFE\0\0"sv)) return "UTF-32LE";
  if (bytes.starts_with("\0\0\xFE\xFF"sv)) return "UTF-32BE";
  if (bytes.size() < 2) return nullptr;
  if (bytes.starts_with("\xFF\xFE") || (bytes[0] != 0 && bytes[1] == 0)) return "UTF-16LE";
  if (bytes.starts_with("\xFE\xFF") || (bytes[0] == 0 && bytes[1] != 0)) return "UTF-16BE";
  return nullptr;
}

std::string to_utf8(std::string_view name, std::string bytes, const char* encoding) {
  iconv_t opened = iconv_open("UTF-8", encoding);
  if (reinterpret_cast<std::intptr_t>(opened) == -1) {
    refuse_file(name, fmt::format("this system cannot decode {}. Save it as UTF-8.", encoding));
  }
  const std::unique_ptr<void, int (*)(iconv_t)> converter(opened, iconv_close);
  std::string text(bytes.size() / 2 * 3, '\0');
  char* in = bytes.data();
  char* out = text.data();
  std::size_t in_left = bytes.size();
  std::size_t out_left = text.size();
  iconv(converter.get(), &in, &in_left, &out, &out_left);
  if (in_left != 0) {
    refuse_file(name, fmt::format("the file is binary or damaged: it starts like {} text, but "
                                  "byte {} is not valid there.",
                                  encoding, bytes.size() - in_left));
  }
  text.resize(text.size() - out_left);
  return text;
}

}  // namespace

void refuse_file(std::string_view name, std::string_view reason) {
  fail(ErrorCode::invalid_argument, "rank table {}: {}", name, reason);
}

SourceText::SourceText(std::string_view name, std::string bytes) : name_(name) {
  const char* encoding = wide_encoding(bytes);
  text_ = encoding != nullptr ? to_utf8(name, std::move(bytes), encoding) : std::move(bytes);
  // The JSON parser would take a zero byte for the end, and ignore the rest.
  if (text_.find('\0') != std::string::npos) {
    refuse_file(name, "the file is binary, not JSON text: it contains zero bytes.");
  }
}

std::size_t SourceText::line(std::size_t offset) const {
  std::size_t number = 1;
  for (std::size_t i = 0; i < std::min(offset, text_.size()); ++i) {
    if (text_[i] == '\n' || (text_[i] == '\r' && text_[i + 1] != '\n')) ++number;
  }
  return number;
}

std::string SourceText::excerpt(std::size_t offset) const {
  const std::size_t start = character_start(text_, offset - std::min(offset, max_quoted_bytes / 2));
  std::string_view part = text().substr(start, 2 * max_quoted_bytes);
  part = part.substr(0, part.find_first_of("\r\n", offset - start));
  // With no line end, npos + 1 is 0.
  part.remove_prefix(part.find_last_of("\r\n") + 1);
  return printable(trim(part));
}

std::size_t space_at(std::string_view text) {
  if (text.empty()) return 0;
  if ((text[0] & 0x80) == 0) return is_ascii_space(text[0]) ? 1 : 0;
  for (const std::string_view space : wide_spaces) {
    if (text.starts_with(space)) return space.size();
  }
  return 0;
}

std::string_view trim(std::string_view text) {
  while (const std::size_t length = space_at(text)) text.remove_prefix(length);
  while (!text.empty()) {
    const std::string_view last = text.substr(character_start(text, text.size() - 1));
    if (space_at(last) != last.size()) break;
    text.remove_suffix(last.size());
  }
  return text;
}

std::string fold_case(std::string_view text) {
  std::string folded(trim(text));
  for (char& c : folded) {
    if (c >= 'A' && c <= 'Z') c += 'a' - 'A';
  }
  return folded;
}

std::string printable(std::string_view text) {
  const std::string_view kept = text.substr(0, character_start(text, max_quoted_bytes));
  // fmt escapes what cannot be printed, but also the quotes, which read better as they were typed.
  const std::string escaped = fmt::format("{:?}", kept);
  std::string result;
  for (std::size_t i = 1; i + 1 < escaped.size(); ++i) {
    if (escaped[i] == '\\' && (escaped[i + 1] == '"' || escaped[i + 1] == '\\')) ++i;
    result += escaped[i];
  }
  return kept.size() < text.size() ? result + "..." : result;
}

}  // namespace shoal::detail::rank_table
