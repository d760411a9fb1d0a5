// Builds the layer kernel table of the instruction set whose source file includes this header.
#pragma once

#include "kernels/layers/convolution.h"
#include "kernels/layers/index_scores.h"
#include "kernels/layers/norm.h"
#include "kernels/layers/rows.h"
#include "kernels/layers/scan.h"

namespace qmoe {
namespace {

constexpr LayerKernels kLayerKernels{
    .add_and_normalize = add_and_normalize,
    .compute_rows = compute_rows,
    .convolve = convolve,
    .scan_head = scan_head,
    .scan_channels = scan_channels,
    .score_keys = score_keys,
};

}  // namespace
}  // namespace qmoe
