// AVX-512 (F, BW, DQ, VL) with VNNI.
#include <immintrin.h>

#define QMOE_LANES 16
#include "kernels/gemm/microkernels.h"

namespace qmoe {
namespace {

// 24 totals, 4 operands and a broadcast, of 32 registers.
constexpr int kTileRows = 6;
constexpr int kTileVectors = 4;
// Or 12 totals beside their 12 sums.
constexpr int kRegisterSumVectors = 2;
// On Zen 5 a second stream costs a tenth of the bandwidth.
constexpr Index kMaxStreams = 1;

Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

Floats load_halves(const std::byte* halves) { return _mm512_cvtph_ps(load<__m256i>(halves)); }

void store_bytes(std::byte* bytes, Ints values) { store(bytes, _mm512_cvtsepi32_epi8(as<__m512i>(values))); }

Words lookup_fp4_levels(Words codes) {
  return as<Words>(
      _mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(kFp4Levels)), as<__m512i>(codes)));
}

uint32_t get_lane_mask(Ints mask) { return _mm512_movepi32_mask(as<__m512i>(mask)); }

struct VnniDot : ByteDot {
  QMOE_INLINE static Words step(Words total, Words weights, Words values) {
    return as<Words>(_mm512_dpbusd_epi32(as<__m512i>(total), as<__m512i>(weights), as<__m512i>(values)));
  }
};

}  // namespace
}  // namespace qmoe

#include "kernels/table.h"

namespace qmoe {
extern constinit const Kernels kAvx512Vnni = make_kernels<VnniDot>("avx512_vnni");
}
