// The numbers of a group's channel sets. Two ranks have one channel in each set, so that one kind
// of message never holds up another.
#pragma once

namespace shoal::detail {

// Each set below this one carries one of the passes of a collective that run concurrently.
inline constexpr int point_to_point_set = 8;
// Carries the replies of point-to-point receivers to their senders.
inline constexpr int reply_set = 9;
inline constexpr int max_channel_sets = 10;

}  // namespace shoal::detail
