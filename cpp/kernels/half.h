// IEEE half-precision conversions, for code that cannot assume F16C or NEON.
#pragma once

#include <bit>
#include <cstdint>

namespace qmoe {

inline float from_half(uint16_t half) {
  const uint32_t magnitude = half & 0x7fffU;
  const uint32_t rebias = (magnitude >= 0x7c00U ? 255U - 31U : 127U - 15U) << 23;
  const float value = magnitude < 0x400U ? static_cast<float>(magnitude) * 0x1p-24F
                                         : std::bit_cast<float>((magnitude << 13) + rebias);
  return std::bit_cast<float>(std::bit_cast<uint32_t>(value) | (half & 0x8000U) << 16);
}

// Rounds to nearest, ties to even.
inline uint16_t to_half(float value) {
  const uint32_t sign = std::bit_cast<uint32_t>(value) >> 16 & 0x8000U;
  const uint32_t magnitude = std::bit_cast<uint32_t>(value) & 0x7fffffffU;
  // The ulp of 0.5F is the smallest subnormal half, so the addition does the rounding.
  const uint32_t subnormal =
      std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - std::bit_cast<uint32_t>(0.5F);
  const uint32_t normal = (magnitude - ((127U - 15U) << 23) + 0xfffU + (magnitude >> 13 & 1U)) >> 13;
  const uint32_t finite = magnitude < std::bit_cast<uint32_t>(0x1p-14F) ? subnormal : normal;
  const uint32_t special = magnitude > 0x7f800000U ? 0x7e00U : 0x7c00U;
  return static_cast<uint16_t>(sign | (magnitude < std::bit_cast<uint32_t>(0x1p16F) ? finite : special));
}

}  // namespace qmoe
