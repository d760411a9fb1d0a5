// Byte products for AVX2, which adds them into the two 16-bit halves of a lane.
//
// A run of 16 values adds up there, 8 to a half, and only then widens. The row's codes are scaled so that no
// half overflows. Widening multiplies anyway, so each half has its own scale: a whole multiple of the row's.
#pragma once

#include "kernels/attention/product.h"

namespace qmoe {
namespace {

constexpr Index kRunSteps = 4;
constexpr Index kRunValues = kRunSteps * 4;

struct Run {
  uint32_t start;      // of each half, which cancels the zero level of unsigned lanes
  uint32_t multiples;  // of each half
  std::byte codes[kRunValues];
};

// A half is multiplied with codes of up to 127, so it fits if its own magnitudes add up to 258. Rounding may
// add 4.
constexpr float kMaxHalfSum = 254;

// Encodes a row. `size` is a vector for each run, in which a lane holds the sum that its half must bring down
// to kMaxHalfSum. `store_codes(run, number, factors)` writes the codes. Returns the row's scale.
template <class Size, class StoreCodes>
QMOE_INLINE float encode_runs(Run* runs, Index count, const Size& size, const StoreCodes& store_codes) {
  using Shorts = uint16_t __attribute__((vector_size(kVectorBytes)));
  Floats maximum = splat(1e-30F);
  QMOE_UNROLL
  for (Index i = 0; i < count; ++i) maximum = max(maximum, size(i));
  // All the halves of a row, times their multiples, must fit 32 bits.
  const auto max_multiple = static_cast<float>(min<Index>(1023, 32767 / count - 1));
  maximum = max(maximum, swap_lanes<2>(maximum));
  const Floats per_size = max_multiple / maximum;
  QMOE_UNROLL
  for (Index i = 0; i < count; ++i) {
    const Floats rounded_up = fma(size(i), per_size, splat(0.51F)) + kRoundingBias;
    const auto bits = as<Shorts>(rounded_up);
    runs[i].multiples = as<uint32_t>(__builtin_shufflevector(bits, bits, 0, 4));
    store_codes(runs[i], i, per_size * kMaxHalfSum / (rounded_up - kRoundingBias));
  }
  return maximum[0] * (1 / (max_multiple * kMaxHalfSum));
}

template <class Dot>
float encode_signed_runs(const float* values, Index width, Run* runs) {
  const auto vector = [&](Index run, Index index) {
    return load<Floats>(values + run * kRunValues + index * kLanes);
  };
  const auto size = [&](Index run) {
    const auto pairs = [&](Index index) {
      const auto magnitudes = as<Floats>(as<Ints>(vector(run, index)) & 0x7fffffff);
      return magnitudes + swap_lanes<1>(magnitudes);
    };
    // A pair is multiplied with unsigned codes of up to 255, and would saturate if it had more than half of
    // the sum.
    const Floats larger = max(pairs(0), pairs(1));
    const Floats sums = pairs(0) + pairs(1);
    return max(2 * max(larger, swap_lanes<4>(larger)), sums + swap_lanes<4>(sums));
  };
  return encode_runs(runs, width / kRunValues, size, [&](Run& run, Index i, Floats factors) {
    const Ints codes[] = {round_to_int(vector(i, 0) * factors), round_to_int(vector(i, 1) * factors)};
    store_bytes(run.codes, codes[0]);
    store_bytes(run.codes + kLanes, codes[1]);
    run.start = Dot::start(as<Words>(codes[0]) + as<Words>(codes[1]), 128);
  });
}

template <class Dot>
QMOE_INLINE float encode_unsigned_runs(const PageRow& values, Run* runs) {
  constexpr Index kCount = kPageKeys / kRunValues;
  Floats sizes[kCount];
  QMOE_UNROLL
  for (Index i = 0; i < kCount; ++i) sizes[i] = Dot::sum_halves(values[2 * i] + values[2 * i + 1]);
  return encode_runs(
      runs, kCount, [&](Index i) { return sizes[i]; },
      [&](Run& run, Index i, Floats factors) {
        Dot::store_unsigned(run.codes, values[2 * i] * factors, values[2 * i + 1] * factors);
      });
}

template <class Dot, bool kUnsignedRows, int kVectors>
QMOE_INLINE void multiply_run(const Run& run, const Words (&lanes)[kRunSteps][kVectors],
                              Words (&sums)[kVectors]) {
  QMOE_UNROLL
  for (Index s = 0; s < kRunSteps; ++s) {
    const Words row = splat(load<uint32_t>(run.codes + s * 4));
    Words products[kVectors];
    QMOE_UNROLL
    for (int v = 0; v < kVectors; ++v)
      products[v] = kUnsignedRows ? Dot::multiply(row, lanes[s][v]) : Dot::multiply(lanes[s][v], row);
    QMOE_UNROLL
    for (int v = 0; v < kVectors; ++v)
      sums[v] = s == 0 && kUnsignedRows ? products[v]
                                        : Dot::add_halves(s == 0 ? splat(run.start) : sums[v], products[v]);
  }
}

// As multiply_tile, for rows of runs. A run of the lanes stays in registers, and the totals in memory.
template <class Dot, bool kUnsignedRows, int kRows, int kVectors, class Finish>
QMOE_INLINE void multiply_runs(const TileOperands& in, const std::byte*& prefetch, const Finish& finish) {
  Words totals[kRows][kVectors];
  const std::byte* rows = in.rows;
  const auto add_run = [&](Index step, auto is_first) __attribute__((always_inline)) {
    Words lanes[kRunSteps][kVectors];
    QMOE_UNROLL
    for (Index s = 0; s < kRunSteps; ++s)
      read_step(in.lanes + (step + s) * in.step_stride, prefetch, lanes[s]);
    QMOE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Run& run = *reinterpret_cast<const Run*>(rows + r * in.row_stride);
      Words sums[kVectors];
      multiply_run<Dot, kUnsignedRows>(run, lanes, sums);
      const Words multiples = splat(run.multiples);
      QMOE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        totals[r][v] = (is_first ? Words{} : totals[r][v]) + as<Words>(Dot::widen(sums[v], multiples));
        if constexpr (kRows > 1) asm volatile("" : "+m"(totals[r][v]));  // or the compiler spills the lanes
      }
    }
    rows += sizeof(Run);
  };
  add_run(0, std::true_type{});
#pragma GCC unroll 1
  for (Index step = kRunSteps; step < in.steps; step += kRunSteps) add_run(step, std::false_type{});
  QMOE_UNROLL
  for (int r = 0; r < kRows; ++r) {
    QMOE_UNROLL
    for (int v = 0; v < kVectors; ++v) finish(r, v, totals[r][v]);
  }
}

}  // namespace
}  // namespace qmoe
