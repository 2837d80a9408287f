// layer_norm over sharded rows. Shards all-gather means and squared deviations, which combine
// without the cancellation that sums of squares suffer when the mean is large.
#include <cmath>
#include <cstring>
#include <type_traits>

#include "base/float_mode.hpp"
#include "kernels/kernels.hpp"
#include "layout/text.hpp"
#include "sharded/buffers.hpp"
#include "sharded/loops.hpp"
#include "shoal/summaries.hpp"

namespace shoal {

using namespace layouts;

namespace {

struct Moments {
  double mean = 0;
  double squares = 0;
};

// Reads and writes rows of any float type as `Real`s. 16-bit rows go through a float32 buffer.
template <class Real>
class RealRows {
 public:
  RealRows(DataType type, std::size_t length)
      : convert_(detail::best_kernels().rows[static_cast<int>(type)]),
        length_(length),
        wide_(size_of(type) == 2 ? length : 0) {}

  const RealLoops<Real>& loops() const {
    if constexpr (std::is_same_v<Real, float>) {
      return loops_.floats;
    } else {
      return loops_.doubles;
    }
  }

  const Real* read(Input tensor, std::size_t row) {
    if constexpr (std::is_same_v<Real, float>) {
      if (!wide_.empty()) {
        convert_.widen(static_cast<const std::byte*>(tensor.data) + 2 * row * length_, wide_.data(),
                       length_);
        return wide_.data();
      }
    }
    return static_cast<const Real*>(tensor.data) + row * length_;
  }

  template <class Fill>
  void write(Output tensor, std::size_t row, const Fill& fill) {
    if (wide_.empty()) return fill(static_cast<Real*>(tensor.data) + row * length_);
    if constexpr (std::is_same_v<Real, float>) {
      fill(wide_.data());
      convert_.narrow(wide_.data(), static_cast<std::byte*>(tensor.data) + 2 * row * length_,
                      length_);
    }
  }

 private:
  const Loops& loops_ = best_loops();
  const detail::RowKernels& convert_;
  std::size_t length_;
  std::vector<Real> wide_;
};

// Deviations are summed in doubles, from the row's first element, so cancellation costs a float
// input no precision. A double input gets a second pass, from the mean that the first found.
template <class Real>
void summarise_rows(const Rows& rows, Input in, std::byte* summary) {
  RealRows<Real> reals(rows.type, rows.length);
  const auto length = static_cast<double>(rows.length);
  for (std::size_t row = 0; row < rows.count(); ++row, summary += sizeof(Moments)) {
    Moments moments;
    if (rows.length > 0) {
      const Real* x = reals.read(in, row);
      moments.mean = x[0];
      for (int pass = 0; pass < (std::is_same_v<Real, double> ? 2 : 1); ++pass) {
        const auto [sum, squares] = reals.loops().deviations(x, rows.length, moments.mean);
        moments = {moments.mean + sum / length, std::max(squares - sum * (sum / length), 0.0)};
      }
    }
    std::memcpy(summary, &moments, sizeof moments);
  }
}

// How many elements of a row each member of the group holds.
std::vector<double> shard_lengths(const Rows& rows, const TensorSpec& input) {
  std::vector<double> lengths;
  for (const int member : rows.group) {
    const Extents shape = input.local_shape(member);
    double& length = lengths.emplace_back(1);
    for (const int dimension : rows.merge->dimensions)
      length *= static_cast<double>(shape[dimension]);
  }
  return lengths;
}

std::vector<Normalisation> combine(const Rows& rows, const std::vector<double>& lengths,
                                   const std::byte* gathered, double eps) {
  std::vector<Normalisation> all(rows.count());
  for (std::size_t row = 0; row < rows.count(); ++row) {
    Moments total;
    double count = 0;
    for (std::size_t member = 0; member < lengths.size(); ++member) {
      if (lengths[member] == 0) continue;
      Moments part;
      std::memcpy(&part, gathered + (member * rows.count() + row) * sizeof part, sizeof part);
      const double gap = part.mean - total.mean;
      const double share = lengths[member] / (count + lengths[member]);
      total = {total.mean + gap * share,
               total.squares + part.squares + gap * (count * share) * gap};
      count += lengths[member];
    }
    all[row] = {total.mean, 1 / std::sqrt(total.squares / count + eps)};
  }
  return all;
}

template <class Real>
std::vector<Real> parameter(std::string_view name, Input given, std::size_t length, Real absent) {
  std::vector<Real> values(length, absent);
  if (given.data == nullptr && given.count == 0) return values;
  expect_float("layer_norm", given.type);
  expect_buffer(name, given, length, given.type);
  if (given.type == DataType::float64) {
    std::copy_n(static_cast<const double*>(given.data), length, values.begin());
  } else {
    std::copy_n(RealRows<float>(given.type, length).read(given, 0), length, values.begin());
  }
  return values;
}

template <class Real>
void normalise_rows(const Rows& rows, const std::vector<Normalisation>& by, Input in, Input weight,
                    Input bias, Output out) {
  const std::vector<Real> weights = parameter<Real>("the weight", weight, rows.length, 1);
  const std::vector<Real> biases = parameter<Real>("the bias", bias, rows.length, 0);
  RealRows<Real> reals(rows.type, rows.length);
  // Backwards, since the rows that were summarised last are still in the cache.
  for (std::size_t row = rows.count(); row-- > 0;) {
    const Real* x = reals.read(in, row);
    reals.write(out, row, [&](Real* to) {
      reals.loops().normalise(x, weights.data(), biases.data(), rows.length, by[row], to);
    });
  }
}

Rows trailing_rows(const OperatorPlan& plan, int rank) {
  Rows rows("layer_norm", plan, Summary::moments, rank);
  if (rows.inner != 1) refuse("layer_norm: rows must lie along the last dimensions.");
  return rows;
}

}  // namespace

void summarise_layer_norm(const OperatorPlan& plan, int rank, Input in,
                          std::span<std::byte> summary) {
  const Rows rows = trailing_rows(plan, rank);
  rows.expect_input(in);
  rows.expect_summaries(summary, 1);
  const auto summarise =
      rows.type == DataType::float64 ? summarise_rows<double> : summarise_rows<float>;
  detail::in_default_float_mode([&] { summarise(rows, in, summary.data()); });
}

void finish_layer_norm(const OperatorPlan& plan, int rank, std::span<const std::byte> gathered,
                       Input in, Input weight, Input bias, double eps, Output out,
                       std::span<double> statistics) {
  const Rows rows = trailing_rows(plan, rank);
  rows.expect_input(in);
  rows.expect_summaries(gathered, rows.group.size());
  expect_buffer("the output", out, in.count, in.type);
  if (!statistics.empty()) {
    expect_buffer("the buffer of statistics", statistics, 2 * rows.count(), DataType::float64);
  }
  detail::in_default_float_mode([&] {
    const std::vector<Normalisation> by =
        combine(rows, shard_lengths(rows, plan.inputs[0].to), gathered.data(), eps);
    (rows.type == DataType::float64 ? normalise_rows<double>
                                    : normalise_rows<float>)(rows, by, in, weight, bias, out);
    if (!statistics.empty()) std::memcpy(statistics.data(), by.data(), statistics.size_bytes());
  });
}

}  // namespace shoal
