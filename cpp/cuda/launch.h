// The CUDA kernels, as the code that g++ compiles sees them. All pointers are on the device.
#pragma once

#include <cstdint>

#include "ops/moe/grouped_router.h"

namespace qmoe::cuda {

// qmoe::GroupedTopK, for rows of `experts` logits. `router.check(experts)` has passed.
struct RouterArguments {
  GroupedRouter router;
  int experts;
  const float* logits;
  const float* bias;
  float* scores;
  float* totals;
};

// sum = residual + factor * branch, and its RMS norm in both precisions, for rows of `width` values.
struct NormArguments {
  int width;
  float factor;
  float epsilon;
  const float* residual;
  const void* branch;  // fp16
  const float* gain;
  void* fp16_output;  // fp16
  float* fp32_output;
  float* sum;
};

// Each queues one kernel on `stream`, with a block for each row. They throw if CUDA refuses.
void launch(const RouterArguments& call, int64_t rows, void* stream);
void launch(const NormArguments& call, int64_t rows, void* stream);

}  // namespace qmoe::cuda
