// A 4-bit copy of an LM head, with bounds on its errors.
#pragma once

#include "ops/gemm/weights.h"

namespace qmoe {

struct RequantizedHead {
  // `stored` is one matrix of 8-bit codes without zero points. Its k and block size are multiples of 32.
  RequantizedHead(const StoredWeights& stored, const Kernels& kernels, ThreadPool& pool);

  std::vector<float> mean_row;  // subtracted from every row, since it shifts all logits equally
  PackedWeights weights;
  // Per panel: an upper bound on the standard deviation of the logit errors, for a unit-norm input.
  std::vector<float> deviations;
};

}  // namespace qmoe
