// Arm NEON with the dot product extension.
#include <arm_neon.h>

#define QMOE_LANES 4
#include "kernels/gemm/microkernels.h"

namespace qmoe {
namespace {

// 24 totals, 4 operands and a broadcast, of 32 registers.
constexpr int kTileRows = 6;
constexpr int kTileVectors = 4;
constexpr int kRegisterSumVectors = 0;
constexpr Index kMaxStreams = 4;

Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

Floats load_halves(const std::byte* halves) { return vcvt_f32_f16(load<float16x4_t>(halves)); }

void store_bytes(std::byte* bytes, Ints values) {
  const int16x4_t shorts = vmovn_s32(values);
  store(bytes, vget_lane_s32(as<int32x2_t>(vmovn_s16(vcombine_s16(shorts, shorts))), 0));
}

Words lookup_fp4_levels(Words codes) {
  return as<Words>(vqtbl1q_u8(vld1q_u8(kFp4Levels), as<uint8x16_t>(codes)));
}

uint32_t get_lane_mask(Ints mask) { return vaddvq_s32(mask & Ints{1, 2, 4, 8}); }

struct SignedDot : ByteDot {
  static constexpr bool kSignedWeights = true;
  QMOE_INLINE static Words step(Words total, Words weights, Words values) {
    return as<Words>(vdotq_s32(as<int32x4_t>(total), as<int8x16_t>(weights), as<int8x16_t>(values)));
  }
};

}  // namespace
}  // namespace qmoe

#include "kernels/table.h"

namespace qmoe {
extern constinit const Kernels kNeonDot = make_kernels<SignedDot>("neon_dot");
}
