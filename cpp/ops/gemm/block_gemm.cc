#include "ops/gemm/block_gemm.h"

namespace qmoe {

Tiling get_tiling(const Context& context, const char* op, const PackedWeights& weights, Index m) {
  const TuningKey key{context.kernels.name, context.threads, op, weights.bits(), weights.n(), weights.k()};
  return context.tuning.find(key, m, weights.microkernel());
}

const float* BlockGemm::multiply(const GemmBlock& sub_block, const std::byte* next) const {
  thread_local ScratchBuffer sums_scratch;
  thread_local ScratchBuffer expanded_scratch;
  auto* const sums = sums_scratch.allocate<float>(kMaxRows * kSumStride);

  const Index panels = ceil_div(sub_block.columns, weights_.panel_columns());
  const Index padded = panels * weights_.panel_columns();
  const float* const bias = weights_.bias(sub_block.matrix);
  for (Index r = 0; r < sub_block.rows; ++r) {
    bias != nullptr ? std::copy_n(bias + sub_block.column, padded, sums + r * kSumStride)
                    : std::fill_n(sums + r * kSumStride, padded, 0.0F);
  }
  weights_.microkernel().multiply({
      .rows = rows_ + sub_block.row,
      .row_count = sub_block.rows,
      .panels = weights_.panel(sub_block.matrix, sub_block.column),
      .panel_count = panels,
      .layout = weights_.layout(),
      .expand_bytes = sub_block.rows <= tiling_.direct_rows ? 0 : tiling_.expand_kb << 10,
      .expanded = expanded_scratch.allocate<std::byte>(kExpandedBytes),
      .sums = sums,
      .next = next,
  });
  return sums;
}

}  // namespace qmoe
