#include "rank_table/table.hpp"

#include <arpa/inet.h>

#include <algorithm>
#include <charconv>
#include <limits>
#include <map>
#include <utility>

#include "rank_table/document.hpp"
#include "rank_table/file.hpp"

namespace shoal::detail::rank_table {
namespace {

using Kind = JsonNode::Kind;

// A super pod's id is copied to each of its hosts, so this bounds the size of the result.
constexpr std::size_t max_pod_id_bytes = 1024;

// Parses a non-negative integer. It accepts "+3" and "3.0", as spreadsheets and scripts write them.
std::optional<int> to_integer(const JsonNode& node) {
  std::string_view text = trim(node.text);
  if (text.starts_with('+')) text.remove_prefix(1);
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  text.remove_prefix(end - text.data());
  const bool whole =
      text.empty() || (text[0] == '.' && text.find_first_not_of('0', 1) == std::string_view::npos);
  if (error != std::errc() || !whole || value < 0) return std::nullopt;
  return value;
}

// False for masks and placeholders, such as "10.*.*.*", "reserve" and "0.0.0.0".
bool is_address(const std::string& text) {
  in6_addr address{};
  return (inet_pton(AF_INET, text.c_str(), &address) == 1 ||
          inet_pton(AF_INET6, text.c_str(), &address) == 1) &&
         !IN6_IS_ADDR_UNSPECIFIED(&address);
}

class TableReader {
 public:
  explicit TableReader(const SourceText& source) : source_(source) {}

  RankTable read(const JsonNode& root) && {
    if (root.kind != Kind::object) refuse(root, "is not a rank table, which is a JSON object.");
    // These checks come first, since a wrong version or status explains any other error.
    const int version = major_version(root);
    check_status(root);

    const JsonNode& list = main_list(root, version);
    const JsonNode& body = list.key == "server_group_list" ? only_group(list) : root;
    if (list.key == "rank_list") {
      read_ranks(root);
    } else {
      list.key == "group_list" ? read_groups(root) : read_servers(body);
      check_count(body, "server_count", table_.hosts.size(), "the table", "server");
      read_super_pods(body);
    }
    place_ranks();
    return std::move(table_);
  }

 private:
  // A device, in file order.
  struct DeviceEntry {
    const JsonNode* device;
    const JsonNode* rank_id;  // The device's own, its instance's, or null.
    std::size_t rank_offset;  // Added to an instance's `rank_id`, which is its first device's.
    RankTable::Rank placement;
    std::optional<std::uint16_t> port;
  };

  [[noreturn]] void refuse(const JsonNode& node, std::string_view complaint) const {
    source_.refuse(node.offset, "{} {}", node.quote(), complaint);
  }

  const JsonNode& require(const JsonNode& object, std::string_view key,
                          std::string_view owner) const {
    const JsonNode* node = object.member(key);
    if (node == nullptr) source_.refuse(object.offset, "this {} has no \"{}\".", owner, key);
    return *node;
  }

  const std::vector<JsonNode>& object_list(const JsonNode& list) const {
    if (list.kind != Kind::list) refuse(list, "must be a list, in square brackets.");
    for (const JsonNode& entry : list.children) {
      if (entry.kind == Kind::object) continue;
      refuse(entry, fmt::format("in \"{}\" must be an object, in braces.", list.key));
    }
    return list.children;
  }

  const std::vector<JsonNode>& non_empty_object_list(const JsonNode& list) const {
    if (object_list(list).empty())
      source_.refuse(list.offset, "\"{}\": [] has no entries.", list.key);
    return list.children;
  }

  int integer(const JsonNode& node) const {
    if (const auto value = to_integer(node)) return *value;
    refuse(node,
           fmt::format("is not a whole number from 0 to {}.", std::numeric_limits<int>::max()));
  }

