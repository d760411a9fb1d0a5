// Expert selection: QMoE's built-in routing, and the fused grouped router.
#pragma once

#include "ops/context.h"
#include "ops/moe/grouped_router.h"

namespace qmoe {

// QMoE's attributes. 1 <= k <= experts, and the sparse mixer takes k = 2.
struct RoutingRule {
  Index experts;
  Index k;
  bool normalize;
  bool sparse_mixer;
};

// For each of `tokens` rows, writes k experts in ascending order and their weights. `mixing` may be null.
// A row with NaN or +inf logits gets NaN weights.
void route(const Kernels& kernels, const RoutingRule& rule, const float* logits, const float* mixing,
           Index tokens, int32_t* experts, float* weights);

}  // namespace qmoe
