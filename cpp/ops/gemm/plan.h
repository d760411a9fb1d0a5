// Partitions a GEMM, or one GEMM per expert, into tasks.
#pragma once

#include <span>
#include <vector>

#include "ops/gemm/tuning.h"

namespace qmoe {

// Rows [row, row + rows) times columns [column, column + columns) of one matrix.
struct GemmBlock {
  Index matrix;
  Index row;
  Index rows;
  Index column;
  Index columns;
};

struct GemmShape {
  Index n;
  Index k;
  Index column_unit;      // blocks start at multiples of this
  Index following_n = 0;  // of other GEMMs, whose tasks follow in the same list
};

// In multiply-adds per weight. Reading the weights from memory costs as much as a few rows.
Index estimate_row_cost(Index rows);

// `starts[i]` is the first row of matrix i, and the last entry is the row count.
// Returns full-width blocks of at most `max_rows` rows, ordered by matrix.
std::vector<GemmBlock> split_rows(std::span<const Index> starts, Index columns, Index max_rows);

// Covers every row and column once. Blocks decrease in size, so threads that take them in order finish at
// about the same time.
std::vector<GemmBlock> plan_blocks(std::span<const Index> starts, GemmShape shape, const Tiling& tiling,
                                   int threads);

// Column strips that each span all of `blocks`, also in decreasing size.
std::vector<GemmBlock> plan_strips(std::span<const GemmBlock> blocks, GemmShape shape, const Tiling& tiling,
                                   int threads);

// Whether `tasks` tasks suffice to balance the load over `threads` threads.
bool has_enough_tasks(Index tasks, int threads);

}  // namespace qmoe
