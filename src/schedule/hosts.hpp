// Groups a communicator's ranks by host, for the algorithms and costs that span hosts.
#pragma once

#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

namespace shoal::detail {

// The ranks of each host, in ascending order.
class Hosts {
 public:
  // `hosts` gives each rank's host, counted from 0 in the order of their lowest ranks.
  explicit Hosts(std::span<const int> hosts)
      : ranks_(hosts.size()), starts_(*std::ranges::max_element(hosts) + 2) {
    for (const int host : hosts) ++starts_[host];
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    for (int rank = static_cast<int>(hosts.size()); rank-- > 0;) {
      ranks_[--starts_[hosts[rank]]] = rank;
    }
    for (int host = 1; host < count(); ++host) {
      if (size(host) < size(smallest_)) smallest_ = host;
      if (size(host) > size(largest_)) largest_ = host;
    }
  }

  int count() const { return static_cast<int>(starts_.size()) - 1; }
  int size(int host) const { return starts_[host + 1] - starts_[host]; }
  std::span<const int> ranks(int host) const {
    return std::span(ranks_).subspan(starts_[host], size(host));
  }
  int smallest() const { return smallest_; }
  int largest() const { return largest_; }

 private:
  std::vector<int> ranks_;
  std::vector<int> starts_;
  int smallest_ = 0;
  int largest_ = 0;
};

}  // namespace shoal::detail
