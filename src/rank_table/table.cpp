// What the formats mean: from a parsed document to hosts and ranks.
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

using Kind = Node::Kind;

// A super pod's id is copied to each of its hosts, so this bounds the size of the result.
constexpr std::size_t max_pod_id_bytes = 1024;

// Also takes "+3" and "3.0", as spreadsheets and scripts write them.
std::optional<int> to_integer(const Node& node) {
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

class Reader {
 public:
  explicit Reader(const Source& source) : source_(source) {}

  RankTable read(const Node& root) && {
    if (root.kind != Kind::object) refuse(root, "is not a rank table, which is a JSON object.");
    // These come first, since they explain whatever else is wrong.
    check_version(root);
    check_status(root);

    const Node* servers = root.given("server_list");
    const Node* groups = root.given("group_list");
    if (servers == nullptr && groups == nullptr) {
      refuse_file(source_.name(), R"(the table has neither a "server_list" nor a "group_list".)");
    }
    if (servers != nullptr && groups != nullptr && root.given("version") == nullptr) {
      refuse(*groups, R"(stands beside a "server_list", and no "version" says which counts.)");
    }
    if (servers != nullptr) {
      read_servers(root);
    } else {
      read_groups(root);
    }
    check_count(root, "server_count", table_.hosts.size(), "the table", "server");
    read_super_pods(root);
    place_ranks();
    return std::move(table_);
  }

 private:
  // A device, in file order.
  struct Entry {
    const Node* device;
    const Node* rank_id;  // Its own, its instance's, or null.
    std::size_t step;     // How far its rank lies beyond `rank_id`.
    RankTable::Rank place;
    std::optional<std::uint16_t> port;
  };

  [[noreturn]] void refuse(const Node& node, std::string_view complaint) const {
    source_.refuse(node.offset, "{} {}", node.quote(), complaint);
  }

  const Node& need(const Node& object, std::string_view key, std::string_view owner) const {
    const Node* node = object.member(key);
    if (node == nullptr) source_.refuse(object.offset, "this {} has no \"{}\".", owner, key);
    return *node;
  }

  const std::vector<Node>& objects(const Node& list) const {
    if (list.kind != Kind::list) refuse(list, "must be a list, in square brackets.");
    for (const Node& entry : list.children) {
      if (entry.kind == Kind::object) continue;
      refuse(entry, fmt::format("in \"{}\" must be an object, in braces.", list.key));
    }
    return list.children;
  }

  const std::vector<Node>& some_objects(const Node& list) const {
    if (objects(list).empty()) source_.refuse(list.offset, "\"{}\": [] has no entries.", list.key);
    return list.children;
  }

  int integer(const Node& node) const {
    if (const auto value = to_integer(node)) return *value;
    refuse(node,
           fmt::format("is not a whole number from 0 to {}.", std::numeric_limits<int>::max()));
  }

  // Empty if it is left out.
  std::string name(const Node& object, std::string_view key) const {
    const Node* node = object.given(key);
    if (node == nullptr) return {};
    const std::string_view text = trim(node->text);
    const auto is_control = [](unsigned char c) { return c < ' ' || c == 0x7F; };
    if (text.empty() || std::any_of(text.begin(), text.end(), is_control)) {
      refuse(*node, "must be one line of text.");
    }
    return std::string(text);
  }

  // Like addresses, ports may be masked or reserved.
  std::optional<std::uint16_t> port(const Node& object) const {
    const Node* node = object.given("host_port");
    const int value = node != nullptr ? to_integer(*node).value_or(0) : 0;
    if (value == 0) return std::nullopt;
    if (value > 65535) refuse(*node, "is not a port: the highest is 65535.");
    return static_cast<std::uint16_t>(value);
  }

  void check_version(const Node& root) const {
    const Node* node = root.given("version");
    if (node == nullptr) return;
    std::string version = fold(node->text);
    if (version.starts_with('v')) version.erase(0, 1);
    if (version == "1" || version == "1.0" || version == "1.2") return;
    refuse(*node, "is not supported. Shoal reads versions 1.0 and 1.2, and tables without one.");
  }

  void check_status(const Node& root) const {
    const Node* status = root.member("status");
    if (status == nullptr || fold(status->text) == "completed") return;
    refuse(*status, R"(means that the table is not ready. A finished table says "completed".)");
  }

  void check_count(const Node& object, std::string_view key, std::size_t actual,
                   std::string_view owner, std::string_view noun) const {
    const Node* count = object.given(key);
    if (count == nullptr || std::cmp_equal(integer(*count), actual)) return;
    refuse(*count,
           fmt::format("is wrong: {} lists {} {}{}.", owner, actual, noun, actual == 1 ? "" : "s"));
  }

  void read_servers(const Node& root) {
    for (const Node& server : some_objects(*root.member("server_list"))) {
      add_devices(server, need(server, "device", "server"), table_.hosts.size());
    }
    for (const Entry& entry : entries_) need(*entry.device, "rank_id", "device");
  }

  void read_groups(const Node& root) {
    const auto& groups = some_objects(*root.member("group_list"));
    check_count(root, "group_count", groups.size(), "the table", "group");
    std::map<std::string, std::size_t> host_by_id;
    for (const Node& group : groups) {
      const auto& instances = objects(need(group, "instance_list", "group"));
      check_count(group, "instance_count", instances.size(), "its group", "instance");
      const std::size_t before = entries_.size();
      for (const Node& instance : instances) {
        const std::string id = fold(name(instance, "server_id"));
        if (id.empty() && (groups.size() > 1 || instances.size() > 1)) {
          refuse(need(instance, "server_id", "instance"), "does not name the instance's server.");
        }
        const std::size_t host = host_by_id.try_emplace(id, host_by_id.size()).first->second;
        add_devices(instance, need(instance, "devices", "instance"), host);
      }
      check_count(group, "device_count", entries_.size() - before, "its group", "device");
    }
    if (entries_.empty()) refuse(*root.member("group_list"), "has no instances.");
  }

  // `owner` is a server or an instance, and `index` is that of a known host or of the next.
  void add_devices(const Node& owner, const Node& devices, std::size_t index) {
    if (index == table_.hosts.size()) table_.hosts.emplace_back().id = name(owner, "server_id");
    if (std::string address = name(owner, "host_ip"); is_address(address)) {
      std::string& known = table_.hosts[index].address;
      if (known.empty()) known = std::move(address);
    }
    const auto owner_port = port(owner);
    const Node* first_rank = owner.given("rank_id");
    std::size_t step = 0;
    for (const Node& device : some_objects(devices)) {
      const RankTable::Rank place{static_cast<int>(index),
                                  integer(need(device, "device_id", "device"))};
      const auto own_port = port(device);
      Entry entry{&device, first_rank, step++, place, own_port ? own_port : owner_port};
      if (const Node* own_rank = device.member("rank_id")) {
        entry.rank_id = own_rank;
        entry.step = 0;
      }
      entries_.push_back(entry);
    }
  }

  void read_super_pods(const Node& root) {
    const Node* pods = root.given("super_pod_list");
    if (pods == nullptr) return;
    // Servers whose ids are masked alike are matched in file order.
    std::multimap<std::string, RankTable::Host*> unplaced;
    for (RankTable::Host& host : table_.hosts) unplaced.emplace(fold(host.id), &host);
    for (const Node& pod : objects(*pods)) {
      const std::string pod_id = name(pod, "super_pod_id");
      if (pod_id.size() > max_pod_id_bytes) {
        refuse(*pod.member("super_pod_id"),
               fmt::format("is longer than {} bytes.", max_pod_id_bytes));
      }
      for (const Node& server : objects(need(pod, "server_list", "super pod"))) {
        const Node& id = need(server, "server_id", "server");
        const std::string folded = fold(id.text);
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
    const bool stated = std::any_of(entries_.begin(), entries_.end(),
                                    [](const Entry& entry) { return entry.rank_id != nullptr; });
    std::vector<std::size_t> ranks;
    ranks.reserve(entries_.size());
    for (const Entry& entry : entries_) {
      if (!stated) {
        ranks.push_back(ranks.size());
      } else if (entry.rank_id == nullptr) {
        source_.refuse(entry.device->offset,
                       R"(this device's instance has no "rank_id", though others have one.)");
      } else {
        ranks.push_back(entry.step == 0 ? integer(*entry.rank_id) : ranks.back() + 1);
      }
    }
    return ranks;
  }

  void place_ranks() {
    const std::vector<std::size_t> ranks = claimed_ranks();
    const std::size_t size = ranks.size();
    std::vector<const Entry*> by_rank(size);
    std::optional<std::size_t> stray;
    for (std::size_t i = 0; i < size; ++i) {
      if (ranks[i] < size && by_rank[ranks[i]] == nullptr) {
        by_rank[ranks[i]] = &entries_[i];
      } else if (!stray) {
        stray = i;
      }
    }
    if (stray) refuse_rank(entries_[*stray], ranks[*stray], by_rank);

    for (const Entry* entry : by_rank) {
      table_.ranks.push_back(entry->place);
      RankTable::Host& host = table_.hosts[entry->place.host];
      if (!host.port) host.port = entry->port;
    }
    for (RankTable::Host& host : table_.hosts) {
      if (host.address.empty() && is_address(host.id)) host.address = host.id;
    }
  }

  // There are as many places as entries, so one that finds no place leaves a rank missing.
  [[noreturn]] void refuse_rank(const Entry& entry, std::size_t rank,
                                const std::vector<const Entry*>& by_rank) const {
    const auto missing = std::find(by_rank.begin(), by_rank.end(), nullptr) - by_rank.begin();
    const std::string fault = rank < by_rank.size()
                                  ? fmt::format("repeats rank {} from line {}", rank,
                                                source_.line(by_rank[rank]->rank_id->offset))
                                  : "is out of range";
    const std::string device =
        entry.step == 0 ? "" : fmt::format("gives a later device rank {}, which ", rank);
    refuse(*entry.rank_id,
           fmt::format("{}{}, and rank {} is missing. Each rank from 0 to {} must appear once.",
                       device, fault, missing, by_rank.size() - 1));
  }

  const Source& source_;
  RankTable table_;
  std::vector<Entry> entries_;
};

}  // namespace

RankTable parse(std::string_view name, std::string bytes) {
  const Source source(name, std::move(bytes));
  return Reader(source).read(parse_document(source));
}

}  // namespace shoal::detail::rank_table

shoal::RankTable shoal::read_rank_table(const std::filesystem::path& file) {
  return detail::rank_table::parse(file.native(), detail::rank_table::read_file(file));
}
