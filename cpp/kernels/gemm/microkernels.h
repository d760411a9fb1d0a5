// The arithmetic of each weight format. A microkernel defines how a packed word splits into operands, how a
// group of activations is encoded, and how one step accumulates. gemm.h is generic over it.
//
// A word holds `kParts` operands of `kKPerLane` codes each: code e of operand p is at bit
// e * 32 / kKPerLane + p * bits, and has index p * kKPerLane + e along k.
// interface.h describes 5 and 6 bits.
//
// A word holds `kParts` operands of `kKPerLane` codes each: code e of operand p is at bit
// e * 32 / kKPerLane + p * bits, and is number p * kKPerLane + e along the row. interface.h has 5 and 6 bits.
#pragma once

#include "kernels/vector.h"

namespace qmoe {
namespace {

// One vector of columns in one group: a weight is level * scale + offset.
struct Scales {
  Floats scale;
  Floats offset;
};

// A unit of packed words, `stride` bytes apart, holds kParts operands.
template <WeightFormat format, int k_per_lane>
struct Codes {
  static constexpr bool kScaled = true;
  static constexpr float kZeroLevel = get_zero_level(format);
  static constexpr int kBits = get_bit_width(format);
  static constexpr int kWords = get_unit_word_count(format);
  static constexpr int kParts = 32 * kWords / kBits / k_per_lane;

  QMOE_INLINE static Words unpack_levels(const std::byte* unit, Index stride, int part) {
    if constexpr (format == WeightFormat::int5) return gather(kInt5Fields, unit, stride, part);
    if constexpr (format == WeightFormat::int6) return gather(kInt6Fields, unit, stride, part);
    using Halves = uint16_t __attribute__((vector_size(kVectorBytes)));
    if (k_per_lane == 2 && kBits == 8 && part == 1)
      return as<Words>(load<Halves>(unit) >> 8);  // needs no mask
    constexpr uint32_t kMask = ((1U << kBits) - 1) * (k_per_lane == 4   ? kByteBroadcast
                                                      : k_per_lane == 2 ? 0x10001U
                                                                        : 1);
    const Words codes = load<Words>(unit) >> (part * kBits) & kMask;
    return format == WeightFormat::fp4 ? lookup_fp4_levels(codes) : codes;
  }

  template <int n>
  QMOE_INLINE static Words gather(const BitField (&fields)[n], const std::byte* unit, Index stride,
                                  int part) {
    Words levels{};
    QMOE_UNROLL
    for (int i = 0; i < n; ++i) {
      if (fields[i].operand == part) levels ^= load<Words>(unit + fields[i].word * stride) >> fields[i].shift;
    }
    return levels & ((1U << kBits) - 1) * kByteBroadcast;
  }
};

// The arithmetic on unpacked integer operands, which is the same for every format.
// `Dot` provides kKPerLane, kMaxGroupSize, kSignedWeights, kInt16Totals, step, start, finish and store_codes.
template <class Dot>
struct IntegerArithmetic {
  using Total = Words;
  static constexpr bool kInteger = true;
  static constexpr int kKPerLane = Dot::kKPerLane;
  static constexpr Index kHeaderBytes = sizeof(GroupHeader);

  template <int n>
  QMOE_INLINE static void step(Words (&totals)[n], const Words (&weights)[n], Words values) {
    if constexpr (requires { Dot::step(totals, weights, values); }) {
      Dot::step(totals, weights, values);
    } else {
      QMOE_UNROLL
      for (int v = 0; v < n; ++v) totals[v] = Dot::step(totals[v], weights[v], values);
    }
  }
  QMOE_INLINE static Floats finish(Words total, float scale, Floats weight_scales, Floats sums) {
    return fma(to_floats(Dot::finish(total)), weight_scales * scale, sums);
  }
};

// Expanded weights, with one operand per word. All formats share the loops over them.
template <class Arithmetic>
struct Unpacked : Arithmetic {
  static constexpr bool kScaled = Arithmetic::kInteger;
  static constexpr float kZeroLevel = 0;
  static constexpr int kBits = 32 / Arithmetic::kKPerLane;
  static constexpr int kWords = 8 / (Arithmetic::kKPerLane == 4 ? 4 : 2);  // steps per loop iteration
  static constexpr int kParts = kWords;

  QMOE_INLINE static Words load_operand(const std::byte* unit, Index stride, int part,
                                        const Scales& /*scales*/) {
    return load<Words>(unit + part * stride);
  }
};

// Quantized weights with symmetrically quantized integer activations.
template <WeightFormat format, class Dot>
struct IntegerMicrokernel : Codes<format, Dot::kKPerLane>, IntegerArithmetic<Dot> {
  using Expanded = Unpacked<IntegerArithmetic<Dot>>;
  // Levels larger than those of int4 overflow a 16-bit total sooner. fp4 blocks never exceed 32 values.
  static constexpr Index kGroupLimit =
      format == WeightFormat::fp4 || (is_bit_split(format) && Dot::kInt16Totals) ? 32 : Dot::kMaxGroupSize;
  static constexpr bool kFlipSign = Dot::kSignedWeights && format == WeightFormat::int8;
  static constexpr float kMaxCode = Dot::kKPerLane == 4 ? 127 : 32767;
  // Below this the reciprocal of the scale would overflow; such a group counts as zeros.
  static constexpr float kMinMagnitude = 1e-33F;

