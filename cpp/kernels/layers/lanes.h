// Partial vectors at the end of a row, so that the last values use the same arithmetic as the others.
#pragma once

#include "kernels/vector.h"

namespace qmoe {
namespace {

// Loads min(count, kLanes) values that are `step` elements apart. The other lanes are zero.
QMOE_INLINE Floats load_partial(const float* source, Index count, Index step = 1) {
  if (count >= kLanes && step == 1) return load<Floats>(source);
  if (count >= kLanes && step == 0) return splat(*source);
  Floats values{};
  for (Index i = 0; i < min(count, kLanes); ++i) values[i] = source[i * step];
  return values;
}

QMOE_INLINE void store_partial(float* destination, Floats values, Index count, Index step = 1) {
  if (count >= kLanes && step == 1) return store(destination, values);
  for (Index i = 0; i < min(count, kLanes); ++i) destination[i * step] = values[i];
}

}  // namespace
}  // namespace qmoe
