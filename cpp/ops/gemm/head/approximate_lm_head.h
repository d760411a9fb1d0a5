// An LM head for samplers that need only the largest logits.
//
// A 4-bit copy of the weights estimates every logit, reading half of the bytes. The error of each estimate
// has a known deviation, so only the tokens that could be in the top k are rescored with the exact weights.
#pragma once

#include "ops/gemm/head/requantized_head.h"
#include "ops/gemm/matmul.h"

namespace qmoe {

class ApproximateLmHead {
 public:
  // Whether a 4-bit copy would be smaller. `exact` was packed from `stored`.
  static bool is_supported(const StoredWeights& stored, const DenseWeights& exact);

  // `exact` must outlive this.
  ApproximateLmHead(const StoredWeights& stored, const DenseWeights& exact, const Kernels& kernels,
                    ThreadPool& pool);

  // As matmul, with one input row per element of `top_k`. Only a row's `top_k` largest logits are guaranteed
  // to be exact, or all for 0; the others may be estimates, which are smaller than those. A row's result
  // depends only on its own input and `top_k`.
  void multiply(const Context& context, const float* input, std::span<const Index> top_k,
                float* logits) const;

 private:
  const DenseWeights& exact_;
  RequantizedHead requantized_;
};

}  // namespace qmoe
