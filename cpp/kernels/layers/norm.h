// RMS normalization.
#pragma once

#include "kernels/vector.h"

namespace qmoe {

namespace {

void add_and_normalize(const float* input, const float* skip, const float* gain, float epsilon, Index count,
                       float* sum, float* normalized) {
  const Index vectorized_count = count / kLanes * kLanes;
  Floats squares{};
  for (Index i = 0; i < vectorized_count; i += kLanes) {
    const Floats value = load<Floats>(input + i) + load<Floats>(skip + i);
    store(sum + i, value);
    squares = fma(value, value, squares);
  }
  float total = sum_lanes(squares)[0];
  for (Index i = vectorized_count; i < count; ++i) {
    sum[i] = input[i] + skip[i];
    total += sum[i] * sum[i];
  }
  const float factor = 1 / __builtin_sqrtf(total / static_cast<float>(count) + epsilon);
  for (Index i = 0; i < count; ++i) normalized[i] = sum[i] * factor * gain[i];
}

}  // namespace

}  // namespace qmoe
