// Writes an SVG picture. A target that includes this must link fmt.
#pragma once

#include <fmt/core.h>

#include <bit>
#include <string>
#include <string_view>

namespace shoal {
inline namespace support {

// What is left empty or 0 is inherited from the group or the picture.
struct SvgStyle {
  std::string_view css_class{};
  std::string_view fill{};
  std::string_view stroke{};
  double stroke_width = 0;
  std::string_view dashes{};
  double opacity = 0;
  std::string_view font{};
  double font_size = 0;
  std::string_view anchor{};  // "start", "middle" or "end".
  bool bold = false;
};

// Later elements cover earlier ones. Every string is escaped, and so may hold any bytes.
class Svg {
 public:
  void text(double x, double y, std::string_view content, const SvgStyle& style = {}) {
    body_ += fmt::format("<text x=\"{:.1f}\" y=\"{:.1f}\"{}>{}</text>\n", x, y, attributes(style),
                         escaped(content));
  }
  void rect(double x, double y, double width, double height, const SvgStyle& style) {
    add(fmt::format(R"(rect x="{:.1f}" y="{:.1f}" width="{:.1f}" height="{:.1f}")", x, y, width,
                    height),
        style);
  }
  void circle(double x, double y, double radius, const SvgStyle& style) {
    add(fmt::format(R"(circle cx="{:.1f}" cy="{:.1f}" r="{}")", x, y, radius), style);
  }
  void path(std::string_view commands, const SvgStyle& style) {
    add("path d=\"" + escaped(commands) + '"', style);
  }
  void polyline(std::string_view points, const SvgStyle& style) {
    add(R"(polyline stroke-linejoin="round" points=")" + escaped(points) + '"', style);
  }
  void begin_group(const SvgStyle& style) { body_ += "<g" + attributes(style) + ">\n"; }
  void end_group() { body_ += "</g>\n"; }

  // The whole picture, on a white background.
  std::string document(double width, double height, const SvgStyle& style,
                       std::string_view title = {}) const {
    return fmt::format(
        R"(<svg xmlns="http://www.w3.org/2000/svg" width="{0:.0f}" height="{1:.0f}" )"
        "viewBox=\"0 0 {0:.0f} {1:.0f}\"{2}>\n{3}"
        "<rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{4}</svg>\n",
        width, height, attributes(style),
        title.empty() ? "" : "<title>" + escaped(title) + "</title>\n", body_);
  }

 private:
  void add(const std::string& element, const SvgStyle& style) {
    body_ += "<" + element + attributes(style) + "/>\n";
  }

  static std::string attributes(const SvgStyle& style) {
    const auto text = [](const char* name, std::string_view value) {
      return value.empty() ? "" : fmt::format(" {}=\"{}\"", name, escaped(value));
    };
    const auto number = [](const char* name, double value) {
      return value == 0 ? "" : fmt::format(" {}=\"{:.3g}\"", name, value);
    };
    return text("class", style.css_class) + text("fill", style.fill) +
           text("stroke", style.stroke) + number("stroke-width", style.stroke_width) +
           text("stroke-dasharray", style.dashes) + number("opacity", style.opacity) +
           text("font-family", style.font) + number("font-size", style.font_size) +
           text("text-anchor", style.anchor) + text("font-weight", style.bold ? "bold" : "");
  }

  // The bytes of the first character, or 0 if it is not UTF-8 or XML does not allow it.
  static std::size_t character_length(std::string_view text) {
    const auto lead = static_cast<unsigned char>(text[0]);
    const std::size_t length = std::countl_one(lead);
    if (length == 0) return lead >= ' ' || lead == '\t' || lead == '\n' ? 1 : 0;
    if (length < 2 || length > 4 || length > text.size()) return 0;
    char32_t code = lead & (0x7f >> length);
    for (const char next : text.substr(1, length - 1)) {
      if ((next & 0xc0) != 0x80) return 0;
      code = code << 6 | (next & 0x3f);
    }
    const std::size_t needed = code < 0x80 ? 1 : code < 0x800 ? 2 : code < 0x10000 ? 3 : 4;
    const bool reserved = (code >= 0xd800 && code < 0xe000) || code == 0xfffe || code == 0xffff;
    return length == needed && !reserved && code <= 0x10ffff ? length : 0;
  }

  // One bad byte would make a viewer reject the whole file, so each becomes "?".
  static std::string escaped(std::string_view text) {
    constexpr std::string_view special = "<>&\"";
    constexpr std::string_view entities[] = {"&lt;", "&gt;", "&amp;", "&quot;"};
    std::string safe;
    while (!text.empty()) {
      const std::size_t length = character_length(text);
      const std::size_t entity = special.find(text[0]);
      safe += length == 0               ? "?"
              : entity < special.size() ? entities[entity]
                                        : text.substr(0, length);
      text.remove_prefix(length == 0 ? 1 : length);
    }
    return safe;
  }

  std::string body_;
};

}  // namespace support
}  // namespace shoal
