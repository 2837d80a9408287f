// A table in each format.
#pragma once

#include <string_view>

namespace shoal::samples {

// The servers and devices are out of rank order.
inline constexpr std::string_view version_1_0 = R"({
  "status": "completed",
  "version": "1.0",
  "server_count": "2",
  "server_list": [
    {"server_id": "north", "host_ip": "127.0.0.2", "host_nic_ip": "reserve", "device": [
      {"device_id": "6", "device_ip": "127.9.0.6", "rank_id": "3", "host_port": "7003"},
      {"device_id": "4", "device_ip": "127.9.0.4", "rank_id": "1", "host_port": "7001"}]},
    {"server_id": "127.0.0.3", "device": [
      {"device_id": "5", "rank_id": "0"},
      {"device_id": "7", "rank_id": "2"}]}
  ]
})";

inline constexpr std::string_view version_1_2 = R"({
  "super_pod_list": [
    {"super_pod_id": "8", "server_list": [{"server_id": "b"}, {"server_id": "127.*.*.*"}]},
    {"server_list": [{"server_id": "127.*.*.*"}], "super_pod_id": "9"}
  ],
  "server_list": [
    {"device": [{"rank_id": "2", "device_id": "0"}], "server_id": "127.*.*.*"},
    {"device": [{"rank_id": "0", "device_id": "1"}], "server_id": "b", "host_ip": "::1"},
    {"device": [{"rank_id": "1", "device_id": "2"}], "server_id": "127.*.*.*"}
  ],
  "server_count": "3", "version": "1.2", "status": "completed"
})";

// Two chassis share a layer 1, and one rank lists its layers in reverse.
inline constexpr std::string_view version_2_0 = R"({
  "status": "completed", "version": "2.0", "rank_count": 3,
  "rank_list": [
    {"rank_id": 2, "local_id": 9, "device_id": 1, "level_list": [
      {"net_layer": 0, "net_instance_id": "left", "rank_addr_list": [{"addr": "127.9.0.1"}]},
      {"net_layer": 1, "net_instance_id": "pod"}]},
    {"rank_id": 0, "local_id": 8, "device_id": 4, "level_list": [
      {"net_layer": 1, "net_instance_id": "pod"}, {"net_layer": 0, "net_instance_id": "right"}]},
    {"rank_id": "1", "device_id": "6", "level_list": [{"net_layer": "0", "net_instance_id": "left"}]}
  ]
})";

inline constexpr std::string_view global = R"({
  "version": "1.2", "status": "completed",
  "server_group_list": [{"group_id": "2", "server_count": "2", "server_list": [
      {"server_id": "a", "device": [{"device_id": "3", "rank_id": "1"}]},
      {"server_id": "b", "device": [{"device_id": "5", "rank_id": "0"}]}],
    "super_pod_list": [{"super_pod_id": "7", "server_list": [{"server_id": "b"}]}]}
  ]
})";

inline constexpr std::string_view groups_in_file_order = R"({
  "status": "completed", "group_count": "2",
  "group_list": [
    {"group_name": "", "instance_count": "2", "device_count": "3", "instance_list": [
      {"server_id": "East", "devices": [{"device_id": "3"}, {"device_id": "1"}]},
      {"server_id": "127.0.0.4", "devices": [{"device_id": "0", "device_ip": "127.9.0.1"}]}]},
    {"instance_list": [{"server_id": " east ", "devices": [{"device_id": "2"}]}]}
  ]
})";

inline constexpr std::string_view groups_with_ranks = R"({
  "group_list": [{"instance_list": [
    {"server_id": "x", "rank_id": "3", "devices": [{"device_id": "4"}]},
    {"server_id": "y", "rank_id": "1", "devices": [{"device_id": "5"}, {"device_id": "6"}]},
    {"server_id": "x", "rank_id": "0", "devices": [{"device_id": "7"}]}
  ]}]
})";

}  // namespace shoal::samples
