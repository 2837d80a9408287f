// topk over sharded rows. The best k of a row are among the best k of each of its shards.
#include <cstring>

#include "layout/text.hpp"
#include "sharded/buffers.hpp"
#include "sharded/loops.hpp"
#include "shoal/summaries.hpp"

namespace shoal {

using namespace layouts;

namespace {

// A row's summary is `Merge::count` of these, each an index and then a value, without padding.
template <class Bits>
struct TopkCandidate {
  static constexpr std::size_t bytes = sizeof(std::int64_t) + sizeof(Bits);
  static constexpr std::int64_t none = -1;

  // The better comes first.
  bool operator<(const TopkCandidate& other) const {
    return key != other.key ? key > other.key : index < other.index;
  }

  std::int64_t index;
  Bits value;
  Bits key;
};

template <class T>
T read_at(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
std::byte* write_at(std::byte* to, T value) {
  std::memcpy(to, &value, sizeof value);
  return to + sizeof value;
}

template <class Bits>
class TopkSelector {
 public:
  using Entry = TopkCandidate<Bits>;

  TopkSelector(const Rows& rows, FloatOrder<Bits> order, FindBetter<Bits> find_better)
      : rows_(rows), count_(rows.merge->count), order_(order), find_better_(find_better) {}

  void summarise(const std::byte* in, const std::vector<Interval>& held, std::byte* summary) {
    std::vector<std::byte> dense(rows_.inner > 1 ? rows_.length * sizeof(Bits) : 0);
    for (std::size_t row = 0; row < rows_.count() && count_ > 0; ++row) {
      const std::byte* start = in + offset_of(row, rows_.length) * sizeof(Bits);
      for (std::size_t at = 0; at < dense.size(); at += sizeof(Bits)) {
        write_at(&dense[at], read_at<Bits>(start + at * rows_.inner));
      }
      scan(dense.empty() ? start : dense.data(), held);
      best_.resize(count_, {Entry::none, 0, 0});
      for (const Entry& entry : best_)
        summary = write_at(write_at(summary, entry.index), entry.value);
    }
  }

  void finish(const std::byte* gathered, std::size_t k, std::byte* values, std::byte* indices) {
    for (std::size_t row = 0; row < rows_.count() && k > 0; ++row) {
      best_.clear();
      for (std::size_t member = 0; member < rows_.group.size(); ++member) {
        collect(gathered + (member * rows_.count() + row) * count_ * Entry::bytes);
      }
      if (best_.size() < k) refuse("topk: the summaries hold fewer than {} values of a row.", k);
      keep(k);
      std::sort(best_.begin(), best_.end());
      std::size_t at = offset_of(row, k);
      for (const Entry& entry : best_) {
        write_at(values + at * sizeof(Bits), entry.value);
        write_at(indices + at * sizeof(std::int64_t), entry.index);
        at += rows_.inner;
      }
    }
  }

 private:
  std::size_t offset_of(std::size_t row, std::size_t length) const {
    return row / rows_.inner * length * rows_.inner + row % rows_.inner;
  }

  // Keeps the best `count` candidates, with the worst of those last.
  void keep(std::size_t count) {
    if (best_.size() < count) return;
    std::nth_element(best_.begin(), best_.begin() + count - 1, best_.end());
    best_.resize(count);
  }

  // Once there are enough candidates, only a value above the worst of them can count. Few are, so
  // a SIMD search skips most of the row. Indices ascend, so a tie always loses.
  void scan(const std::byte* row, const std::vector<Interval>& held) {
    best_.clear();
    std::optional<Bits> threshold;
    for (const Interval& interval : held) {
      const std::size_t length = interval.length();
      for (std::size_t at = 0; at < length; ++at) {
        if (threshold) at += find_better_(row + at * sizeof(Bits), length - at, order_, *threshold);
        if (at == length) break;
        const auto value = read_at<Bits>(row + at * sizeof(Bits));
        best_.push_back({interval.start + static_cast<std::int64_t>(at), value, order_.key(value)});
        if (best_.size() < 2 * count_) continue;
        keep(count_);
        threshold = best_.back().key;
      }
      row += length * sizeof(Bits);
    }
    keep(count_);
  }

  void collect(const std::byte* summary) {
    for (std::size_t entry = 0; entry < count_; ++entry, summary += Entry::bytes) {
      const auto index = read_at<std::int64_t>(summary);
      const auto value = read_at<Bits>(summary + sizeof index);
      if (index != Entry::none) best_.push_back({index, value, order_.key(value)});
    }
  }

  const Rows& rows_;
  std::size_t count_;
  FloatOrder<Bits> order_;
  FindBetter<Bits> find_better_;
  std::vector<Entry> best_;
};

template <class Use>
void with_selector(const Rows& rows, bool largest, const Use& use) {
  if (rows.merge->dimensions.size() > 1) refuse("topk: a row must lie along one dimension.");
  const Loops& loops = best_loops();
  const std::int16_t flip = largest ? 0 : -1;
  if (rows.type == DataType::float64) {
    use(TopkSelector<std::int64_t>(rows, {0x7ff0000000000000, flip}, loops.find_better64));
  } else if (rows.type == DataType::float32) {
    use(TopkSelector<std::int32_t>(rows, {0x7f800000, flip}, loops.find_better32));
  } else {
    const std::int16_t infinity = rows.type == DataType::float16 ? 0x7c00 : 0x7f80;
    use(TopkSelector<std::int16_t>(rows, {infinity, flip}, loops.find_better16));
  }
}

}  // namespace

void summarise_topk(const OperatorPlan& plan, int rank, Input in, bool largest,
                    std::span<std::byte> summary) {
  const Rows rows("topk", plan, Summary::best, rank);
  rows.expect_input(in);
  rows.expect_summaries(summary, 1);
  const std::vector<int>& along = rows.merge->dimensions;
  const std::vector<Interval> held =
      along.empty() ? std::vector<Interval>{{0, 1}} : plan.inputs[0].to.intervals(along[0], rank);
  with_selector(rows, largest, [&](auto selector) {
    selector.summarise(static_cast<const std::byte*>(in.data), held, summary.data());
  });
}

void finish_topk(const OperatorPlan& plan, int rank, std::span<const std::byte> gathered,
                 bool largest, Output values, Output indices) {
  const Rows rows("topk", plan, Summary::best, rank);
  rows.expect_summaries(gathered, rows.group.size());
  const std::size_t count = plan.outputs[0].local_count(rank);
  expect_buffer("the buffer of values", values, count, rows.type);
  expect_buffer("the buffer of indices", indices, count, DataType::int64);
  if (count == 0) return;
  with_selector(rows, largest, [&](auto selector) {
    selector.finish(gathered.data(), count / rows.count(), static_cast<std::byte*>(values.data),
                    static_cast<std::byte*>(indices.data));
  });
}

}  // namespace shoal
