// Sizes and helpers that every layer of the library uses.
#pragma once

#include <cstddef>
#include <cstdint>

namespace qmoe {

using Index = std::ptrdiff_t;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

constexpr Index kCacheLine = 64;
constexpr Index kMaxLanes = 16;

// Prefetches `bytes` into the L2 cache. The addresses need not be valid.
[[gnu::always_inline]] inline void prefetch_l2(const void* first, Index bytes) {
  __builtin_prefetch(first, 0, 2);
  for (Index line = kCacheLine; line < bytes; line += kCacheLine)
    __builtin_prefetch(static_cast<const std::byte*>(first) + line, 0, 2);
}

}  // namespace qmoe
