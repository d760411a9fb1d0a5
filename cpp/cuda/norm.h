// Adds an fp16 branch to the fp32 residual stream, and normalizes the sum: one block for each token.
#pragma once

#include <cmath>

#include "cuda/block.h"
#include "cuda/launch.h"

namespace qmoe::cuda {

constexpr int kNormThreads = 256;

__global__ void __launch_bounds__(kNormThreads) residual_norm(NormArguments call) {
  const size_t start = size_t{blockIdx.x} * call.width;
  const auto* const branch = static_cast<const __half*>(call.branch) + start;
  auto* const fp16_output = static_cast<__half*>(call.fp16_output) + start;
  float* const sum = call.sum + start;

  float squares = 0;
  for (int i = threadIdx.x; i < call.width; i += kNormThreads) {
    sum[i] = call.residual[start + i] + call.factor * static_cast<float>(branch[i]);
    squares += sum[i] * sum[i];
  }
  const float mean_square = reduce_block_sum<kNormThreads>(squares) / static_cast<float>(call.width);
  const float inverse = 1 / sqrtf(mean_square + call.epsilon);
  for (int i = threadIdx.x; i < call.width; i += kNormThreads) {
    const float normed = sum[i] * inverse * call.gain[i];
    call.fp32_output[start + i] = normed;
    fp16_output[i] = static_cast<__half>(normed);
  }
}

}  // namespace qmoe::cuda
