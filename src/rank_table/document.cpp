#include "rank_table/document.hpp"

#include <algorithm>
#include <array>
#include <istream>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/bounds.hpp"
#include "rank_table/sanitize.hpp"

namespace shoal::detail::rank_table {
namespace {

using Json = nlohmann::json;
using Kind = JsonNode::Kind;

constexpr std::size_t max_depth = 32;
constexpr int levels_per_rank = 8;

// What a JSON object describes, in any of the formats.
enum ObjectType : std::size_t {
  none,
  table,
  server,
  device,
  pod,
  pod_server,
  group,
  instance,
  instance_device,
  server_group,
  listed_rank,
  level,
  object_types
};

struct SchemaField {
  ObjectType owner;
  std::string_view key;
  ObjectType entries = none;  // If the value is a list, the type of its entries.
};

constexpr SchemaField schema[] = {
    {table, "status"},
    {table, "version"},
    {table, "server_count"},
    {table, "server_list", server},
    {table, "super_pod_list", pod},
    {table, "group_count"},
    {table, "group_list", group},
    {table, "server_group_list", server_group},
    {table, "rank_count"},
    {table, "rank_list", listed_rank},
    {server_group, "server_count"},
    {server_group, "server_list", server},
    {server_group, "super_pod_list", pod},
    {listed_rank, "rank_id"},
    {listed_rank, "device_id"},
    {listed_rank, "host_ip"},
    {listed_rank, "host_port"},
    {listed_rank, "level_list", level},
    {level, "net_layer"},
    {level, "net_instance_id"},
    {server, "server_id"},
    {server, "host_ip"},
    {server, "host_port"},
    {server, "device", device},
    {device, "device_id"},
    {device, "rank_id"},
    {device, "host_port"},
    {pod, "super_pod_id"},
    {pod, "server_list", pod_server},
    {pod_server, "server_id"},
    {group, "device_count"},
    {group, "instance_count"},
    {group, "instance_list", instance},
    {instance, "server_id"},
    {instance, "host_ip"},
    {instance, "host_port"},
    {instance, "rank_id"},
    {instance, "devices", instance_device},
    {instance_device, "device_id"},
    {instance_device, "rank_id"},
    {instance_device, "host_port"},
};

// nlohmann's SAX events carry no position, so the parser reads through a buffer that can tell it.
class PositionedBuffer : public std::streambuf {
 public:
  explicit PositionedBuffer(std::string& text) {
    setg(text.data(), text.data(), text.data() + text.size());
  }

  std::size_t last_read() const { return gptr() - eback() - 1; }
};

// Extracts the cause from one of nlohmann's messages, which also quote input of any length.
std::string syntax_cause(std::string_view message) {
  if (message.starts_with("[json.exception.out_of_range")) return "the number is too large";
  message = message.substr(0, message.find("; last read"));
  const std::size_t dash = message.find(" - ");
  return std::string(dash == std::string_view::npos ? message : message.substr(dash + 3));
}

std::string_view syntax_advice(std::string_view cause, char found) {
  if (cause.find("UTF-8") != std::string_view::npos) return " Save the file as UTF-8.";
  if (found == '\n' || found == '\r') return " Is a closing quote missing?";
  if (cause.starts_with("invalid literal")) {
    return (found & 0x80) != 0 ? " Replace curly quotes and full-width punctuation with ASCII."
                               : " Keys and text need double quotes.";
  }
  if (cause.ends_with("expected end of input")) return " Something follows the end of the table.";
  if ((found == '"' || found == '{') && (cause.ends_with("'}'") || cause.ends_with("']'"))) {
    return " Is a comma missing before this?";
  }
  return "";
}

// Builds the tree from nlohmann's SAX events.
class TreeBuilder {
 public:
  TreeBuilder(const SourceText& source, const PositionedBuffer& input)
      : source_(source), input_(input) {}

  JsonNode finish() { return std::move(root_); }

  bool null() { return scalar(Kind::null, "null"); }
  bool boolean(bool value) { return scalar(Kind::literal, value ? "true" : "false"); }
  bool number_integer(std::int64_t value) { return scalar(Kind::literal, std::to_string(value)); }
  bool number_unsigned(std::uint64_t value) { return scalar(Kind::literal, std::to_string(value)); }
  bool number_float(double, std::string text) {
    // The lexer has put in the decimal point of the program's locale.
    std::ranges::replace(text, ',', '.');
    return scalar(Kind::literal, text);
  }
  bool string(const std::string& text) { return scalar(Kind::string, text); }
  bool binary(const Json::binary_t&) { return false; }  // JSON text has no such values.
  bool start_object(std::size_t) { return open(Kind::object); }
  bool start_array(std::size_t) { return open(Kind::list); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }

