// A mixture-of-experts layer.
#pragma once

#include "ops/experts/expert_cache.h"
#include "ops/gemm/plan.h"
#include "ops/moe/routing.h"

namespace qmoe {

struct MoeLayer {
  RoutingRule routing;
  Activation activation;
  ExpertCache* cache;
  ExpertLayer* experts;

  // The dimensions and encodings that all experts share.
  [[nodiscard]] const PackedWeights& up() const { return experts->prototype.up; }
  [[nodiscard]] const PackedWeights& down() const { return experts->prototype.down; }
};

struct MoeInput {
  const float* hidden;  // [tokens][up().k()]
  const float* logits;  // [tokens][experts]
  const float* mixing;  // like the logits; may be null
  Index tokens;
};

// A token's output has the same bits in any batch, on any number of threads and with any experts in memory.
void run_moe(const Context& context, const MoeLayer& layer, const MoeInput& input, float* output);

// The tasks of both GEMMs. A token's experts must be summed in ascending order. Either each of `strips` owns
// a range of output columns and iterates over all of `down`, or, with few rows or many threads, there are no
// strips: every block of `down` is a task, and a final stage sums their results.
struct MoePlan {
  Tiling up_tiling;
  Tiling down_tiling;
  bool encodes_separately;  // a separate stage encodes the activations, which allows narrower tasks
  Index up_unit;
  std::vector<GemmBlock> up;
  std::vector<GemmBlock> down;
  std::vector<GemmBlock> strips;
};

// Whether `rows` (token, expert) pairs are summed faster in strips.
bool should_use_strips(const Context& context, const MoeLayer& layer, Index rows);

// `starts[e]` is the first row of expert e among the (token, expert) pairs sorted by expert. They may be a
// part of a batch that has `batch_rows`.
MoePlan plan_moe(const Context& context, const MoeLayer& layer, std::span<const Index> starts,
                 Index batch_rows, bool uses_strips);

}  // namespace qmoe
