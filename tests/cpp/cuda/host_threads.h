// The CUDA built-ins that our kernels use, on host threads: a real thread for each of a block's, so that
// ThreadSanitizer sees any barrier that a kernel lacks. Blocks run one after another.
#pragma once

#include <algorithm>
#include <array>
#include <barrier>
#include <bit>
#include <cstdint>
#include <deque>
#include <thread>
#include <vector>

#define __global__ inline
#define __device__
#define __shared__ static
#define __launch_bounds__(threads)

using __half = _Float16;

struct Coordinate {
  unsigned x;
};
inline thread_local Coordinate threadIdx;
inline thread_local Coordinate blockIdx;

namespace host_threads {

constexpr unsigned kLanes = 32;

struct Warp {
  std::barrier<> barrier{kLanes};
  // Exchanges alternate between two sets, so that one barrier for each is enough.
  std::array<std::array<uint32_t, kLanes>, 2> lane_values;
};

inline thread_local Warp* warp;
inline thread_local std::barrier<>* block;
inline thread_local unsigned exchanges;

inline const std::array<uint32_t, kLanes>& exchange(uint32_t value) {
  auto& lane_values = warp->lane_values[exchanges++ % 2];
  lane_values[threadIdx.x % kLanes] = value;
  warp->barrier.arrive_and_wait();
  return lane_values;
}

template <class Call>
void launch(void (*kernel)(Call), unsigned blocks, unsigned threads, const Call& call) {
  std::barrier<> block_barrier(threads);
  std::deque<Warp> warps(threads / kLanes);
  std::vector<std::jthread> running;
  for (unsigned thread = 0; thread < threads; ++thread) {
    running.emplace_back([&, thread] {
      threadIdx.x = thread;
      warp = &warps[thread / kLanes];
      block = &block_barrier;
      for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
        kernel(call);
        block->arrive_and_wait();
      }
    });
  }
}

}  // namespace host_threads

inline void __syncthreads() { host_threads::block->arrive_and_wait(); }

inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }

inline float __shfl_xor_sync(unsigned /*mask*/, float value, int step) {
  const auto& lane_values = host_threads::exchange(std::bit_cast<uint32_t>(value));
  return std::bit_cast<float>(lane_values[(threadIdx.x ^ step) % host_threads::kLanes]);
}

inline unsigned __reduce_max_sync(unsigned /*mask*/, unsigned value) {
  return std::ranges::max(host_threads::exchange(value));
}
