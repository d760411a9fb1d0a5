// Quantization of keys, values and queries to int8.
//
// Two steps keep outlier channels from dominating the quantization scale. Neither changes a score in exact
// arithmetic.
// 1. Every vector is rotated by a Hadamard matrix, which spreads a channel over all of them. The output is
//    rotated back.
// 2. A page keeps its first key in floats, as a reference. Each key stores its projection coefficient on
//    the reference, and only the residual is quantized. A common component, such as a bias, is thus exact.
#pragma once

#include "kernels/attention/runs.h"

namespace qmoe {
namespace {

constexpr float kMaxCode = 127;
constexpr float kMinMagnitude = 1e-30F;  // keeps the reciprocal of a scale finite

// After an int8 page's parts: each key's coefficient, then the reference.
QMOE_INLINE Index get_coefficients_offset(const PageFormat& format) { return format.parts[1].end(); }
QMOE_INLINE Index get_reference_offset(const PageFormat& format) {
  return get_coefficients_offset(format) + kPageKeys * 4;
}

// Fixed and irregular, so that a regular vector does not rotate into a single large channel.
QMOE_INLINE Floats flip_signs(Floats values, Index first) {
  const Words index = as<Words>(get_lane_indices()) + static_cast<uint32_t>(first + 1);
  return as<Floats>(as<Words>(values) ^ (index * index * 0x9e3779b9U & 0x80000000U));
}

template <int distance = 1>
QMOE_INLINE Floats hadamard_lanes(Floats values) {
  values = swap_lanes<distance>(values) + ((get_lane_indices() & distance) == 0 ? values : -values);
  if constexpr (2 * distance < kLanes) return hadamard_lanes<2 * distance>(values);
  return values;
}

// In place, in blocks of the largest power of two that divides `width`. It is its own inverse.
inline void hadamard(float* values, Index width) {
  const Index block = width & -width;
  const float unit = 1 / __builtin_sqrtf(static_cast<float>(block));
  for (Index i = 0; i < width; i += kLanes)
    store(values + i, hadamard_lanes(load<Floats>(values + i) * unit));
  for (Index distance = kLanes; distance < block; distance *= 2) {
    for (Index first = 0; first < width; first += 2 * distance) {
      for (Index i = first; i < first + distance; i += kLanes) {
        const auto low = load<Floats>(values + i);
        const auto high = load<Floats>(values + i + distance);
        store(values + i, low + high);
        store(values + i + distance, low - high);
      }
    }
  }
}

// Writes a part of a head, padded with zeros, scaled and rotated.
inline void rotate_part(const PagePart& part, const float* head, float scale, float* to) {
  std::memcpy(to, head + part.first, part.size * sizeof(float));
  for (Index i = part.size; i < part.width; ++i) to[i] = 0;
  for (Index i = 0; i < part.width; i += kLanes) store(to + i, flip_signs(load<Floats>(to + i) * scale, i));
  hadamard(to, part.width);
}

inline void rotate_back(float* values, Index width) {
  hadamard(values, width);
  for (Index i = 0; i < width; i += kLanes) store(values + i, flip_signs(load<Floats>(values + i), i));
}

QMOE_INLINE float dot(const float* a, const float* b, Index width) {
  Floats total{};
  for (Index i = 0; i < width; i += kLanes) total = fma(load<Floats>(a + i), load<Floats>(b + i), total);
  return sum_lanes(total)[0];
}

// The scale that takes the largest magnitude to `max_code`; NaN unless every value is finite.
QMOE_INLINE float compute_scale(const float* values, Index width, float max_code) {
  Ints magnitudes{};  // compared as integers, infinity and NaN win
  for (Index i = 0; i < width; i += kLanes) magnitudes = max(magnitudes, load<Ints>(values + i) & 0x7fffffff);
  const float maximum = as<Floats>(max_lanes(magnitudes))[0];
  return maximum < kInfinity ? max(kMinMagnitude, maximum) / max_code : __builtin_nanf("");
}

// A page's codes, for a dot product of the instruction set. Four codes along the sum share a word.
// Keys are [width / 4][token] words, and values [token / 4][width].
template <class Dot>
struct Int8Codes {
  // x86 multiplies unsigned bytes by signed ones. The unsigned ones are the keys, and then the weights.
  static constexpr bool kMixedSigns = !Dot::kSignedWeights;
  static constexpr uint32_t kKeyFlip = kMixedSigns ? 0x80808080U : 0;

