// The instructions of a row program: element-wise functions and reductions over strided matrices.
#pragma once

#include "kernels/layers/lanes.h"

namespace qmoe {
namespace {

// Unlike exp(), it overflows to infinity as a float does.
QMOE_INLINE Floats unbounded_exp(Floats x) {
  const Ints is_large = x > 64.0F;
  return exp(is_large ? x - 32.0F : x) * (is_large ? splat(7.89629602e13F) : splat(1.0F));
}

QMOE_INLINE Floats tanh(Floats x) {
  const Floats square = x * x;
  Floats series = fma(square, splat(62.0F / 2835), splat(-17.0F / 315));
  series = fma(series, square, splat(2.0F / 15));
  series = fma(series, square, splat(-1.0F / 3));
  // Near zero the subtraction would suffer from cancellation.
  return square < 0.0625F ? fma(series * square, x, x) : 1.0F - 2.0F / (exp(x + x) + 1.0F);
}

// max(x, 0) + log(1 + e), where e = exp(-|x|) and the logarithm is 2 * atanh(e / (2 + e)).
QMOE_INLINE Floats softplus(Floats x) {
  const Floats e = exp(min(x, -x));
  const Floats z = e / (2.0F + e);
  Floats series = splat(2.0F / 13);
  QMOE_UNROLL
  for (int power = 11; power > 0; power -= 2)
    series = fma(series, z * z, splat(2.0F / static_cast<float>(power)));
  return fma(series, z, max(Floats{}, x));
}

// A NaN in either operand gives NaN, as in ONNX.
QMOE_INLINE Floats maximum(Floats a, Floats b) { return a != a ? a : max(a, b); }  // NOLINT(misc-redundant-*)
QMOE_INLINE Floats minimum(Floats a, Floats b) { return a != a ? a : min(a, b); }  // NOLINT(misc-redundant-*)

template <class Function>
void map_rows(const RowOperands& operands, Function function) {
  const auto [rows, length, result, a, b] = operands;
  const Index vectorized_count =
      result.step == 1 && a.step == 1 && b.step <= 1 ? length / kLanes * kLanes : 0;
  for (Index row = 0; row < rows; ++row) {
    const float* const x = a.data + row * a.stride;
    const float* const y = b.data + row * b.stride;
    float* const z = result.data + row * result.stride;
    if (b.step == 0) {
      const Floats repeated = splat(*y);
      for (Index i = 0; i < vectorized_count; i += kLanes)
        store(z + i, function(load<Floats>(x + i), repeated));
    } else {
      for (Index i = 0; i < vectorized_count; i += kLanes)
        store(z + i, function(load<Floats>(x + i), load<Floats>(y + i)));
    }
    for (Index i = vectorized_count; i < length; i += kLanes) {
      const Index remaining = length - i;
      const Floats values = function(load_partial(x + i * a.step, remaining, a.step),
                                     load_partial(y + i * b.step, remaining, b.step));
      store_partial(z + i * result.step, values, remaining, result.step);
    }
  }
}

// For functions that models apply to a few values per token, where the C library is fast enough.
template <class Function>
void map_values(const RowOperands& operands, Function function) {
  const auto [rows, length, result, a, b] = operands;
  for (Index row = 0; row < rows; ++row) {
    for (Index i = 0; i < length; ++i) {
      result.data[row * result.stride + i * result.step] =
          function(a.data[row * a.stride + i * a.step], b.data[row * b.stride + i * b.step]);
    }
  }
}

void copy_rows(const RowOperands& operands) {
  if (operands.a.step > 1 || operands.result.step > 1)
    return map_values(operands, [](float a, float) { return a; });
  map_rows(operands, [](Floats a, Floats) { return a; });
}

void dot_rows(const RowOperands& operands) {
  constexpr Index kSums = 4;  // to hide the latency of an addition
  const auto [rows, length, result, a, b] = operands;
  const Index vectorized_count = a.step == 1 && b.step == 1 ? length - length % (kSums * kLanes) : 0;
  for (Index row = 0; row < rows; ++row) {
    const float* const x = a.data + row * a.stride;
    const float* const y = b.data + row * b.stride;
    Floats sums[kSums] = {};
    for (Index i = 0; i < vectorized_count; i += kSums * kLanes) {
      QMOE_UNROLL
      for (Index s = 0; s < kSums; ++s)
        sums[s] = fma(load<Floats>(x + i + s * kLanes), load<Floats>(y + i + s * kLanes), sums[s]);
    }
    Floats sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    for (Index i = vectorized_count; i < length; i += kLanes)
      sum = fma(load_partial(x + i * a.step, length - i, a.step),
                load_partial(y + i * b.step, length - i, b.step), sum);
    result.data[row * result.stride] = sum_lanes(sum)[0];
  }
}

void reduce_max_rows(const RowOperands& operands) {
  const auto [rows, length, result, a, b] = operands;
  for (Index row = 0; row < rows; ++row) {
    Floats max_value = splat(-kInfinity);
    for (Index i = 0; i < length; i += kLanes) {
      const Floats values = load_partial(a.data + row * a.stride + i * a.step, length - i, a.step);
      max_value = maximum(max_value, select_first_lanes(values, length - i, max_value));
    }
    result.data[row * result.stride] = reduce(max_value, [](Floats x, Floats y) { return maximum(x, y); })[0];
  }
}

void compute_rows(RowFunction function, const RowOperands& operands) {
  // clang-format off
  switch (function) {
    case RowFunction::copy: return copy_rows(operands);
    case RowFunction::exp: return map_rows(operands, [](Floats a, Floats) { return unbounded_exp(a); });
    case RowFunction::sigmoid: return map_rows(operands, [](Floats a, Floats) { return sigmoid(a); });
    case RowFunction::tanh: return map_rows(operands, [](Floats a, Floats) { return tanh(a); });
    case RowFunction::softplus: return map_rows(operands, [](Floats a, Floats) { return softplus(a); });
    case RowFunction::add: return map_rows(operands, [](Floats a, Floats b) { return a + b; });
    case RowFunction::sub: return map_rows(operands, [](Floats a, Floats b) { return a - b; });
    case RowFunction::mul: return map_rows(operands, [](Floats a, Floats b) { return a * b; });
    case RowFunction::div: return map_rows(operands, [](Floats a, Floats b) { return a / b; });
    case RowFunction::max: return map_rows(operands, [](Floats a, Floats b) { return maximum(a, b); });
    case RowFunction::min: return map_rows(operands, [](Floats a, Floats b) { return minimum(a, b); });
    case RowFunction::sqrt: return map_values(operands, [](float a, float) { return __builtin_sqrtf(a); });
    case RowFunction::log: return map_values(operands, [](float a, float) { return __builtin_logf(a); });
    case RowFunction::cos: return map_values(operands, [](float a, float) { return __builtin_cosf(a); });
    case RowFunction::sin: return map_values(operands, [](float a, float) { return __builtin_sinf(a); });
    case RowFunction::pow: return map_values(operands, [](float a, float b) { return __builtin_powf(a, b); });
    case RowFunction::dot: return dot_rows(operands);
    case RowFunction::largest: return reduce_max_rows(operands);
  }
  // clang-format on
}

}  // namespace
}  // namespace qmoe
