// Expert scoring and top-k selection for one token.
#pragma once

#include "kernels/vector.h"

namespace qmoe {
namespace {

template <Floats (*function)(Floats)>
void map_vectors(const float* values, Index count, float* results) {
  for (Index i = 0; i < count; i += kLanes) store(results + i, function(load<Floats>(values + i)));
}

bool add_bias(const float* scores, const float* bias, Index count, float* sums) {
  Ints is_number = splat(-1);
  Index i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const Floats sum = load<Floats>(scores + i) + load<Floats>(bias + i);
    store(sums + i, sum);
    is_number &= sum <= kInfinity;
  }
  for (; i < count; ++i) {
    sums[i] = scores[i] + bias[i];
    is_number &= splat(sums[i]) <= kInfinity;
  }
  return get_lane_mask(~is_number) == 0;
}

QMOE_INLINE Floats load_scores(const float* scores, Index offset, Index count) {
  return select_first_lanes(load<Floats>(scores + offset), count - offset, splat(-kInfinity));
}

void softmax(const float* logits, Index count, float* scores) {
  Floats max_score = splat(-kInfinity);
  for (Index i = 0; i < count; i += kLanes) max_score = max(max_score, load_scores(logits, i, count));
  max_score = max_lanes(max_score);
  Floats total{};
  for (Index i = 0; i < count; i += kLanes) {
    const Floats score = exp(load_scores(logits, i, count) - max_score);
    store(scores + i, score);
    total += score;
  }
  const Floats inverse = 1.0F / sum_lanes(total);
  for (Index i = 0; i < count; i += kLanes) store(scores + i, load<Floats>(scores + i) * inverse);
}

template <int distance = kLanes / 2>
QMOE_INLINE void merge_top_two(Floats& max_score, Floats& second_score) {
  const Floats other = swap_lanes<distance>(max_score);
  second_score = max(min(max_score, other), max(second_score, swap_lanes<distance>(second_score)));
  max_score = max(max_score, other);
  if constexpr (distance > 1) merge_top_two<distance / 2>(max_score, second_score);
}

void score_groups(const float* scores, Index groups, Index size, bool top_two, float* group_scores) {
  for (Index g = 0; g < groups; ++g, scores += size) {
    Floats max_score = splat(-kInfinity);
    Floats second_score = max_score;
    for (Index i = 0; i < size; i += kLanes) {
      const Floats score = load_scores(scores, i, size);
      second_score = max(second_score, min(max_score, score));
      max_score = max(max_score, score);
    }
    merge_top_two(max_score, second_score);
    group_scores[g] =
        max(top_two ? max_score[0] + second_score[0] : max_score[0], -kInfinity);  // inf - inf ranks last
  }
}

// The rank, among all `count` scores, of each score in the vector at `offset`.
QMOE_INLINE Ints compute_ranks(const float* scores, Index count, Index offset) {
  const auto values = load<Floats>(scores + offset);
  const Ints positions = get_lane_indices() + static_cast<int32_t>(offset);
  Ints rank{};
  Ints position{};
  for (Index i = 0; i < count; ++i, position += 1) {
    const Floats other = splat(scores[i]);
    rank -= (other > values) | ((other == values) & (position < positions));
  }
  return rank;
}

// A lower bound on the k-th largest score: the k-th largest among `buckets` partial maxima.
QMOE_INLINE Floats find_threshold(const float* scores, Index count, Index k, Index buckets, float* maxima) {
  for (Index b = 0; b < buckets; b += kLanes) {
    Floats max_score = splat(-kInfinity);
    for (Index i = b; i + kLanes <= count; i += buckets) max_score = max(max_score, load<Floats>(scores + i));
    store(maxima + b, max_score);
  }
  Floats bound = splat(-kInfinity);
  for (Index b = 0; b < buckets; b += kLanes) {
    const auto values = load<Floats>(maxima + b);
    Ints rank{};
    for (Index i = 0; i < buckets; ++i) rank -= splat(maxima[i]) >= values;
    bound = max(bound, rank >= static_cast<int32_t>(k) ? values : splat(-kInfinity));
  }
  return max_lanes(bound);
}

// Ranking by counting is branch-free but quadratic, so a threshold first reduces the number of candidates.
void top_k(const float* scores, Index count, Index k, int32_t* indices, int32_t* scratch) {
  const Index stride = count + 2 * kMaxLanes;
  auto* const candidates = reinterpret_cast<float*>(scratch + stride);
  const Index buckets = (2 * k + kLanes - 1) / kLanes * kLanes;
  const Floats bound = count > buckets ? find_threshold(scores, count, k, buckets,
                                                        reinterpret_cast<float*>(scratch + 2 * stride))
                                       : splat(-kInfinity);

  Index candidate_count = 0;
  constexpr Index kMaskBits = 64;
  for (Index base = 0; base < count; base += kMaskBits) {
    const Index length = min(kMaskBits, count - base);
    uint64_t mask = 0;
    for (Index i = 0; i < length; i += kLanes)
      mask |= uint64_t{get_lane_mask(load<Floats>(scores + base + i) >= bound)} << i;
    for (mask &= ~uint64_t{0} >> (kMaskBits - length); mask != 0; mask &= mask - 1) {
      const Index expert = base + __builtin_ctzll(mask);
      scratch[candidate_count] = static_cast<int32_t>(expert);
      candidates[candidate_count++] = scores[expert];
    }
  }

  Index selected_count = 0;
  for (Index offset = 0; offset < candidate_count; offset += kLanes) {
    const uint32_t selected_mask =
        get_lane_mask(compute_ranks(candidates, candidate_count, offset) < static_cast<int32_t>(k));
    for (Index i = offset; i < min(candidate_count, offset + kLanes); ++i) {
      scratch[selected_count] = scratch[i];
      selected_count += selected_mask >> (i - offset) & 1;
    }
  }
  for (Index i = 0; i < k; ++i) indices[i] = scratch[i];
}

}  // namespace
}  // namespace qmoe