  QMOE_INLINE static Words load_operand(const std::byte* unit, Index stride, int part,
                                        const Scales& /*scales*/) {
    return kFlipSign ? load<Words>(unit) ^ 0x80808080U
                     : IntegerMicrokernel::unpack_levels(unit, stride, part);
  }

  // The magnitude that maps to kMaxCode: the group's maximum, unless a 16-bit total could then overflow.
  QMOE_INLINE static Floats get_full_scale(const float* values, Index count) {
    // Compared as integers, infinity and NaN are the largest, and the scale propagates them to the sums.
    Ints max_magnitude{};
    Floats sums{};
    for (Index i = 0; i < count; i += kLanes) {
      const Ints magnitudes = load<Ints>(values + i) & 0x7fffffff;
      max_magnitude = max(max_magnitude, magnitudes);
      sums += as<Floats>(magnitudes);
    }
    if constexpr (format == WeightFormat::int6 && Dot::kInt16Totals) {
      // A total has 16 levels of up to 32, so it fits if its codes' magnitudes sum to at most 1,023. Rounding
      // may add 8. Few groups approach that; their scale grows by a few percent, and at most doubles.
      max_magnitude = max(max_magnitude, as<Ints>(Dot::sum_halves(sums) * (kMaxCode / 1014)));
    }
    return as<Floats>(max_lanes(max_magnitude));
  }

  QMOE_INLINE static GroupHeader encode(const float* values, Index count, std::byte* codes) {
    const Floats max_magnitude = get_full_scale(values, count);
    const Floats inverse = kMaxCode / max(splat(kMinMagnitude), max_magnitude);
    const float scale = max(kMinMagnitude, max_magnitude[0]) / kMaxCode;

    Words sums{};
    for (Index i = 0; i < count; i += kLanes) {
      const Ints rounded = round_to_int(load<Floats>(values + i) * inverse);
      Dot::store_codes(codes + i * 4 / Dot::kKPerLane, rounded);
      sums += as<Words>(rounded);
    }
    return {.scale = max_magnitude[0] < kInfinity ? scale : __builtin_nanf(""),
            .start = Dot::start(sums, kFlipSign ? 0 : get_zero_level(format)),
            .sum = static_cast<float>(as<Ints>(sum_lanes(sums))[0]) * scale};
  }
};

// The base of most dot products: four byte products accumulate into an exact 32-bit sum.
struct ByteDot {
  static constexpr int kKPerLane = 4;
  static constexpr Index kMaxGroupSize = qmoe::kMaxGroupSize;
  static constexpr bool kSignedWeights = false;
  static constexpr bool kInt16Totals = false;
  QMOE_INLINE static uint32_t start(Words sums, uint32_t zero) { return (0 - zero) * sum_lanes(sums)[0]; }
  QMOE_INLINE static Ints finish(Words total) { return as<Ints>(total); }
  QMOE_INLINE static void store_codes(std::byte* codes, Ints values) { store_bytes(codes, values); }
};

// Float activations with dequantized operands. There is no per-group scaling, so totals are the sums.
struct FloatArithmetic {
  using Total = Floats;
  static constexpr bool kInteger = false;
  static constexpr int kKPerLane = 1;
  static constexpr Index kHeaderBytes = 0;

  template <int n>
  QMOE_INLINE static void step(Floats (&totals)[n], const Words (&weights)[n], Words values) {
    QMOE_UNROLL
    for (int v = 0; v < n; ++v) accumulate(totals[v], as<Floats>(weights[v]), as<Floats>(values));
  }
};

template <WeightFormat format>
struct DequantizingMicrokernel : Codes<format, 1>, FloatArithmetic {
  using Expanded = Unpacked<FloatArithmetic>;
  static constexpr Index kGroupLimit = kMaxGroupSize;

  QMOE_INLINE static Words load_operand(const std::byte* unit, Index stride, int part, const Scales& scales) {
    const Floats levels = to_floats(as<Ints>(DequantizingMicrokernel::unpack_levels(unit, stride, part)));
    return as<Words>(fma(levels, scales.scale, scales.offset));
  }
};

// Float weights. A word holds two of bfloat16; of float16, each half of a vector of words holds one operand.
template <WeightFormat format>
struct FloatMicrokernel : FloatArithmetic {
  using Expanded = Unpacked<FloatArithmetic>;
  static constexpr Index kGroupLimit = kMinGroupSize;
  static constexpr bool kScaled = false;
  static constexpr float kZeroLevel = 0;
  static constexpr int kBits = get_bit_width(format);
  static constexpr int kWords = 1;
  static constexpr int kParts = 32 / kBits;

  QMOE_INLINE static Words load_operand(const std::byte* unit, Index /*stride*/, int part,
                                        const Scales& /*scales*/) {
    if (format == WeightFormat::float16) return as<Words>(load_halves(unit + part * kVectorBytes / 2));
    const auto word = load<Words>(unit);
    return format == WeightFormat::float32 ? word : part == 0 ? word << 16 : word & 0xffff0000U;
  }
};

}  // namespace
}  // namespace qmoe
