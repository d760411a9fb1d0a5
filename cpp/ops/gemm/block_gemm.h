// Runs one block of a GEMM, for experts, dense layers and the LM head.
#pragma once

#include <algorithm>

#include "ops/gemm/plan.h"
#include "ops/gemm/weights.h"

namespace qmoe {

// `m` is the row count per matrix.
Tiling get_tiling(const Context& context, const char* op, const PackedWeights& weights, Index m);

class BlockGemm {
 public:
  // `rows` are encoded activations. Sums are delivered in multiples of `column_unit` columns.
  BlockGemm(const PackedWeights& weights, const std::byte* const* rows, const Tiling& tiling,
            Index column_unit)
      : weights_(weights), rows_(rows), tiling_(tiling), column_unit_(column_unit) {}

  // Calls consume(row, column, columns, sums) until `block` is covered. `next_weights` is a prefetch hint.
  template <class Consume>
  void run(const GemmBlock& block, const Consume& consume, const std::byte* next_weights = nullptr) const {
    const Index end = block.column + block.columns;
    const Index step = std::max(column_unit_, tiling_.columns / column_unit_ * column_unit_);
    for (GemmBlock sub_block = block; sub_block.column < end; sub_block.column += step) {
      sub_block.columns = std::min(step, end - sub_block.column);
      const bool is_last = sub_block.column + step >= end;
      const float* sums =
          multiply(sub_block, is_last && next_weights != nullptr
                                  ? next_weights
                                  : weights_.panel(sub_block.matrix, sub_block.column + sub_block.columns));
      for (Index r = 0; r < sub_block.rows; ++r)
        consume(sub_block.row + r, sub_block.column, sub_block.columns, sums + r * kSumStride);
    }
  }

 private:
  // Returns this thread's sums.
  const float* multiply(const GemmBlock& sub_block, const std::byte* next) const;

  const PackedWeights& weights_;
  const std::byte* const* rows_;
  Tiling tiling_;
  Index column_unit_;
};

}  // namespace qmoe
