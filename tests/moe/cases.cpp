#include "moe/cases.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <optional>

#include "support/reference.hpp"

namespace shoal::test {
namespace {

constexpr std::byte untouched{0x5a};

// The rank of each expert, found by dealing the experts out.
std::vector<int> ranks_of_experts(const MoeCase& spec) {
  const std::size_t holders = spec.tokens.size() - spec.experts.shared_ranks;
  std::vector<int> ranks;
  for (std::size_t expert = 0; expert < spec.experts.count; ++expert) {
    ranks.push_back(spec.experts.shared_ranks + static_cast<int>(expert % holders));
  }
  std::ranges::sort(ranks);
  return ranks;
}

bool is_active(const MoeCase& spec, int rank, std::size_t token, std::size_t choice) {
  if (spec.mask == MoeCase::Mask::none) return true;
  const std::size_t column = spec.mask == MoeCase::Mask::choices ? choice : 0;
  return mix(spec.seed + 1 + column, rank, token) % 3 != 0;
}

// What is masked is out of range.
std::int64_t id_of(const MoeCase& spec, int rank, std::size_t token, std::size_t choice) {
  if (!is_active(spec, rank, token, choice)) return -1;
  if (spec.all_choose_expert_0) return 0;
  const std::uint64_t id = mix(mix(spec.seed, choice), rank, token) % spec.experts.count;
  return static_cast<std::int64_t>(id);
}

std::vector<int> shared_ranks_of(const MoeCase& spec, int rank, std::size_t token) {
  std::vector<int> ranks;
  bool any = false;
  for (std::size_t k = 0; k < spec.top_k; ++k) any |= is_active(spec, rank, token, k);
  for (int each = 0; any && each < spec.experts.shared_ranks; ++each) {
    const int copies = spec.experts.shared_ranks / spec.experts.shared_count;
    if (each % copies == rank % copies) ranks.push_back(each);
  }
  return ranks;
}

// An integer that bfloat16 holds exactly.
float value_at(std::uint64_t row, std::size_t column) {
  return static_cast<float>(static_cast<int>((row % 499 + column * (1 + row % 97)) % 499) - 249);
}

// `slot` is a choice, or beyond those a shared expert's rank, the token itself or the addend.
std::uint64_t row_key(int rank, std::size_t token, std::size_t slot) {
  return mix(rank, token, slot);
}
constexpr std::size_t token_slot = 1000;
constexpr std::size_t addend_slot = 1001;

void append_as(DataType type, float value, std::vector<std::byte>& to) {
  to.resize(to.size() + size_of(type));
  std::byte* const place = &to[to.size() - size_of(type)];
  const std::uint16_t bits = type == DataType::float16 ? Float16(value).bits : BFloat16(value).bits;
  std::memcpy(place, type == DataType::float32 ? static_cast<const void*>(&value) : &bits,
              size_of(type));
}

void append_row(const MoeCase& spec, std::uint64_t key, std::vector<std::byte>& to) {
  for (std::size_t i = 0; i < spec.hidden; ++i) append_as(spec.type, value_at(key, i), to);
}

}  // namespace

MoeCase MoeCase::random(std::uint64_t seed, int ranks) {
  std::uint64_t draws = 0;
  const auto below = [&](std::size_t limit) { return mix(seed, ++draws, 77) % limit; };
  MoeCase spec;
  spec.seed = seed;
  for (int rank = 0; rank < ranks; ++rank) spec.tokens.push_back(below(4) == 0 ? 0 : below(24));
  spec.hidden = std::array{0, 1, 7, 33, 64, 150}.at(below(6));
  spec.top_k = 1 + below(5);
  spec.experts.count = 1 + below(3 * static_cast<std::size_t>(ranks));
  if (below(3) == 0) spec.experts.shared_ranks = static_cast<int>(below(ranks));
  if (spec.experts.shared_ranks % 2 == 0)
    spec.experts.shared_count = 1 + static_cast<int>(below(2));
  spec.type = std::array{DataType::float16, DataType::bfloat16, DataType::float32}.at(below(3));
  spec.mask = static_cast<Mask>(below(3));
  spec.all_choose_expert_0 = below(8) == 0;
  spec.has_weights = below(4) != 0;
  spec.has_addend = below(3) == 0;
  spec.quantizes = below(3) == 0;
  spec.smooths = spec.quantizes && below(2) == 0;
  return spec;
}

MoeRank::MoeRank(const MoeCase& spec, int rank) : spec_(spec), rank_(rank) {
  for (std::size_t token = 0; token < spec.tokens[rank]; ++token) {
    append_row(spec, row_key(rank, token, token_slot), tokens_);
    if (spec.has_addend) append_row(spec, row_key(rank, token, addend_slot), addend_);
    for (std::size_t k = 0; k < spec.top_k; ++k) {
      ids_.push_back(id_of(spec, rank, token, k));
      if (spec.mask == MoeCase::Mask::choices || (spec.mask == MoeCase::Mask::tokens && k == 0))
        mask_.push_back(is_active(spec, rank, token, k) ? 1 : 0);
      if (spec.has_weights) weights_.push_back(static_cast<float>(mix(rank, token, k) % 23) / 16);
    }
  }
  narrow_ids_.assign(ids_.begin(), ids_.end());
  const std::size_t shared = spec.experts.shared_ranks == 0 ? 0 : spec.experts.shared_count;
  for (std::size_t i = 0; spec.smooths && i < (shared + spec.experts.count) * spec.hidden; ++i) {
    smoothing_.push_back(static_cast<float>(1 + mix(i) % 50) / 7);
  }
  expect_rows();
  expect_sums();
  // Both have room for one row more, which must stay as it is.
  expected_rows_.resize(expected_rows_.size() + spec.hidden * size_of(rows().type), untouched);
  if (spec.quantizes) expected_scales_.push_back(-1);
  rows_.assign(expected_rows_.size(), untouched);
  scales_.assign(expected_scales_.size(), -1);
  out_.assign(expected_out_.size(), untouched);
}

void MoeRank::expect_row(const RowOrigin& origin, std::size_t smoothing_row) {
  const auto [source, token, choice] = origin;
  ++expected_counts_.back();
  expected_origins_.push_back({source, token, choice});
  const bool is_shared = rank_ < spec_.experts.shared_ranks;
  append_row(spec_, row_key(source, token, is_shared ? choice + rank_ : choice), expert_rows_);
  const std::uint64_t key = row_key(source, token, token_slot);
  if (!spec_.quantizes) return append_row(spec_, key, expected_rows_);
  std::vector<float> values;
  float largest = 0;
  for (std::size_t i = 0; i < spec_.hidden; ++i) {
    const float factor = spec_.smooths ? smoothing_[smoothing_row * spec_.hidden + i] : 1;
    largest = std::max(largest, std::abs(values.emplace_back(value_at(key, i) * factor)));
  }
  const float scale = expected_scales_.emplace_back(largest / 127);
  for (const float value : values) {
    expected_rows_.push_back(static_cast<std::byte>(scale == 0 ? 0 : std::lrint(value / scale)));
  }
}

void MoeRank::expect_rows() {
  const auto for_each_token = [&](auto visit) {
    for (int source = 0; source < std::ssize(spec_.tokens); ++source) {
      for (int token = 0; token < static_cast<int>(spec_.tokens[source]); ++token) {
        visit(source, token);
      }
    }
  };
  const auto [count, shared_ranks, shared_count] = spec_.experts;
  const int top_k = static_cast<int>(spec_.top_k);
  if (rank_ < shared_ranks) {
    expected_first_ = rank_ / (shared_ranks / shared_count);
    expected_counts_.push_back(0);
    return for_each_token([&](int source, int token) {
      if (std::ranges::count(shared_ranks_of(spec_, source, token), rank_) != 0)
        expect_row({source, token, top_k}, expected_first_);
    });
  }
  const std::size_t shared = shared_ranks == 0 ? 0 : shared_count;
  const std::vector<int> ranks = ranks_of_experts(spec_);
  expected_first_ = std::ranges::lower_bound(ranks, rank_) - ranks.begin();
  for (std::size_t expert = expected_first_; expert < count && ranks[expert] == rank_; ++expert) {
    expected_counts_.push_back(0);
    for_each_token([&](int source, int token) {
      for (int k = 0; k < top_k; ++k) {
        if (id_of(spec_, source, token, k) == static_cast<std::int64_t>(expert))
          expect_row({source, token, k}, expert + shared);
      }
    });
  }
}

void MoeRank::expect_sums() {
  for (std::size_t token = 0; token < spec_.tokens[rank_]; ++token) {
    std::vector<std::pair<std::uint64_t, float>> terms;
    for (std::size_t k = 0; k < spec_.top_k; ++k) {
      if (!is_active(spec_, rank_, token, k)) continue;
      terms.emplace_back(row_key(rank_, token, k),
                         spec_.has_weights ? weights_[token * spec_.top_k + k] : 1);
    }
    for (const int shared : shared_ranks_of(spec_, rank_, token)) {
      terms.emplace_back(row_key(rank_, token, spec_.top_k + shared), 1);
    }
    if (spec_.has_addend) terms.emplace_back(row_key(rank_, token, addend_slot), 1);
    for (std::size_t i = 0; i < spec_.hidden; ++i) {
      float sum = terms.empty() ? 0.0F : -0.0F;
      for (const auto& [key, weight] : terms) sum += weight * value_at(key, i);
      append_as(spec_.type, sum, expected_out_);
    }
  }
}

std::vector<int> MoeRank::rows_by_rank(std::size_t token) const {
  std::vector<int> rows(spec_.tokens.size());
  const std::vector<int> ranks = ranks_of_experts(spec_);
  for (std::size_t k = 0; k < spec_.top_k; ++k) {
    if (const std::int64_t id = ids_[token * spec_.top_k + k]; id >= 0) ++rows[ranks[id]];
  }
  for (const int shared : shared_ranks_of(spec_, rank_, token)) ++rows[shared];
  return rows;
}

ExpertChoices MoeRank::choices() const {
  return {rank_ % 2 == 0 ? Input(ids_) : Input(narrow_ids_), spec_.tokens[rank_], spec_.top_k,
          Input(mask_.data(), mask_.size(), DataType::boolean)};
}

Output MoeRank::floats(Bytes& bytes) const {
  return {bytes.data(), bytes.size() / size_of(spec_.type), spec_.type};
}

Output MoeRank::rows() {
  return spec_.quantizes ? Output(rows_.data(), rows_.size(), DataType::int8) : floats(rows_);
}

RowQuantization MoeRank::quantization() {
  return {spec_.quantizes ? Quantization::int8 : Quantization::none, scales_, smoothing_};
}

void MoeRank::run(const Communicator& group) {
  route(group);
  dispatch(group);
  combine(group);
  check();
}

void MoeRank::check() const {
  SCOPED_TRACE(testing::Message() << "rank " << rank_ << " of " << spec_.tokens.size() << ", seed "
                                  << spec_.seed);
  EXPECT_EQ(routing.tokens(), spec_.tokens[rank_]);
  EXPECT_EQ(routing.top_k(), spec_.top_k);
  EXPECT_EQ(routing.first_expert(), expected_first_);
  EXPECT_EQ(routing.rows(), expected_origins_.size());
  EXPECT_EQ(std::vector(routing.counts().begin(), routing.counts().end()), expected_counts_);
  std::vector<std::array<int, 3>> origins;
  for (const auto [rank, token, choice] : routing.origins())
    origins.push_back({rank, token, choice});
  EXPECT_EQ(origins, expected_origins_);
  EXPECT_TRUE(rows_ == expected_rows_);
  EXPECT_EQ(scales_, expected_scales_);
  EXPECT_TRUE(out_ == expected_out_);
}

}  // namespace shoal::test
