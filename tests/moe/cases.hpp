// Seeded inputs for a mixture of experts, and the outputs that they must give, computed with none
// of the library's code. Every sum is exact in float32 whatever its order, but not in 16 bits.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "shoal/shoal.hpp"

namespace shoal::test {

struct MoeCase {
  enum class Mask : std::uint8_t { none, tokens, choices };

  static MoeCase random(std::uint64_t seed, int ranks);

  std::uint64_t seed = 0;
  std::vector<std::size_t> tokens;  // By rank.
  std::size_t hidden = 40;
  std::size_t top_k = 2;
  Experts experts{8};
  DataType type = DataType::bfloat16;
  Mask mask = Mask::none;
  bool all_choose_expert_0 = false;
  bool has_weights = true;
  bool has_addend = false;
  bool quantizes = false;  // To int8.
  bool smooths = false;
};

// One rank's buffers. `calls` is a communicator, or its asynchronous or stream form.
class MoeRank {
 public:
  MoeRank(const MoeCase& spec, int rank);

  auto route(const auto& calls) { return calls.route(choices(), spec_.experts, routing); }
  auto dispatch(const auto& calls) {
    return calls.dispatch(routing, floats(tokens_), rows(), spec_.hidden, quantization());
  }
  auto combine(const auto& calls) {
    return calls.combine(routing, floats(expert_rows_), weights_, floats(out_), spec_.hidden,
                         floats(addend_));
  }
  // Makes the three calls, and then `check`s.
  void run(const Communicator& group);
  void check() const;

  // How many of a token's assignments go to each rank.
  std::vector<int> rows_by_rank(std::size_t token) const;

  Routing routing;

 private:
  using Bytes = std::vector<std::byte>;

  ExpertChoices choices() const;
  Output floats(Bytes& bytes) const;
  Output rows();
  RowQuantization quantization();
  void expect_rows();
  void expect_row(const RowOrigin& origin, std::size_t smoothing_row);
  void expect_sums();

  MoeCase spec_;
  int rank_;
  std::vector<std::int64_t> ids_;
  std::vector<std::int32_t> narrow_ids_;
  std::vector<std::uint8_t> mask_;
  std::vector<float> weights_;
  std::vector<float> smoothing_;
  Bytes tokens_, expert_rows_, addend_;
  Bytes rows_, expected_rows_, out_, expected_out_;
  std::vector<float> scales_, expected_scales_;
  std::vector<std::size_t> expected_counts_;
  std::vector<std::array<int, 3>> expected_origins_;
  std::size_t expected_first_ = 0;
};

}  // namespace shoal::test
