// The depthwise causal convolution that precedes a recurrence.
#pragma once

#include "kernels/layers/lanes.h"

namespace qmoe {
namespace {

QMOE_INLINE void convolve_vector(const ConvolutionStep& step, Index first, Index count) {
  Floats sum = step.bias != nullptr ? load_partial(step.bias + first, count) : Floats{};
  for (Index tap = 0; tap < step.width; ++tap)
    sum =
        fma(load_partial(step.taps[tap] + first, count), load_partial(step.weights[tap] + first, count), sum);
  store_partial(step.output + first, step.silu ? sum / (1.0F + exp(-sum)) : sum, count);
}

void convolve(const ConvolutionStep& args) {
  const ConvolutionStep step = args;  // a local copy cannot alias the output
  Index i = 0;
  for (; i + kLanes <= step.channels; i += kLanes) convolve_vector(step, i, kLanes);
  if (i < step.channels) convolve_vector(step, i, step.channels - i);
}

}  // namespace
}  // namespace qmoe