  bool key(const std::string& text) {
    field_ = nullptr;
    if (open_.back().type == none) return true;
    const std::string key = fold_case(text);
    for (const SchemaField& field : schema) {
      if (field.owner == open_.back().type && field.key == key) field_ = &field;
    }
    return true;
  }

  bool parse_error(std::size_t position, const std::string&, const Json::exception& error) {
    const std::string_view text = source_.text();
    if (position > text.size()) {
      source_.refuse(text.size() - 1,
                     "invalid JSON: unexpected end of the file. It is cut short, or a closing "
                     "quote or bracket is missing.");
    }
    const std::size_t offset = position - 1;
    const std::string cause = syntax_cause(error.what());
    source_.refuse(offset, "invalid JSON near `{}`: {}.{}", source_.excerpt(offset), cause,
                   syntax_advice(cause, text[offset]));
  }

 private:
  // An object or list whose end has not been read. `type` is that of the object or of the list's
  // entries, and is `none` if the content is dropped. Only the innermost container grows, so `node`
  // stays valid.
  struct OpenContainer {
    JsonNode* node = nullptr;
    ObjectType type = none;
  };

  // Puts a value into the tree, unless the formats have no place for it.
  OpenContainer add(Kind kind, std::string_view text) {
    const auto node = [&](std::string_view key) {
      return JsonNode{kind, key, std::string(text), input_.last_read(), {}};
    };
    if (open_.empty()) return {&(root_ = node({})), kind == Kind::object ? table : none};

    const auto [parent, type] = open_.back();
    if (type == none) return {};
    if (parent->kind == Kind::list) {
      // No other kind of entry can outnumber the ranks, since each stands for at least one.
      if (++entries_[type] > (type == level ? levels_per_rank : 1) * max_ranks) {
        source_.refuse(input_.last_read(), "\"{}\" takes the table over the limit of 65,536 ranks.",
                       parent->key);
      }
      return {&parent->children.emplace_back(node({})), kind == Kind::object ? type : none};
    }
    if (field_ == nullptr) return {};
    if (const JsonNode* first = parent->member(field_->key)) {
      check_repeat(*first, node(field_->key));
      return {};
    }
    return {&parent->children.emplace_back(node(field_->key)),
            kind == Kind::list ? field_->entries : none};
  }

  void check_repeat(const JsonNode& first, const JsonNode& second) const {
    if (!first.text.empty() && first.text == second.text) return;
    source_.refuse(second.offset, "{} repeats a key: the same object has {} on line {}. Keep one.",
                   second.quote(), first.quote(), source_.line(first.offset));
  }

  bool scalar(Kind kind, std::string_view text) {
    add(kind, text);
    return true;
  }

  bool open(Kind kind) {
    if (open_.size() == max_depth) {
      source_.refuse(input_.last_read(), "the nesting is deeper than the limit of {} levels.",
                     max_depth);
    }
    open_.push_back(add(kind, {}));
    return true;
  }

  bool close() {
    open_.pop_back();
    return true;
  }

  const SourceText& source_;
  const PositionedBuffer& input_;
  JsonNode root_;
  std::vector<OpenContainer> open_;
  const SchemaField* field_ = nullptr;  // The last key's field, or null if the schema lacks it.
  std::array<int, object_types> entries_{};  // How many list entries have each type.
};

}  // namespace

const JsonNode* JsonNode::member(std::string_view name) const {
  const auto found = std::ranges::find(children, name, &JsonNode::key);
  return found == children.end() ? nullptr : &*found;
}

const JsonNode* JsonNode::non_empty_member(std::string_view name) const {
  const JsonNode* node = member(name);
  if (node == nullptr || node->kind == Kind::null) return nullptr;
  return node->kind == Kind::string && trim(node->text).empty() ? nullptr : node;
}

std::string JsonNode::quote() const {
  std::string value = printable(text);
  if (kind == Kind::string) value = '"' + value + '"';
  if (kind == Kind::list) value = "[...]";
  if (kind == Kind::object) value = "{...}";
  return key.empty() ? value : fmt::format("\"{}\": {}", key, value);
}

JsonNode parse_document(const SourceText& source) {
  std::string json = sanitize_json(source);
  if (json.find_first_not_of(' ') == std::string::npos) {
    refuse_file(source.name(), trim(source.text()).empty() ? "the file is empty."
                                                           : "the file is empty but for comments.");
  }
  PositionedBuffer input(json);
  std::istream stream(&input);
  TreeBuilder builder(source, input);
  Json::sax_parse(stream, &builder);
  return builder.finish();
}

}  // namespace shoal::detail::rank_table
