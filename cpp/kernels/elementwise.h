// Element-wise operations between two GEMMs.
#pragma once

#include "kernels/vector.h"

namespace qmoe {
namespace {

QMOE_INLINE Floats apply_nonlinearity(Nonlinearity function, float alpha, Floats x) {
  switch (function) {
    case Nonlinearity::relu:
      return max(Floats{}, x);
    case Nonlinearity::relu2:
      return max(Floats{}, x) * max(Floats{}, x);
    case Nonlinearity::silu:
      return x / (1.0F + exp(-alpha * x));
    case Nonlinearity::gelu:  // the tanh form, as 0.5 * (1 + tanh(u)) = sigmoid(2 * u)
      return x / (1.0F + exp(x * fma(x * x, splat(-1.59576912F * 0.044715F), splat(-1.59576912F))));
    default:
      return x;
  }
}

void activate(const float* sums, Index count, const Activation& activation, float* hidden) {
  const Activation a = activation;
  const Floats limit = splat(a.limit);
  for (Index i = 0; i < count; i += kLanes) {
    if (!a.gated) {
      store(hidden + i, apply_nonlinearity(a.function, a.alpha, load<Floats>(sums + i)));
      continue;
    }
    const auto gate = load<Floats>(sums + 2 * i);
    const Floats up = max(-limit, min(limit, load<Floats>(sums + 2 * i + kLanes)));
    const Floats activated_gate =
        apply_nonlinearity(a.function, a.alpha, a.limit_after ? gate : min(limit, gate));
    store(hidden + i, (a.limit_after ? min(limit, activated_gate) : activated_gate) * (up + a.beta));
  }
}

void add_scaled(const float* values, float weight, Index count, float* total) {
  Index i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    store(total + i, fma(load<Floats>(values + i), splat(weight), load<Floats>(total + i)));
  }
  for (; i < count; ++i) total[i] = fma(splat(values[i]), splat(weight), splat(total[i]))[0];
}

}  // namespace
}  // namespace qmoe
