#include "bench/cases.hpp"

#include <algorithm>
#include <cmath>
#include <string>

#include "errors.hpp"

namespace shoal::cli {
namespace {

using C = Collective;

constexpr std::size_t max_sizes = 10000;

template <class Enum>
std::vector<Enum> first_values(int count) {
  std::vector<Enum> values(count);
  for (int value = 0; value < count; ++value) values[value] = static_cast<Enum>(value);
  return values;
}

std::string without_underscores(std::string_view name) {
  std::string text(name);
  std::erase(text, '_');
  return text;
}

std::vector<C> collectives_named(const std::string& name) {
  std::vector<C> all = first_values<C>(collective_count);
  std::erase(all, C::recv);
  if (name == "all") return all;
  if (name == "send" || name == "recv") return {C::send};
  std::string valid;
  for (const C collective : all) {
    // nccl-tests writes alltoall and sendrecv.
    if (without_underscores(name) == without_underscores(name_of(collective))) return {collective};
    valid.append(name_of(collective)).append(", ");
  }
  refuse("\"{}\" is not a valid collective. Choose from: {}all.", name, valid);
}

std::vector<DataType> types_named(const std::string& name) {
  if (name == "all") return first_values<DataType>(data_type_count);
  // The names of nccl-tests.
  if (name == "half") return {DataType::float16};
  if (name == "float") return {DataType::float32};
  if (name == "double") return {DataType::float64};
  return {parse_data_type(name)};
}

std::vector<Series> series_for(const BenchOptions& options) {
  const std::vector<DataType> types = types_named(options.type);
  const std::vector<Reduce> ops = options.op == "all" ? first_values<Reduce>(reduce_count)
                                                      : std::vector{parse_reduce(options.op)};
  std::vector<Series> all;
  for (const C collective : collectives_named(options.collective)) {
    for (const DataType type : types) {
      if (!traits_of(collective).reduces) {
        all.push_back({collective, type, std::nullopt});
        if (collective == C::barrier) break;
        continue;
      }
      for (const Reduce op : ops) {
        if (can_reduce(type, op)) {
          all.push_back({collective, type, op});
        } else if (types.size() == 1 && ops.size() == 1) {
          refuse("{} has no operator {}. `-o all` runs those that it has.", to_string(type),
                 to_string(op));
        }
      }
    }
  }
  return all;
}

std::vector<std::size_t> sizes_for(const BenchOptions& options) {
  if (options.min_bytes > options.max_bytes) {
    refuse("the first size (-b, {} bytes) is larger than the last (-e, {} bytes).",
           options.min_bytes, options.max_bytes);
  }
  if (!(options.factor > 1) || std::isinf(options.factor)) {
    refuse("-f: the factor between sizes must be a number above 1, not {}.", options.factor);
  }
  std::vector<std::size_t> sizes;
  auto size = static_cast<double>(options.min_bytes);
  while (size <= static_cast<double>(options.max_bytes)) {
    if (sizes.size() == max_sizes) {
      refuse("-f: a factor of {} gives over {} sizes.", options.factor, max_sizes);
    }
    sizes.push_back(static_cast<std::size_t>(size));
    size = std::max(size + 1, size * options.factor);
  }
  return sizes;
}

// Rounds down to whole elements and equal parts, but keeps one element unless `bytes` is 0.
Case case_of(const Series& series, std::size_t bytes, int ranks) {
  if (bytes == 0 || series.collective == C::barrier) return {series, 0, 0};
  const std::size_t parts = traits_of(series.collective).has_parts() ? ranks : 1;
  const std::size_t count = std::max<std::size_t>(1, bytes / size_of(series.type) / parts);
  return {series, count * parts, count};
}

}  // namespace

std::string_view name_of(Collective collective) {
  return collective == C::send ? "send_recv" : to_string(collective);
}

std::vector<Case> cases_for(const BenchOptions& options, int ranks) {
  const std::vector<std::size_t> sizes = sizes_for(options);
  std::vector<Case> cases;
  for (const Series& series : series_for(options)) {
    for (const std::size_t bytes : sizes) {
      const Case next = case_of(series, bytes, ranks);
      if (bytes == sizes.front() || next.whole != cases.back().whole) cases.push_back(next);
    }
  }
  return cases;
}

Timing timing_of(const Case& what, int ranks, double seconds, std::uint64_t wrong_elements) {
  const C collective = what.series.collective;
  const double remote_share = static_cast<double>(ranks - 1) / ranks;
  const double traffic = collective == C::all_reduce         ? 2 * remote_share
                         : traits_of(collective).has_parts() ? remote_share
                                                             : 1;
  const double bandwidth = seconds > 0 ? static_cast<double>(what.bytes()) / seconds / 1e9 : 0;
  return {seconds, bandwidth, ranks > 1 ? bandwidth * traffic : 0, wrong_elements};
}

}  // namespace shoal::cli
