// Two ranks of a group have several independent channels, so that no message holds up another kind.
#pragma once

namespace shoal::detail {

// A channel set is a rank's channels of one number, to all members. The sets below 8 carry the
// passes of a collective that are under way at once.
inline constexpr int point_to_point_set = 8;
inline constexpr int reply_set =
    9;  // From the receivers of point-to-point messages to the senders.
inline constexpr int max_channel_sets = 10;

}  // namespace shoal::detail
