// Finds the narrowest format for each column range of a dense matrix.
#include <algorithm>

#include "ops/gemm/matmul.h"

namespace qmoe {
namespace {

// An export has two or three. More would be accidental, and each segment encodes the activations again.
constexpr Index kMaxSegments = 4;

// The number of codes in the longest unit of a narrow format.
constexpr Index kNarrowMultiple = 32;

constexpr WeightFormat kIntegerFormats[] = {WeightFormat::int4, WeightFormat::int5, WeightFormat::int6,
                                            WeightFormat::int8};

// The bit width of the levels in rows [first, end) of every matrix; 0 if they are all zero.
int get_level_bit_width(const StoredWeights& stored, Index first, Index end) {
  const Index row_bytes = stored.block_count() * stored.block_size;
  uint8_t min_code = get_zero_level(WeightFormat::int8);
  uint8_t max_code = min_code;
  const auto fits = [&](WeightFormat format) {
    return get_zero_level(WeightFormat::int8) - min_code <= get_zero_level(format) &&
           max_code - get_zero_level(WeightFormat::int8) < get_zero_level(format);
  };
  for (Index matrix = 0; matrix < stored.matrix_count; ++matrix) {
    for (Index row = first; row < end && fits(WeightFormat::int6); ++row) {
      const uint8_t* const codes = stored.codes + (matrix * stored.n + row) * row_bytes;
      for (Index i = 0; i < stored.k; ++i) {
        min_code = std::min(min_code, codes[i]);
        max_code = std::max(max_code, codes[i]);
      }
    }
  }
  return min_code == max_code ? 0 : get_bit_width(*std::ranges::find_if(kIntegerFormats, fits));
}

struct ColumnRange {
  Index first_column;
  int bits;
};

std::vector<ColumnRange> find_column_ranges(const StoredWeights& stored, Index panel_columns,
                                            ThreadPool& pool) {
  std::vector<int> bits(ceil_div(stored.n, panel_columns));
  constexpr Index kCodesPerTask = Index{4} << 20;
  pool.for_each_range(
      std::ssize(bits), ceil_div(kCodesPerTask, panel_columns * stored.k), [&](Index begin, Index end) {
        for (Index i = begin; i < end; ++i)
          bits[i] =
              get_level_bit_width(stored, i * panel_columns, std::min((i + 1) * panel_columns, stored.n));
      });
  std::vector<ColumnRange> ranges;
  for (Index i = 0; i < std::ssize(bits); ++i) {
    if (bits[i] != 0 && (ranges.empty() || bits[i] != ranges.back().bits))
      ranges.push_back({ranges.empty() ? 0 : i * panel_columns, bits[i]});
  }
  if (ranges.empty() || std::ssize(ranges) > kMaxSegments) return {{0, std::ranges::max(bits)}};
  return ranges;
}

}  // namespace

DenseWeights::DenseWeights(const StoredWeights& stored, bool quantize_activations, const Kernels& kernels,
                           ThreadPool& pool) {
  const bool may_narrow = quantize_activations && stored.format == WeightFormat::int8 &&
                          stored.zero_points == nullptr && stored.k % kNarrowMultiple == 0 &&
                          stored.block_size % kNarrowMultiple == 0;
  const std::vector<ColumnRange> ranges = may_narrow
                                              ? find_column_ranges(stored, kernels.panel_columns, pool)
                                              : std::vector<ColumnRange>{{0, get_bit_width(stored.format)}};
  for (size_t i = 0; i < ranges.size(); ++i) {
    const Index first = ranges[i].first_column;
    WeightColumns columns{(i + 1 < ranges.size() ? ranges[i + 1].first_column : stored.n) - first,
                          {stored, first}};
    if (may_narrow)
      columns.narrowed = *std::ranges::find_if(
          kIntegerFormats, [&](WeightFormat f) { return get_bit_width(f) >= ranges[i].bits; });
    segments_.push_back({first, PackedWeights(columns, quantize_activations, kernels, pool)});
  }
}

DenseWeights::DenseWeights(const StoredFloats& floats, const Kernels& kernels, ThreadPool& pool) {
  segments_.push_back({0, PackedWeights(floats, kernels, pool)});
}

}  // namespace qmoe