  // A one-line text value, or empty if the key is absent.
  std::string name(const JsonNode& object, std::string_view key) const {
    const JsonNode* node = object.non_empty_member(key);
    if (node == nullptr) return {};
    const std::string_view text = trim(node->text);
    const auto is_control = [](unsigned char c) { return c < ' ' || c == 0x7F; };
    if (text.empty() || std::ranges::any_of(text, is_control)) {
      refuse(*node, "must be one line of text.");
    }
    return std::string(text);
  }

  // Nothing if the port is absent, masked or a placeholder such as "reserve".
  std::optional<std::uint16_t> port(const JsonNode& object) const {
    const JsonNode* node = object.non_empty_member("host_port");
    const int value = node != nullptr ? to_integer(*node).value_or(0) : 0;
    if (value == 0) return std::nullopt;
    if (value > 65535) refuse(*node, "is not a port: the highest is 65535.");
    return static_cast<std::uint16_t>(value);
  }

  // 0 if the table has no version.
  int major_version(const JsonNode& root) const {
    const JsonNode* node = root.non_empty_member("version");
    if (node == nullptr) return 0;
    std::string version = fold_case(node->text);
    if (version.starts_with('v')) version.erase(0, 1);
    if (version == "1" || version == "1.0" || version == "1.2") return 1;
    if (version == "2" || version == "2.0") return 2;
    refuse(*node,
           "is not supported. Shoal reads versions 1.0, 1.2 and 2.0, and tables without one.");
  }

  // The list that holds the ranks. Where there are several, the version says which counts.
  const JsonNode& main_list(const JsonNode& root, int version) const {
    if (const JsonNode* ranks = root.non_empty_member("rank_list"); ranks && version == 2) {
      return *ranks;
    }
    const JsonNode* first = nullptr;
    for (const char* key : {"server_list", "server_group_list", "group_list", "rank_list"}) {
      const JsonNode* list = root.non_empty_member(key);
      if (list != nullptr && first != nullptr && version == 0) {
        refuse(*list, fmt::format(R"(stands beside a "{}", and no "version" says which counts.)",
                                  first->key));
      }
      if (first == nullptr) first = list;
    }
    if (version == 2) {
      refuse(*root.member("version"), R"(needs a "rank_list", but the table has none.)");
    }
    if (first == nullptr) {
      refuse_file(source_.name(),
                  R"(the table has neither a "server_list" nor a "group_list", "rank_list" or )"
                  R"("server_group_list".)");
    }
    return *first;
  }

  const JsonNode& only_group(const JsonNode& list) const {
    const auto& groups = non_empty_object_list(list);
    if (groups.size() > 1) {
      refuse(list, fmt::format("makes this a global rank table, of {} groups that each count their "
                               "own ranks. A job needs the table of one group.",
                               groups.size()));
    }
    require(groups[0], "server_list", "group");
    return groups[0];
  }

  void check_status(const JsonNode& root) const {
    const JsonNode* status = root.member("status");
    if (status == nullptr || fold_case(status->text) == "completed") return;
    refuse(*status, R"(means that the table is not ready. A finished table says "completed".)");
  }

  void check_count(const JsonNode& object, std::string_view key, std::size_t actual,
                   std::string_view owner, std::string_view noun) const {
    const JsonNode* count = object.non_empty_member(key);
    if (count == nullptr || std::cmp_equal(integer(*count), actual)) return;
    refuse(*count,
           fmt::format("is wrong: {} lists {} {}{}.", owner, actual, noun, actual == 1 ? "" : "s"));
  }

  void read_servers(const JsonNode& root) {
    for (const JsonNode& server : non_empty_object_list(*root.member("server_list"))) {
      add_devices(server, require(server, "device", "server"), table_.hosts.size());
    }
    for (const DeviceEntry& entry : entries_) require(*entry.device, "rank_id", "device");
  }

