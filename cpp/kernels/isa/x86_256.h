// The primitives that AVX2 and AVX-VNNI share.
#pragma once

#include <immintrin.h>

#define QMOE_LANES 8
#include "kernels/gemm/microkernels.h"

namespace qmoe {
namespace {

// 12 totals, 2 operands, a broadcast and a product fill the 16 registers.
constexpr int kTileRows = 6;
constexpr int kTileVectors = 2;
constexpr int kRegisterSumVectors = 0;
constexpr Index kMaxStreams = 4;

Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

Floats load_halves(const std::byte* halves) { return _mm256_cvtph_ps(load<__m128i>(halves)); }

QMOE_INLINE __m128i to_shorts(Ints values) {
  const auto wide = as<__m256i>(values);
  return _mm_packs_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
}

void store_bytes(std::byte* bytes, Ints values) {
  store(bytes, _mm_cvtsi128_si64(_mm_packs_epi16(to_shorts(values), __m128i{})));
}

Words lookup_fp4_levels(Words codes) {
  return as<Words>(
      _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(kFp4Levels)), as<__m256i>(codes)));
}

uint32_t get_lane_mask(Ints mask) { return _mm256_movemask_ps(as<__m256>(mask)); }

}  // namespace
}  // namespace qmoe
