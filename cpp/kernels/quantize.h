// Block quantization with a search for each block's scale. Each lane processes one block and no operation is
// fused, so every instruction set gives the same bits.
#pragma once

#include "kernels/vector.h"

namespace qmoe {
namespace {

QMOE_INLINE Floats abs(Floats values) { return as<Floats>(as<Words>(values) & 0x7fffffffU); }

QMOE_INLINE Floats round_to_level(Floats values, float lowest) {
  return (max(min(values, splat(-lowest - 1)), splat(lowest)) + kRoundingBias) - kRoundingBias;
}

// Adding 1.5 * 2^13 times a value's power of two makes the float's ulp equal that of a half.
QMOE_INLINE Floats round_to_half(Floats values) {
  const Floats power = max(as<Floats>(as<Words>(values) & 0x7f800000U), splat(0x1p-14F));
  return (values + power * 0x1.8p13F) - power * 0x1.8p13F;
}

// Each block's weight of largest magnitude, or a NaN: as integers, NaNs are larger than any number.
QMOE_INLINE Floats find_peaks(const Floats* weights, Index size) {
  Floats peaks{};
  for (Index i = 0; i < size; ++i) {
    peaks = as<Ints>(abs(weights[i])) > as<Ints>(abs(peaks)) ? weights[i] : peaks;
  }
  return peaks;
}

// Least squares: for levels q the optimal scale is <q,w>/<q,q>, and the error is <w,w> - <q,w>^2/<q,q>.
QMOE_INLINE Floats search_scales(const Floats* weights, Floats peaks, const QuantizeArgs& args) {
  const float lowest = -static_cast<float>(1 << (args.bits - 1));
  const Floats inverse = abs(peaks) > 0x1p-100F ? 1.0F / peaks : Floats{};
  Floats normalized[kMaxGroupSize];
  for (Index i = 0; i < args.block_size; ++i) normalized[i] = weights[i] * inverse;
  Floats best_fit{};
  Floats best_scales{};
  for (Index candidate = 0; candidate < args.offset_count; ++candidate) {
    const float peak_level = lowest + args.peak_offsets[candidate];
    Floats correlation{};
    Floats energy{};
    for (Index i = 0; i < args.block_size; ++i) {
      const Floats levels = round_to_level(normalized[i] * peak_level, lowest);
      correlation += levels * normalized[i];
      energy += levels * levels;
    }
    const Floats scales = correlation / max(energy, splat(1.0F));
    best_scales = correlation * scales > best_fit ? scales : best_scales;
    best_fit = max(correlation * scales, best_fit);
  }
  return round_to_half(best_scales * peaks);
}

QMOE_INLINE void store_codes(const Floats* weights, Floats scales, const QuantizeArgs& args, Index first,
                             Index count) {
  const float lowest = -static_cast<float>(1 << (args.bits - 1));
  const Floats inverse = scales != 0.0F ? 1.0F / scales : Floats{};
  const Index code_bits = args.bits == 4 ? 4 : 8;
  const auto zero_code = static_cast<float>(1 << (code_bits - 1));
  const Index per_word = 32 / code_bits;
  const Index words = args.block_size / per_word;
  for (Index word = 0; word < words; ++word) {
    Words packed{};
    for (Index i = 0; i < per_word; ++i) {
      const Floats codes = round_to_level(weights[word * per_word + i] * inverse, lowest) + zero_code;
      packed |= as<Words>(round_to_int(codes)) << static_cast<uint32_t>(i * code_bits);
    }
    for (Index lane = 0; lane < count; ++lane)
      store(args.codes + ((first + lane) * words + word) * 4, packed[lane]);
  }
}

float quantize(const QuantizeArgs& args) {
  Ints max_magnitude{};
  for (Index first = 0; first < args.block_count; first += kLanes) {
    const Index count = min(kLanes, args.block_count - first);
    const float* blocks[kLanes];  // unused lanes repeat the last block
    for (Index lane = 0; lane < kLanes; ++lane)
      blocks[lane] = args.weights + (first + min(lane, count - 1)) * args.block_size;
    Floats weights[kMaxGroupSize];
    for (Index i = 0; i < args.block_size; ++i) {
      weights[i] = [&]<int... lane>(std::integer_sequence<int, lane...>) {
        return Floats{blocks[lane][i]...};
      }(LaneSequence{});
    }
    const Floats peaks = find_peaks(weights, args.block_size);
    const Floats scales = search_scales(weights, peaks, args);
    store_codes(weights, scales, args, first, count);
    for (Index lane = 0; lane < count; ++lane) args.scales[first + lane] = scales[lane];
    max_magnitude = max(max_magnitude, as<Ints>(abs(peaks)));
  }
  return as<Floats>(max_lanes(max_magnitude))[0];
}

// Each lane processes one weight. The result is used only for estimates, so instruction sets may differ.
template <Index size>
float requantize_blocks(const RequantizeArgs args) {
  constexpr Index kVectors = size / kLanes;
  Floats max_variance{};
  for (Index first = 0; first < args.k; first += size) {
    // A plain loop, because GCC converts a vector of bytes one lane at a time.
    int32_t wide_levels[size];
    for (Index i = 0; i < size; ++i)
      wide_levels[i] = args.codes[first + i] - get_zero_level(WeightFormat::int8);
    Floats weights[kVectors];
    Floats min_step{};
    Floats energy{};
    for (Index v = 0; v < kVectors; ++v) {
      const Index offset = first + v * kLanes;
      const auto levels = load<Ints>(wide_levels + v * kLanes);
      const Floats original = to_floats(levels) * args.scales[offset >> __builtin_ctzll(args.block_size)];
      weights[v] = original - load<Floats>(args.mean + offset);
      min_step = max(min_step, max(weights[v] * (1 / 7.5F), weights[v] * (-1 / 8.5F)));
      energy += original * original + weights[v] * weights[v];
    }
    const Floats step = round_to_half(max_lanes(min_step));
    const Floats inverse = step != 0.0F ? 1.0F / step : Floats{};
    Floats squares{};
    uint16_t pairs[size / 2];
    for (Index v = 0; v < kVectors; ++v) {
      const Floats levels = round_to_level(weights[v] * inverse, -8);
      const Floats error = weights[v] - levels * step;
      squares += error * error;
      store_bytes(reinterpret_cast<std::byte*>(pairs) + v * kLanes,
                  round_to_int(levels) + get_zero_level(WeightFormat::int4));
    }
    for (Index i = 0; i < size / 2; ++i)
      args.output_codes[first / 2 + i] = static_cast<uint8_t>(pairs[i] | pairs[i] >> 4);
    args.output_scales[first / size] = step[0];

    // In the worst case the input is zero outside this block. Both GEMMs quantize it to int8 or better, which
    // changes each value by up to 1 / 254 of its norm.
    const Floats weight_variance = max(step * step / 12, sum_lanes(squares) / static_cast<float>(size));
    const Floats variance = weight_variance + sum_lanes(energy) * (1.0F / (127 * 127 * 12));
    max_variance = variance < kInfinity && step < 65504.0F ? max(max_variance, variance) : splat(kInfinity);
  }
  return max_variance[0];
}

float requantize(const RequantizeArgs& args) {
  return args.output_block_size == 64 ? requantize_blocks<64>(args) : requantize_blocks<32>(args);
}

}  // namespace
}  // namespace qmoe