  void read_groups(const JsonNode& root) {
    const auto& groups = non_empty_object_list(*root.member("group_list"));
    check_count(root, "group_count", groups.size(), "the table", "group");
    std::map<std::string, std::size_t> host_by_id;
    for (const JsonNode& group : groups) {
      const auto& instances = object_list(require(group, "instance_list", "group"));
      check_count(group, "instance_count", instances.size(), "its group", "instance");
      const std::size_t before = entries_.size();
      for (const JsonNode& instance : instances) {
        const std::string id = fold_case(name(instance, "server_id"));
        if (id.empty() && (groups.size() > 1 || instances.size() > 1)) {
          refuse(require(instance, "server_id", "instance"),
                 "does not name the instance's server.");
        }
        const std::size_t host = host_by_id.try_emplace(id, host_by_id.size()).first->second;
        add_devices(instance, require(instance, "devices", "instance"), host);
      }
      check_count(group, "device_count", entries_.size() - before, "its group", "device");
    }
    if (entries_.empty()) refuse(*root.member("group_list"), "has no instances.");
  }

  // Version 2.0 names no servers. Layer 0 is the chassis, so its ranks are taken for one host.
  void read_ranks(const JsonNode& root) {
    const auto& ranks = non_empty_object_list(*root.member("rank_list"));
    check_count(root, "rank_count", ranks.size(), "the table", "rank");
    std::map<std::string, std::size_t> host_by_id;
    for (const JsonNode& rank : ranks) {
      const std::string id = chassis_of(rank);
      if (id.empty() && ranks.size() > 1) {
        source_.refuse(rank.offset, R"(this rank's "level_list" has no "net_instance_id" for )"
                                    R"("net_layer" 0, which says what host it is on.)");
      }
      const std::size_t host =
          host_by_id.try_emplace(fold_case(id), host_by_id.size()).first->second;
      if (host == table_.hosts.size()) table_.hosts.emplace_back().id = id;
      note_address(rank, host);
      entries_.push_back({&rank,
                          &require(rank, "rank_id", "rank"),
                          0,
                          {static_cast<int>(host), integer(require(rank, "device_id", "rank"))},
                          port(rank)});
    }
  }

  // Empty if the rank names none.
  std::string chassis_of(const JsonNode& rank) const {
    const JsonNode* levels = rank.non_empty_member("level_list");
    if (levels == nullptr) return {};
    const JsonNode* chassis = nullptr;
    for (const JsonNode& level : object_list(*levels)) {
      const JsonNode& layer = require(level, "net_layer", "level");
      if (integer(layer) != 0) continue;
      if (chassis != nullptr) refuse(layer, R"(is given twice in one "level_list".)");
      chassis = &level;
    }
    return chassis != nullptr ? name(*chassis, "net_instance_id") : "";
  }

  void note_address(const JsonNode& owner, std::size_t host) {
    const std::string address = name(owner, "host_ip");
    std::string& known = table_.hosts[host].address;
    if (known.empty() && is_address(address)) known = address;
  }

  // `owner` is a server or an instance. `index` is a known host's, or the next one for a new host.
  void add_devices(const JsonNode& owner, const JsonNode& devices, std::size_t index) {
    if (index == table_.hosts.size()) table_.hosts.emplace_back().id = name(owner, "server_id");
    note_address(owner, index);
    const auto owner_port = port(owner);
    const JsonNode* first_rank = owner.non_empty_member("rank_id");
    std::size_t rank_offset = 0;
    for (const JsonNode& device : non_empty_object_list(devices)) {
      const RankTable::Rank placement{static_cast<int>(index),
                                      integer(require(device, "device_id", "device"))};
      const auto own_port = port(device);
      DeviceEntry entry{&device, first_rank, rank_offset++, placement,
                        own_port ? own_port : owner_port};
      if (const JsonNode* own_rank = device.member("rank_id")) {
        entry.rank_id = own_rank;
        entry.rank_offset = 0;
      }
      entries_.push_back(entry);
    }
  }

