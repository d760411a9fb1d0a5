// Reductions over the threads of a block. Every thread must call them, and every thread gets the result.
//
// The kernels use only a few of CUDA's built-ins, which tests/cpp/cuda also defines for host threads.
#pragma once

#include <cstdint>

namespace qmoe::cuda {

constexpr int kWarpSize = 32;
constexpr unsigned kFullWarpMask = 0xffffffff;

// Combines one value from each warp, in the same order in every thread.
template <int kThreads, class Value, class Combine>
__device__ Value reduce_across_warps(Value value, Combine combine) {
  __shared__ Value by_warp[kThreads / kWarpSize];
  __syncthreads();  // the previous result has been read
  if (threadIdx.x % kWarpSize == 0) by_warp[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  Value result = by_warp[0];
  for (int warp = 1; warp < kThreads / kWarpSize; ++warp) result = combine(result, by_warp[warp]);
  return result;
}

template <int kThreads>
__device__ float reduce_block_sum(float value) {
  for (int step = kWarpSize / 2; step > 0; step /= 2) value += __shfl_xor_sync(kFullWarpMask, value, step);
  return reduce_across_warps<kThreads>(value, [](float a, float b) { return a + b; });
}

// The warp's instruction takes 32 bits, so the halves go in turn.
template <int kThreads>
__device__ uint64_t reduce_block_max(uint64_t value) {
  const auto own_high = static_cast<unsigned>(value >> 32);
  const unsigned high = __reduce_max_sync(kFullWarpMask, own_high);
  const unsigned low = __reduce_max_sync(kFullWarpMask, own_high == high ? static_cast<unsigned>(value) : 0U);
  return reduce_across_warps<kThreads>(uint64_t{high} << 32 | low,
                                       [](uint64_t a, uint64_t b) { return a > b ? a : b; });
}

}  // namespace qmoe::cuda