  struct QueryScale {
    float scale;
    uint32_t start;  // an accumulator's first value, which cancels the keys' zero level
  };
  static Index get_query_scale_offset(const PageFormat& format, int part) {
    return format.width * 4 + part * Index{sizeof(QueryScale)};
  }
  // The bytes of a row's codes.
  static constexpr Index row_bytes(Index width) {
    return Dot::kInt16Totals ? width / kRunValues * Index{sizeof(Run)} : width;
  }
  static Index get_query_codes_offset(const PageFormat& format, int part) {
    return get_query_scale_offset(format, 2) + row_bytes(format.parts[part].first);
  }
  static int get_key_part_count(const PageFormat& format) {
    return format.latent && format.parts[1].width > 0 ? 2 : 1;
  }

  static void prepare(const PageFormat& format, const float* query, float scale, std::byte* prepared) {
    for (int p = 0; p < get_key_part_count(format); ++p) {
      const PagePart& part = format.parts[p];
      float* const values = reinterpret_cast<float*>(prepared) + part.first;
      rotate_part(part, query, scale, values);
      store(prepared + get_query_scale_offset(format, p),
            encode_query(values, part.width, prepared + get_query_codes_offset(format, p)));
    }
  }

  static void store_token(const PageFormat& format, const float* key, const float* value, Index slot,
                          std::byte* page, float* scratch) {
    auto* const codes = reinterpret_cast<std::byte*>(scratch + format.width);
    for (int p = 0; p < 2 && format.parts[p].width > 0; ++p) {
      const PagePart& part = format.parts[p];
      const bool is_key = p == 0 || format.latent;
      rotate_part(part, is_key ? key : value, 1, scratch);
      if (is_key && !format.latent) subtract_reference(format, slot, page, scratch);
      const float step = compute_scale(scratch, part.width, kMaxCode);
      store(page + part.offset + slot * 4, step);
      // Rounding the weights would lose a value's NaN, so the key carries it.
      if (__builtin_isnan(step)) store(page + format.parts[0].offset + slot * 4, step);
      for (Index i = 0; i < part.width; i += kLanes)
        store_bytes(codes + i, round_to_int(load<Floats>(scratch + i) * (1 / step)));
      std::byte* const to = page + part.codes_offset();
      if (is_key) {
        for (Index i = 0; i < part.width; i += 4)
          store(to + i * kPageKeys + slot * 4, load<uint32_t>(codes + i) ^ kKeyFlip);
      } else {
        for (Index i = 0; i < part.width; ++i) to[(slot / 4 * part.width + i) * 4 + slot % 4] = codes[i];
      }
    }
  }

  // Latent attention stores keys alone, and makes its values from them a page at a time.
  static void transpose_keys_to_values(const std::byte* keys, Index width, std::byte* values) {
    using Block = uint8_t __attribute__((vector_size(16)));  // four codes of four tokens
    for (Index token = 0; token < kPageKeys; token += 4) {
      QMOE_UNROLL
      for (Index i = 0; i < width; i += 4) {
        const Block block = load<Block>(keys + i * kPageKeys + token * 4) ^ static_cast<uint8_t>(kKeyFlip);
        store(values + token * width + i * 4, [&]<int... offset>(std::integer_sequence<int, offset...>) {
          return __builtin_shufflevector(block, block, (offset % 4 * 4 + offset / 4)...);
        }(std::make_integer_sequence<int, 16>{}));
      }
    }
  }

 private:
  static QueryScale encode_query(const float* values, Index width, std::byte* row) {
    const float step = compute_scale(values, width, kMaxCode);
    if constexpr (Dot::kInt16Totals) {
      return {
          __builtin_isnan(step) ? step : encode_signed_runs<Dot>(values, width, reinterpret_cast<Run*>(row)),
          0};
    } else {
      Words sums{};
      for (Index i = 0; i < width; i += kLanes) {
        const Ints codes = round_to_int(load<Floats>(values + i) * (1 / step));
        store_bytes(row + i, codes);
        sums += as<Words>(codes);
      }
      return {step, kMixedSigns ? Dot::start(sums, 128) : 0};
    }
  }

  static void subtract_reference(const PageFormat& format, Index slot, std::byte* page, float* key) {
    auto* const reference = reinterpret_cast<float*>(page + get_reference_offset(format));
    if (slot == 0) std::memcpy(reference, key, format.width * sizeof(float));
    const float coefficient =
        dot(key, reference, format.width) / max(kMinMagnitude, dot(reference, reference, format.width));
    store(page + get_coefficients_offset(format) + slot * 4, coefficient);
    for (Index i = 0; i < format.width; i += kLanes)
      store(key + i, fma(load<Floats>(reference + i), splat(-coefficient), load<Floats>(key + i)));
  }
};

}  // namespace
}  // namespace qmoe
