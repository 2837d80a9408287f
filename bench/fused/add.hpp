// AllGatherAdd on float16, for any library that can all-gather.
#pragma once

#include <array>
#include <cstdlib>
#include <memory>
#include <shoal/shoal.hpp>
#include <span>

#include "../harness/worker.hpp"

namespace fused {

using Halves = std::span<shoal::Float16>;

class AddBench {
 public:
  AddBench() {
    for (std::size_t i = 0; i < numbers_.size(); ++i) {
      numbers_.at(i) = shoal::Float16(static_cast<float>(i));
    }
  }

  // Shoal's own add, with the same choice of stores: a group of one has nothing to gather.
  void add(Halves gathered, Halves addend, Halves sum) const {
    alone_.all_gather_add(gathered, addend, sum);
  }

  // `call` takes the part, the addend, the sum and the gather output.
  template <class Library, class Call>
  void serve(Library& library, const std::string& socket, bool gathers, Call call) {
    harness::serve_requests(socket, [&](const harness::SampleRequest& request) {
      const std::size_t count = static_cast<std::size_t>(request.bytes) / sizeof(shoal::Float16);
      const Halves part = buffer(0, count / library.size());
      const Halves addend = buffer(1, count);
      const Halves sum = buffer(2, count);
      const Halves gathered = buffer(3, count);
      for (std::size_t i = 0; i < count; ++i) addend[i] = numbers_[i % 509];
      const auto refresh = [&](int number) {
        const std::size_t shift = number + library.rank();
        for (std::size_t i = 0; i < part.size(); ++i) part[i] = numbers_[(i + shift) % 512];
      };
      harness::Reply reply{harness::mean_seconds(library, request, refresh,
                                                 [&] { call(part, addend, sum, gathered); }),
                           0};
      for (std::size_t i = 0; i < count; ++i) {
        const std::size_t sent = (i % part.size() + i / part.size()) % 512;
        const bool right = sum[i].bits == numbers_[sent + i % 509].bits &&
                           (!gathers || gathered[i].bits == numbers_[sent].bits);
        reply.wrong_elements += right ? 0 : 1;
      }
      return reply;
    });
  }

 private:
  Halves buffer(std::size_t index, std::size_t count) const {
    // The buffers lie a few lines apart in their pages, as separate allocations would.
    return {memory_.get() + index * (harness::largest_bytes + 1088) / sizeof(shoal::Float16),
            count};
  }

  shoal::Communicator alone_ = shoal::init_all(1).front();
  std::array<shoal::Float16, 1024> numbers_{};
  std::unique_ptr<shoal::Float16, decltype(&std::free)> memory_{
      static_cast<shoal::Float16*>(std::aligned_alloc(64, 4 * harness::largest_bytes + 4096)),
      std::free};
};

}  // namespace fused
