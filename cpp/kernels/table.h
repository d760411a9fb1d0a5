// Builds the kernel table of the instruction set whose source file includes this header.
#pragma once

#include "kernels/attention/table.h"
#include "kernels/elementwise.h"
#include "kernels/gemm/gemm.h"
#include "kernels/layers/table.h"
#include "kernels/quantize.h"
#include "kernels/selection.h"

namespace qmoe {
namespace {

template <class NarrowDot, class WideDot = NarrowDot>
constexpr Kernels make_kernels(const char* name) noexcept {
  return {
      .name = name,
      .lanes = kLanes,
      .panel_columns = kPanelColumns,
      .gemm = kGemmMicrokernels<NarrowDot, WideDot>,
      .activate = activate,
      .add_scaled = add_scaled,
      .add_bias = add_bias,
      .sigmoid = map_vectors<sigmoid>,
      .softmax = softmax,
      .logarithm = map_vectors<log>,
      .score_groups = score_groups,
      .top_k = top_k,
      .attention = kAttentionKernels<NarrowDot>,
      .layers = kLayerKernels,
      .quantize = quantize,
      .requantize = requantize,
  };
}

}  // namespace
}  // namespace qmoe
