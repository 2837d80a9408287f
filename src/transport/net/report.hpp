// A post's way to another host, where a private copy stands in for it.
#pragma once

#include "transport/net/frame.hpp"
#include "transport/shm/post.hpp"

namespace shoal::detail {

Report report_of(const Post& post);
void update(Post& copy, const Report& report);

}  // namespace shoal::detail
