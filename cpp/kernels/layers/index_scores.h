// Key scores of the sparse attention indexer. A lane is a head, so keys need no transposition.
#pragma once

#include "kernels/vector.h"

namespace qmoe {
namespace {

template <Index kKeys>
QMOE_INLINE void score_key_block(const KeyScoringArgs& args, Index first) {
  constexpr Index kVectors = kLanes < kMaxLanes ? 2 : 1;
  const float* const keys = args.keys + first * args.size;
  Floats sums[kKeys] = {};
  for (Index head = 0; head < args.heads; head += kVectors * kLanes) {
    Floats dots[kKeys][kVectors] = {};
    for (Index i = 0; i < args.size; ++i) {
      QMOE_UNROLL
      for (Index k = 0; k < kKeys; ++k) {
        QMOE_UNROLL
        for (Index v = 0; v < kVectors; ++v) {
          const auto query = load<Floats>(args.queries + i * args.heads + head + v * kLanes);
          dots[k][v] = fma(query, splat(keys[k * args.size + i]), dots[k][v]);
        }
      }
    }
    QMOE_UNROLL
    for (Index k = 0; k < kKeys; ++k) {
      QMOE_UNROLL
      for (Index v = 0; v < kVectors; ++v)
        sums[k] = fma(max(Floats{}, dots[k][v]), load<Floats>(args.weights + head + v * kLanes), sums[k]);
    }
  }
  for (Index k = 0; k < kKeys; ++k) args.scores[first + k] = sum_lanes(sums[k])[0];
}

void score_keys(const KeyScoringArgs& args) {
  constexpr Index kKeysPerBlock = kLanes < kMaxLanes ? 5 : 10;  // ten dot products in registers
  Index key = 0;
  for (; key + kKeysPerBlock <= args.count; key += kKeysPerBlock) score_key_block<kKeysPerBlock>(args, key);
  for (; key < args.count; ++key) score_key_block<1>(args, key);
}

}  // namespace
}  // namespace qmoe
