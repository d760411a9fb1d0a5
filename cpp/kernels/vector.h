// Vector arithmetic shared by all instruction sets, on the compiler's vector types.
//
// Each isa/*.cc sets QMOE_LANES, includes this file, defines the primitives declared here, and then includes
// table.h. Everything has internal linkage and calls no inline library function, so the linker cannot select
// a definition that was compiled for an instruction set that the CPU lacks.
//
// Each isa_*.cc sets QMOE_LANES, includes this file, defines the primitives declared here, and then
// includes table.h. All of it has internal linkage and calls no inline library function, so the
// linker cannot hand code built for one instruction set to a CPU that lacks it.
#pragma once

#include <cstring>
#include <utility>

#include "kernels/kernels.h"

// QMOE_NO_UNROLL trades speed for compile time: instrumenting unrolled tiles takes a sanitizer minutes.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__) || defined(QMOE_NO_UNROLL)
#define QMOE_INLINE inline
#define QMOE_UNROLL
// In a function that is inlined late, GCC 12 may drop one branch of __builtin_constant_p and then take it.
#define QMOE_GENERIC_LAYOUT
#else
#define QMOE_INLINE [[gnu::always_inline]] inline
#define QMOE_UNROLL _Pragma("GCC unroll 16")
#endif

namespace qmoe {
namespace {

// Whether the GEMM has a second, unrolled copy of each loop for the most common panel layout.
#if defined(QMOE_GENERIC_LAYOUT)
constexpr bool kSpecializesLayout = false;
#else
constexpr bool kSpecializesLayout = true;
#endif

constexpr Index kLanes = QMOE_LANES;
constexpr Index kVectorBytes = kLanes * 4;
constexpr float kInfinity = __builtin_inff();

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Ints = int32_t __attribute__((vector_size(kVectorBytes)));
using Words = uint32_t __attribute__((vector_size(kVectorBytes)));

// ---- Primitives of an instruction set

QMOE_INLINE Floats fma(Floats a, Floats b, Floats c);
QMOE_INLINE Floats load_halves(const std::byte* halves);
QMOE_INLINE void store_bytes(std::byte* bytes, Ints values);
QMOE_INLINE Words lookup_fp4_levels(Words codes);  // looks every byte up in kFp4Levels
QMOE_INLINE uint32_t get_lane_mask(Ints mask);

// ---- Shared

template <class T>
QMOE_INLINE T load(const void* source) {
  T value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <class T>
QMOE_INLINE void store(void* destination, T value) {
  std::memcpy(destination, &value, sizeof value);
}

template <class To, class From>
QMOE_INLINE To as(From value) {
  return __builtin_bit_cast(To, value);
}

// total += a * b, in a tile. With only 16 registers the compiler must not move totals or hoist loads.
QMOE_INLINE void accumulate(Floats& total, Floats a, Floats b) {
#if defined(__FMA__) && QMOE_LANES == 8
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(total) : "x"(a), "x"(b));
#else
  total = fma(a, b, total);
#endif
}

// Subtracting zero keeps the sign of a zero, so it compiles to a plain broadcast.
QMOE_INLINE Floats splat(float value) { return value - Floats{}; }
QMOE_INLINE Ints splat(int32_t value) { return value - Ints{}; }
QMOE_INLINE Words splat(uint32_t value) { return value - Words{}; }

QMOE_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

// Both propagate a NaN in `b`.
template <class T>
QMOE_INLINE T max(T a, T b) {
  return a > b ? a : b;
}
template <class T>
QMOE_INLINE T min(T a, T b) {
  return a < b ? a : b;
}

using LaneSequence = std::make_integer_sequence<int, kLanes>;

QMOE_INLINE Ints get_lane_indices() {
  return []<int... lane>(std::integer_sequence<int, lane...>) { return Ints{lane...}; }(LaneSequence{});
}

// Swaps the lanes whose indices differ by `distance`.
template <int distance, class T>
QMOE_INLINE T swap_lanes(T values) {
  return [&]<int... lane>(std::integer_sequence<int, lane...>) {
    return __builtin_shufflevector(values, values, (lane ^ distance)...);
  }(LaneSequence{});
}

// The result is broadcast to all lanes.
template <int distance = kLanes / 2, class T, class Merge>
QMOE_INLINE T reduce(T values, Merge merge) {
  values = merge(values, swap_lanes<distance>(values));
  if constexpr (distance > 1) return reduce<distance / 2>(values, merge);
  return values;
}

template <class T>
QMOE_INLINE T sum_lanes(T values) {
  return reduce(values, [](T a, T b) { return a + b; });
}

template <class T>
QMOE_INLINE T max_lanes(T values) {
  return reduce(values, [](T a, T b) { return max(a, b); });
}

// The first `count` lanes, with `fill_value` in the others.
template <class T>
QMOE_INLINE T select_first_lanes(T values, Index count, T fill_value) {
  return get_lane_indices() < static_cast<int32_t>(min(count, kLanes)) ? values : fill_value;
}

// Adding this leaves a float's nearest integer in the low bits of the sum.
constexpr float kRoundingBias = 0x1.8p23F;

QMOE_INLINE Ints round_to_int(Floats values) {
  return as<Ints>(as<Words>(values + kRoundingBias) - as<uint32_t>(kRoundingBias));
}

// Within 3e-7 of e^x. Gives 0 below -87, saturates above 88, and keeps NaN.
QMOE_INLINE Floats exp(Floats x) {
  const Floats bounded = min(splat(88.0F), x);
  const Floats shifted = fma(bounded, splat(1.44269504F), splat(kRoundingBias));
  const Floats power = shifted - kRoundingBias;
  // ln 2 in two parts, the first with an exact product.
  const Floats remainder = fma(power, splat(2.12194440e-4F), fma(power, splat(-0.693359375F), bounded));
  Floats series = fma(remainder, splat(1.0F / 720), splat(1.0F / 120));
  series = fma(series, remainder, splat(1.0F / 24));
  series = fma(series, remainder, splat(1.0F / 6));
  series = fma(series, remainder, splat(0.5F));
  series = fma(series, remainder, splat(1.0F));
  series = fma(series, remainder, splat(1.0F));
  return x < -87.0F ? Floats{} : series * as<Floats>((as<Words>(shifted) + 127) << 23);
}

QMOE_INLINE Floats sigmoid(Floats x) { return 1.0F / (1.0F + exp(-x)); }

// For positive normal numbers.
QMOE_INLINE Floats log(Floats x) {
  const Ints power = as<Ints>(as<Words>(x) - as<uint32_t>(0.70710678F)) >> 23;
  const Floats mantissa = as<Floats>(as<Words>(x) - (as<Words>(power) << 23));
  const Floats z = (mantissa - 1.0F) / (mantissa + 1.0F);
  Floats series = fma(z * z, splat(2.0F / 9), splat(2.0F / 7));
  series = fma(series, z * z, splat(2.0F / 5));
  series = fma(series, z * z, splat(2.0F / 3));
  series = fma(series, z * z, splat(2.0F));
  return fma(to_floats(power), splat(0.69314718F), series * z);
}

}  // namespace
}  // namespace qmoe