  void read_super_pods(const JsonNode& root) {
    const JsonNode* pods = root.non_empty_member("super_pod_list");
    if (pods == nullptr) return;
    // Servers whose masked ids are equal are matched in file order.
    std::multimap<std::string, RankTable::Host*> unplaced;
    for (RankTable::Host& host : table_.hosts) unplaced.emplace(fold_case(host.id), &host);
    for (const JsonNode& pod : object_list(*pods)) {
      const std::string pod_id = name(pod, "super_pod_id");
      if (pod_id.size() > max_pod_id_bytes) {
        refuse(*pod.member("super_pod_id"),
               fmt::format("is longer than {} bytes.", max_pod_id_bytes));
      }
      for (const JsonNode& server : object_list(require(pod, "server_list", "super pod"))) {
        const JsonNode& id = require(server, "server_id", "server");
        const std::string folded = fold_case(id.text);
        const auto match = unplaced.lower_bound(folded);
        if (match == unplaced.end() || match->first != folded) {
          refuse(id, "is not one of the table's servers, or is already in a super pod.");
        }
        match->second->super_pod = pod_id;
        unplaced.erase(match);
      }
    }
  }

  // The rank of each entry. Either all of them state it, or they follow file order.
  std::vector<std::size_t> claimed_ranks() const {
    const bool stated = std::ranges::any_of(entries_, &DeviceEntry::rank_id);
    std::vector<std::size_t> ranks;
    ranks.reserve(entries_.size());
    for (const DeviceEntry& entry : entries_) {
      if (!stated) {
        ranks.push_back(ranks.size());
      } else if (entry.rank_id == nullptr) {
        source_.refuse(entry.device->offset,
                       R"(this device's instance has no "rank_id", though others have one.)");
      } else {
        ranks.push_back(entry.rank_offset == 0 ? integer(*entry.rank_id) : ranks.back() + 1);
      }
    }
    return ranks;
  }

  void place_ranks() {
    const std::vector<std::size_t> ranks = claimed_ranks();
    const std::size_t size = ranks.size();
    std::vector<const DeviceEntry*> by_rank(size);
    std::optional<std::size_t> unplaced_entry;
    for (std::size_t i = 0; i < size; ++i) {
      if (ranks[i] < size && by_rank[ranks[i]] == nullptr) {
        by_rank[ranks[i]] = &entries_[i];
      } else if (!unplaced_entry) {
        unplaced_entry = i;
      }
    }
    if (unplaced_entry) refuse_rank(entries_[*unplaced_entry], ranks[*unplaced_entry], by_rank);

    for (const DeviceEntry* entry : by_rank) {
      table_.ranks.push_back(entry->placement);
      RankTable::Host& host = table_.hosts[entry->placement.host];
      if (!host.port) host.port = entry->port;
    }
    for (RankTable::Host& host : table_.hosts) {
      if (host.address.empty() && is_address(host.id)) host.address = host.id;
    }
  }

  // There are as many ranks as entries, so a repeated or out-of-range rank leaves another missing.
  [[noreturn]] void refuse_rank(const DeviceEntry& entry, std::size_t rank,
                                const std::vector<const DeviceEntry*>& by_rank) const {
    const auto missing = std::find(by_rank.begin(), by_rank.end(), nullptr) - by_rank.begin();
    const std::string fault = rank < by_rank.size()
                                  ? fmt::format("repeats rank {} from line {}", rank,
                                                source_.line(by_rank[rank]->rank_id->offset))
                                  : "is out of range";
    const std::string device =
        entry.rank_offset == 0 ? "" : fmt::format("gives a later device rank {}, which ", rank);
    refuse(*entry.rank_id,
           fmt::format("{}{}, and rank {} is missing. Each rank from 0 to {} must appear once.",
                       device, fault, missing, by_rank.size() - 1));
  }

  const SourceText& source_;
  RankTable table_;
  std::vector<DeviceEntry> entries_;
};

}  // namespace

RankTable parse(std::string_view name, std::string bytes) {
  const SourceText source(name, std::move(bytes));
  return TableReader(source).read(parse_document(source));
}

}  // namespace shoal::detail::rank_table

shoal::RankTable shoal::read_rank_table(const std::filesystem::path& file) {
  return detail::rank_table::parse(file.native(), detail::rank_table::read_file(file));
}
