#include "ops/gemm/plan.h"

#include <algorithm>
#include <utility>

namespace qmoe {
namespace {

constexpr Index kWeightReadCost = 3;

// Multiply-adds worth 2 to 3 microseconds. Below that, scheduling overhead dominates.
constexpr Index kMinTaskCost = 300'000;

// With this many minimal tasks per thread, the idle time during the last task is negligible.
constexpr Index kTasksPerThread = 8;

// With fewer rows, rereading the weights costs more than multiplying them.
constexpr Index kMinRows = 6;

// Guided self-scheduling: each slice takes a fixed fraction of the remaining work.
class Slicer {
 public:
  Slicer(Index row_cost, GemmShape shape, const Tiling& tiling, int threads)
      : shape_(shape),
        remaining_cost_(row_cost * (shape.n + shape.following_n) * shape.k),
        divisor_(threads * tiling.slices) {}

  void slice(GemmBlock block, Index row_cost, std::vector<GemmBlock>& slices) {
    const Index column_cost = row_cost * shape_.k;
    for (block.column = 0; block.column < shape_.n; block.column += block.columns) {
      const Index units =
          std::max(remaining_cost_ / divisor_, kMinTaskCost) / (column_cost * shape_.column_unit);
      block.columns = std::min(std::max<Index>(units, 1) * shape_.column_unit, shape_.n - block.column);
      remaining_cost_ -= block.columns * column_cost;
      slices.push_back(block);
    }
  }

 private:
  GemmShape shape_;
  Index remaining_cost_;
  Index divisor_;
};

Index estimate_total_cost(std::span<const GemmBlock> blocks) {
  Index cost = 0;
  for (const GemmBlock& block : blocks) cost += estimate_row_cost(block.rows);
  return cost;
}

}  // namespace

Index estimate_row_cost(Index rows) { return rows + kWeightReadCost; }

std::vector<GemmBlock> split_rows(std::span<const Index> starts, Index columns, Index max_rows) {
  std::vector<GemmBlock> blocks;
  blocks.reserve(std::min(std::ssize(starts), starts.back()));
  for (Index matrix = 0; matrix + 1 < std::ssize(starts); ++matrix) {
    Index row = starts[matrix];
    const Index end = starts[matrix + 1];
    if (row == end) continue;
    for (Index parts = ceil_div(end - row, max_rows); parts > 0; --parts) {
      blocks.push_back({matrix, row, ceil_div(end - row, parts), 0, columns});
      row += blocks.back().rows;
    }
  }
  return blocks;
}

std::vector<GemmBlock> plan_blocks(std::span<const Index> starts, GemmShape shape, const Tiling& tiling,
                                   int threads) {
  // If the narrowest blocks are still too few for the threads, rows are split too.
  const Index unit_rows = starts.back() * ceil_div(shape.n, shape.column_unit);
  const Index max_rows =
      std::min(tiling.rows, std::max(kMinRows, unit_rows / (threads * kTasksPerThread / 2)));
  std::vector<GemmBlock> row_blocks = split_rows(starts, shape.n, max_rows);
  std::ranges::sort(row_blocks, {}, [](const GemmBlock& block) { return std::pair(-block.rows, block.row); });

  std::vector<GemmBlock> blocks;
  blocks.reserve(row_blocks.size() + threads * kTasksPerThread);
  Slicer slicer(estimate_total_cost(row_blocks), shape, tiling, threads);
  for (const GemmBlock& block : row_blocks) slicer.slice(block, estimate_row_cost(block.rows), blocks);
  return blocks;
}

std::vector<GemmBlock> plan_strips(std::span<const GemmBlock> blocks, GemmShape shape, const Tiling& tiling,
                                   int threads) {
  std::vector<GemmBlock> strips;
  strips.reserve(threads * kTasksPerThread);
  Slicer(estimate_total_cost(blocks), shape, tiling, threads).slice({}, estimate_total_cost(blocks), strips);
  return strips;
}

bool has_enough_tasks(Index tasks, int threads) { return tasks >= threads * kTasksPerThread; }

}  // namespace qmoe
