// What the fused router computes, for its CPU and CUDA kernels alike.
#pragma once

#include <cstddef>

namespace qmoe {

struct Context;

// As in custom_ops/schemas/router.py.
constexpr float kUnchosenScore = -1e4F;
constexpr float kSmallestWeight = 1e-30F;
constexpr float kNormalizeEpsilon = 1e-20F;

// The attributes of qmoe::GroupedTopK, whose definition is in custom_ops/schemas/router.py.
struct GroupedRouter {
  std::ptrdiff_t k;
  bool sigmoid;
  std::ptrdiff_t groups;
  std::ptrdiff_t kept_groups;
  std::ptrdiff_t group_top;
  bool normalize;
  float scale;

  // Throws if these attributes do not fit that many experts.
  void check(std::ptrdiff_t experts) const;

  // A row with a NaN score gets NaN for its first k scores and its total.
  void run(const Context& context, const float* logits, const float* bias, std::ptrdiff_t tokens,
           std::ptrdiff_t experts, float* scores, float* totals) const;
};

}  // namespace qmoe
