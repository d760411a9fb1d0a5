// No intrinsics: the compiler maps these vectors to the baseline instruction set.
#define QMOE_LANES 4
// A dot product takes about 15 instructions here, so unrolling its loop only multiplies the code size.
#define QMOE_GENERIC_LAYOUT
#include "kernels/gemm/microkernels.h"

namespace qmoe {
namespace {

constexpr int kTileRows = 4;
constexpr int kTileVectors = 2;
constexpr int kRegisterSumVectors = 0;
constexpr Index kMaxStreams = 4;

Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

// from_half of kernels/half.h on all lanes, without branches.
Floats load_halves(const std::byte* halves) {
  using Halves = uint16_t __attribute__((vector_size(kVectorBytes / 2)));
  const Ints bits = __builtin_convertvector(load<Halves>(halves), Ints);
  const Ints magnitude = bits & 0x7fff;
  const Ints rebias = magnitude >= 0x7c00 ? splat((255 - 31) << 23) : splat((127 - 15) << 23);
  const Ints value =
      magnitude < 0x400 ? as<Ints>(to_floats(magnitude) * 0x1p-24F) : (magnitude << 13) + rebias;
  return as<Floats>(as<Words>(value) | as<Words>(bits & 0x8000) << 16);
}

void store_bytes(std::byte* bytes, Ints values) {
  for (Index i = 0; i < kLanes; ++i) bytes[i] = static_cast<std::byte>(values[i]);
}

// Computes kFp4Levels, because SSE2 has no byte shuffle.
Words lookup_fp4_levels(Words codes) {
  using Bytes = int8_t __attribute__((vector_size(kVectorBytes)));
  const auto rank = as<Bytes>(~codes & 7 * kByteBroadcast);
  // Twice the magnitude: 0, 1, 2, 3, 4, 6, 8, 12.
  const Bytes magnitude = rank + ((rank - 4) & (rank > 4)) + (2 & (rank > 6));
  return as<Words>(as<Bytes>(codes) > 7 ? 12 + magnitude : 12 - magnitude);
}

uint32_t get_lane_mask(Ints mask) { return sum_lanes(mask & Ints{1, 2, 4, 8})[0]; }

struct PlainDot : ByteDot {
  using Shorts = int16_t __attribute__((vector_size(kVectorBytes)));

  QMOE_INLINE static Words add_halves(Shorts products) {
    return as<Words>((as<Ints>(as<Words>(products) << 16) >> 16) + (as<Ints>(products) >> 16));
  }
  // One product of a level and a code fits 16 bits.
  QMOE_INLINE static Words step(Words total, Words weights, Words values) {
    const Shorts even = as<Shorts>(weights & 0x00ff00ffU) * (as<Shorts>(values << 8) >> 8);
    const Shorts odd = as<Shorts>(weights >> 8 & 0x00ff00ffU) * (as<Shorts>(values) >> 8);
    return total + add_halves(even) + add_halves(odd);
  }
};

}  // namespace
}  // namespace qmoe

#include "kernels/table.h"

namespace qmoe {
extern constinit const Kernels kPortable = make_kernels<PlainDot>("portable");
}
