// The fused grouped top-k router: one block for each token.
//
// Nothing here has a fixed size. The token's output row serves as working memory, and the k best are found
// as a threshold, by k reductions, each for the largest rank below the previous one.
#pragma once

#include <cmath>

#include "cuda/block.h"
#include "cuda/launch.h"

namespace qmoe::cuda {

constexpr int kRouterThreads = 128;

// Orders candidates by their value, and equal values by the lower index. No two share a rank.
using Rank = uint64_t;
constexpr Rank kExcluded = 0;  // the rank of NaN

__device__ inline Rank make_rank(float value, int index) {
  if (value != value) return kExcluded;
  const unsigned bits = __float_as_uint(value + 0.0F);  // the sum turns -0 into 0
  const unsigned ordered = (bits >> 31) != 0 ? ~bits : bits | 0x80000000U;
  return Rank{ordered} << 32 | ~static_cast<unsigned>(index);
}

__device__ inline int get_index(Rank rank) { return static_cast<int>(~static_cast<unsigned>(rank)); }

// The k-th largest rank among `count` candidates. Thread t looks only at the
// candidates t, t + kRouterThreads and so on.
template <class GetRank>
__device__ Rank find_kth_rank(int k, int count, GetRank get_rank) {
  Rank last = ~Rank{0};
  for (int iteration = 0; iteration < k; ++iteration) {
    Rank best = kExcluded;
    for (int i = threadIdx.x; i < count; i += kRouterThreads) {
      const Rank rank = get_rank(i);
      if (rank < last && rank > best) best = rank;
    }
    last = reduce_block_max<kRouterThreads>(best);
  }
  return last;
}

// The softmax or sigmoid of one token's logits.
class Scores {
 public:
  __device__ Scores(const float* logits, int count, bool sigmoid) : logits_(logits), sigmoid_(sigmoid) {
    if (sigmoid) return;
    const Rank top = find_kth_rank(1, count, [&](int i) { return make_rank(logits[i], i); });
    max_logit_ = top == kExcluded ? NAN : logits[get_index(top)];
    float sum = 0;
    for (int i = threadIdx.x; i < count; i += kRouterThreads) sum += expf(logits[i] - max_logit_);
    sum_ = reduce_block_sum<kRouterThreads>(sum);
  }

  __device__ float operator[](int i) const {
    return sigmoid_ ? 1 / (1 + expf(-logits_[i])) : expf(logits_[i] - max_logit_) / sum_;
  }

 private:
  const float* logits_;
  bool sigmoid_;
  float max_logit_ = 0;
  float sum_ = 1;
};

// Sets the biased scores outside the best groups to NaN, which ranks below even minus infinity.
__device__ inline void mask_unselected_groups(const GroupedRouter& router, int experts, float* biased) {
  const auto groups = static_cast<int>(router.groups);
  const int size = experts / groups;
  const auto get_rank = [&](int group) {
    float first = -INFINITY;
    float second = -INFINITY;
    for (int i = group * size; i < (group + 1) * size; ++i) {
      second = fmaxf(second, fminf(first, biased[i]));
      first = fmaxf(first, biased[i]);
    }
    return make_rank(router.group_top == 2 ? first + second : first, group);
  };
  __syncthreads();  // until now, and again afterwards, threads divide the row by expert and not by group
  const Rank min_group_rank = find_kth_rank(static_cast<int>(router.kept_groups), groups, get_rank);
  for (int group = threadIdx.x; group < groups; group += kRouterThreads) {
    if (get_rank(group) >= min_group_rank) continue;
    for (int i = group * size; i < (group + 1) * size; ++i) biased[i] = NAN;
  }
  __syncthreads();
}

__global__ void __launch_bounds__(kRouterThreads) grouped_top_k(RouterArguments call) {
  const GroupedRouter& router = call.router;
  const int experts = call.experts;
  const size_t start = size_t{blockIdx.x} * experts;
  const Scores scores(call.logits + start, experts, router.sigmoid);
  float* const row = call.scores + start;

  bool has_nan = false;
  for (int i = threadIdx.x; i < experts; i += kRouterThreads) {
    row[i] = scores[i] + call.bias[i];
    has_nan |= row[i] != row[i];
  }
  if (reduce_block_max<kRouterThreads>(has_nan) != 0) {
    for (int i = threadIdx.x; i < experts; i += kRouterThreads) row[i] = i < router.k ? NAN : kUnchosenScore;
    if (threadIdx.x == 0) call.totals[blockIdx.x] = NAN;
    return;
  }

  if (router.kept_groups < router.groups) mask_unselected_groups(router, experts, row);
  const auto get_rank = [&](int i) { return make_rank(row[i], i); };
  const Rank min_expert_rank = find_kth_rank(static_cast<int>(router.k), experts, get_rank);

  float total = 0;
  for (int i = threadIdx.x; i < experts; i += kRouterThreads) {
    const bool is_chosen = get_rank(i) >= min_expert_rank;
    total += is_chosen ? scores[i] : 0;
    row[i] = is_chosen ? logf(fmaxf(scores[i], kSmallestWeight)) : kUnchosenScore;
  }
  total = reduce_block_sum<kRouterThreads>(total);
  if (threadIdx.x == 0) {
    call.totals[blockIdx.x] = (router.normalize ? total / (total + kNormalizeEpsilon) : total) * router.scale;
  }
}

}  // namespace qmoe::cuda
