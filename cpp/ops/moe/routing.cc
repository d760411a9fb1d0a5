#include "ops/moe/routing.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace qmoe {
namespace {

// Twice the jitter that QMoE's GPU kernels hard-code.
constexpr float kSparseMixerMargin = 0.02F;

// One thread's scratch arrays, padded for kernels that read whole vectors.
class RoutingScratch {
 public:
  explicit RoutingScratch(Index experts) : stride_(round_up(experts + 2 * kMaxLanes, kMaxLanes)) {
    thread_local ScratchBuffer float_scratch;
    thread_local ScratchBuffer index_scratch;
    floats_ = float_scratch.allocate<float>(4 * stride_);
    indices_ = index_scratch.allocate<int32_t>(5 * stride_);
  }
  [[nodiscard]] float* scores() const { return floats_; }
  [[nodiscard]] float* selection_scores() const { return floats_ + stride_; }
  [[nodiscard]] float* group_scores() const { return floats_ + 2 * stride_; }
  [[nodiscard]] float* weights() const { return floats_ + 3 * stride_; }
  [[nodiscard]] int32_t* kept_groups() const { return indices_; }
  [[nodiscard]] int32_t* selected() const { return indices_ + stride_; }
  [[nodiscard]] int32_t* top_k_scratch() const { return indices_ + 2 * stride_; }

 private:
  Index stride_;
  float* floats_;
  int32_t* indices_;
};

// Written without an early exit, so that it vectorizes.
bool has_nan_or_positive_infinity(const float* values, Index count) {
  int has_non_finite = 0;
  for (Index i = 0; i < count; ++i) has_non_finite |= values[i] < INFINITY ? 0 : 1;
  return has_non_finite != 0;
}

// The softmax weight of `selected_expert` among the logits within the margin below it, except `excluded`.
float compute_sparse_mixer_weight(const float* logits, Index count, Index selected_expert, Index excluded) {
  float total = 0;
  for (Index e = 0; e < count; ++e) {
    const float gap = logits[selected_expert] - logits[e];
    if (e != excluded && gap <= kSparseMixerMargin * std::max(std::abs(logits[e]), logits[selected_expert])) {
      total += std::exp(-gap);
    }
  }
  return 1 / total;
}

void compute_weights(const Kernels& kernels, const RoutingRule& rule, const RoutingScratch& scratch,
                     const float* mixing, const int32_t* experts, float* weights) {
  float* const logits = scratch.selection_scores();
  if (mixing != nullptr) {
    for (Index i = 0; i < rule.k; ++i) weights[i] = mixing[experts[i]];
    const float total = std::accumulate(weights, weights + rule.k, 0.0F);
    if (!rule.normalize || total == 0) return;
    for (Index i = 0; i < rule.k; ++i) weights[i] /= total;
  } else if (rule.sparse_mixer) {
    const int best = logits[experts[1]] > logits[experts[0]] ? 1 : 0;
    weights[best] = compute_sparse_mixer_weight(logits, rule.experts, experts[best], -1);
    weights[1 - best] = compute_sparse_mixer_weight(logits, rule.experts, experts[1 - best], experts[best]);
  } else if (rule.normalize) {
    for (Index i = 0; i < rule.k; ++i) scratch.weights()[i] = logits[experts[i]];
    kernels.softmax(scratch.weights(), rule.k, scratch.scores());
    std::copy_n(scratch.scores(), rule.k, weights);
  } else {
    kernels.softmax(logits, rule.experts, scratch.scores());
    for (Index i = 0; i < rule.k; ++i) weights[i] = scratch.scores()[experts[i]];
  }
}

// Fills scratch.selected(), considering only the experts of the best groups.
void select_experts(const Kernels& kernels, const GroupedRouter& router, const RoutingScratch& scratch,
                    Index experts) {
  float* const selection_scores = scratch.selection_scores();
  int32_t* const selected = scratch.selected();
  if (router.kept_groups == router.groups) {
    kernels.top_k(selection_scores, experts, router.k, selected, scratch.top_k_scratch());
    return;
  }
  const auto size = static_cast<int32_t>(experts / router.groups);
  kernels.score_groups(selection_scores, router.groups, size, router.group_top == 2, scratch.group_scores());
  kernels.top_k(scratch.group_scores(), router.groups, router.kept_groups, scratch.kept_groups(),
                scratch.top_k_scratch());
  for (Index g = 0; g < router.kept_groups; ++g) {
    if (scratch.kept_groups()[g] != g)
      std::copy_n(selection_scores + Index{scratch.kept_groups()[g]} * size, size,
                  selection_scores + g * size);
  }
  kernels.top_k(selection_scores, router.kept_groups * size, router.k, selected, scratch.top_k_scratch());
  for (Index i = 0; i < router.k; ++i)
    selected[i] = scratch.kept_groups()[selected[i] / size] * size + selected[i] % size;
}

// Returns the token's total.
float route_token(const Kernels& kernels, const GroupedRouter& router, const RoutingScratch& scratch,
                  const float* logits, const float* bias, Index experts, float* routed) {
  float* const scores = scratch.scores();
  float* const selection_scores = scratch.selection_scores();
  // Only a last, partial vector would read past the row.
  if (experts % kernels.lanes != 0) logits = std::copy_n(logits, experts, scores) - experts;
  (router.sigmoid ? kernels.sigmoid : kernels.softmax)(logits, experts, scores);
  const bool has_no_nan = kernels.add_bias(scores, bias, experts, selection_scores);

  std::fill_n(routed, experts, kUnchosenScore);
  if (!has_no_nan) {
    std::fill_n(routed, router.k, NAN);
    return NAN;
  }
  select_experts(kernels, router, scratch, experts);

  float total = 0;
  for (Index i = 0; i < router.k; ++i) {
    total += scores[scratch.selected()[i]];
    scratch.weights()[i] = std::max(scores[scratch.selected()[i]], kSmallestWeight);
  }
  kernels.logarithm(scratch.weights(), router.k, scratch.weights());
  for (Index i = 0; i < router.k; ++i) routed[scratch.selected()[i]] = scratch.weights()[i];
  return (router.normalize ? total / (total + kNormalizeEpsilon) : total) * router.scale;
}

}  // namespace

void route(const Kernels& kernels, const RoutingRule& rule, const float* logits, const float* mixing,
           Index tokens, int32_t* experts, float* weights) {
  const RoutingScratch scratch(rule.experts);
  for (Index t = 0; t < tokens; ++t, logits += rule.experts, experts += rule.k, weights += rule.k) {
    if (has_nan_or_positive_infinity(logits, rule.experts)) {
      std::iota(experts, experts + rule.k, 0);
      std::fill_n(weights, rule.k, NAN);
      continue;
    }
    std::copy_n(logits, rule.experts, scratch.selection_scores());
    kernels.top_k(scratch.selection_scores(), rule.experts, rule.k, experts, scratch.top_k_scratch());
    compute_weights(kernels, rule, scratch, mixing != nullptr ? mixing + t * rule.experts : nullptr, experts,
                    weights);
  }
}

void GroupedRouter::run(const Context& context, const float* logits, const float* bias, Index tokens,
                        Index experts, float* scores, float* totals) const {
  context.pool.for_each_range(tokens, get_items_per_task(experts), [&](Index begin, Index end) {
    const RoutingScratch scratch(experts);
    for (Index t = begin; t < end; ++t) {
      totals[t] = route_token(context.kernels, *this, scratch, logits + t * experts, bias, experts,
                              scores + t * experts);
    }
  });
}

}  // namespace qmoe
