// The running softmax of one query. Scores are in powers of two, which saves a product for each.
#pragma once

#include "kernels/vector.h"

namespace qmoe {
namespace {

constexpr float kLog2E = 1.44269504F;
constexpr float kNoScore = -3e38F;  // finite, so that the difference of two is 0 and not NaN
constexpr int kPageVectors = kPageKeys / kLanes;

using PageRow = Floats[kPageVectors];  // one value per key of a page

// 2^x for x <= 0: exactly 1 at 0, exactly 0 below -127, and NaN for NaN. Within 2e-7, or if rough 2e-4.
template <bool kRough = false>
QMOE_INLINE Floats exp2(Floats x) {
  constexpr float kBiasedRounder = kRoundingBias + 127;  // leaves a float's exponent field in the low bits
  const Floats bounded = max(splat(-127.0F), x);
  const Floats shifted = bounded + kBiasedRounder;
  const Floats fraction = bounded - (shifted - kBiasedRounder);
  Floats series;
  if constexpr (kRough) {
    series = fma(fma(fraction, splat(0.05500893F), splat(0.24221096F)), fraction, splat(0.69328293F));
  } else {
    series = fma(fraction, splat(1.5403530e-4F), splat(1.3400432e-3F));
    series = fma(fma(series, fraction, splat(9.6181291e-3F)), fraction, splat(5.5503272e-2F));
    series = fma(fma(series, fraction, splat(0.24022651F)), fraction, splat(0.69314720F));
  }
  return fma(series, fraction, splat(1.0F)) * as<Floats>(as<Words>(shifted) << 23);
}

// The maximum of a row, broadcast to every lane.
QMOE_INLINE Floats reduce_max(const PageRow& row) {
  Floats maximum[2] = {row[0], row[1]};
  QMOE_UNROLL
  for (int v = 2; v < kPageVectors; ++v) maximum[v % 2] = max(maximum[v % 2], row[v]);
  return max_lanes(max(maximum[0], maximum[1]));
}

// Applies the soft cap and the bias to a query's scores, and masks the keys outside its range.
inline void adjust_scores(const AttendArgs& a, const KeyRange& key_range, PageRow& scores) {
  const auto begin = static_cast<int32_t>(max<Index>(key_range.begin - a.first, 0));
  const auto end = static_cast<int32_t>(min(key_range.end - a.first, kPageKeys));
  PageRow bias = {};
  if (key_range.bias != nullptr && begin < end) {
    std::memcpy(reinterpret_cast<float*>(bias) + begin, key_range.bias + a.first + begin,
                (end - begin) * sizeof(float));
  }
  const float cap = a.softcap * kLog2E;
  for (int v = 0; v < kPageVectors; ++v) {
    const Floats capped = cap > 0 ? cap * (2.0F * sigmoid(scores[v] * (2.0F / cap)) - 1.0F) : scores[v];
    const Ints keys = get_lane_indices() + static_cast<int32_t>(v * kLanes);
    scores[v] = ((keys >= begin) & (keys < end)) ? fma(bias[v], splat(kLog2E), capped) : splat(-kInfinity);
  }
}

// Converts the scores of `rows` queries to weights, and writes the factors that rescale their earlier
// outputs. Each loop does one step for all the rows, so that their long chains overlap.
template <bool kRough>
QMOE_INLINE void update_softmax(const PageFormat& format, const AttendArgs& a, Index first_query, Index rows,
                                PageRow* scores, float* rescales) {
  float* const states = a.states + first_query * format.state_floats();
  float maximum[kTileRows];
  for (Index r = 0; r < rows; ++r) {
    const KeyRange& key_range = a.key_range[first_query + r];
    if (a.softcap > 0 || key_range.bias || key_range.begin > a.first || key_range.end < a.first + kPageKeys)
      adjust_scores(a, key_range, scores[r]);
    maximum[r] = max(states[r * format.state_floats() + format.maximum_offset()], reduce_max(scores[r])[0]);
  }
  for (Index r = 0; r < rows; ++r) {
    float* const state = states + r * format.state_floats();
    const Floats rescale = exp2<kRough>(splat(state[format.maximum_offset()] - maximum[r]));
    Floats total = load<Floats>(state + format.total_offset()) * rescale;
    QMOE_UNROLL
    for (int v = 0; v < kPageVectors; ++v) {
      scores[r][v] = exp2<kRough>(scores[r][v] - maximum[r]);
      total += scores[r][v];
    }
    store(state + format.total_offset(), total);
    state[format.maximum_offset()] = maximum[r];
    rescales[r] = rescale[0];
  }
}

// Whether any query's key range overlaps the page. A fully masked page changes no state.
QMOE_INLINE bool overlaps_page(const AttendArgs& a, Index first_query, Index rows) {
  bool overlaps = false;
  for (Index q = first_query; q < first_query + rows; ++q)
    overlaps |= a.key_range[q].begin < a.first + kPageKeys && a.key_range[q].end > a.first;
  return overlaps;
}

void reset_states(const PageFormat& format, float* states, Index count) {
  std::memset(states, 0, count * format.state_floats() * sizeof(float));
  for (Index q = 0; q < count; ++q) states[q * format.state_floats() + format.maximum_offset()] = kNoScore;
}

void merge_states(const PageFormat& format, const float* other, float* state) {
  const Index offset = format.maximum_offset();
  const float maximum = max(state[offset], other[offset]);
  const Floats rescale = exp2(splat(state[offset] - maximum));
  const Floats other_rescale = exp2(splat(other[offset] - maximum));
  for (Index i = 0; i < offset; i += kLanes)
    store(state + i, fma(load<Floats>(other + i), other_rescale, load<Floats>(state + i) * rescale));
  state[offset] = maximum;
}

// The factor that normalizes a finished state's output.
QMOE_INLINE float compute_normalizer(const PageFormat& format, const float* state, float sink) {
  const float maximum = max(sink * kLog2E, state[format.maximum_offset()]);
  const Floats rescale = exp2(splat(state[format.maximum_offset()] - maximum));
  const Floats total = sum_lanes(load<Floats>(state + format.total_offset()));
  return (rescale / fma(total, rescale, exp2(splat(sink * kLog2E - maximum))))[0];
}

}  // namespace
}  // namespace qmoe
