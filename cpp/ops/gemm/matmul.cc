#include "ops/gemm/matmul.h"

#include "ops/gemm/block_gemm.h"

namespace qmoe {
namespace {

constexpr Index kScratchBytes = Index{32} << 20;

// Each segment has its own encoding of a row.
Index get_encoded_row_bytes(const DenseWeights& weights) {
  Index bytes = 0;
  for (const auto& segment : weights.segments()) bytes += segment.weights.row_bytes(weights.k());
  return bytes;
}

// Pointers to the encoded rows, indexed by segment, matrix and row.
std::vector<std::byte*> allocate_encoded_rows(const DenseWeights& weights, Index total_rows) {
  thread_local ScratchBuffer scratch;
  auto* next = scratch.allocate<std::byte>(total_rows * get_encoded_row_bytes(weights));
  std::vector<std::byte*> row_pointers;
  row_pointers.reserve(weights.segments().size() * total_rows);
  for (const auto& segment : weights.segments()) {
    const Index row_bytes = segment.weights.row_bytes(weights.k());
    for (Index r = 0; r < total_rows; ++r, next += row_bytes) row_pointers.push_back(next);
  }
  return row_pointers;
}

// The encoding and the GEMMs of all segments share one parallel job.
void multiply_batch(const Context& context, const DenseWeights& weights, MatrixRows<const float> input,
                    Index rows, MatrixRows<float> output) {
  const Index total_rows = weights.matrix_count() * rows;
  const std::vector<std::byte*> encoded = allocate_encoded_rows(weights, total_rows);
  const auto encode = [&](Index begin, Index end) {
    for (Index r = begin; r < end; ++r) {
      for (Index s = 0; s < std::ssize(weights.segments()); ++s)
        weights.segments()[s].weights.prepare(input.at(r / rows, r % rows), weights.k(),
                                              encoded[s * total_rows + r]);
    }
  };
  std::vector<Index> starts(weights.matrix_count() + 1);
  for (Index matrix = 0; matrix <= weights.matrix_count(); ++matrix) starts[matrix] = matrix * rows;

  struct Task {
    Index segment;
    GemmBlock block;
  };
  std::vector<BlockGemm> gemms;
  std::vector<Task> tasks;
  for (Index s = 0; s < std::ssize(weights.segments()); ++s) {
    const auto& [first_column, packed] = weights.segments()[s];
    const Tiling tiling = get_tiling(context, "dense", packed, rows);
    const GemmShape shape{packed.n(), packed.k(), packed.panel_columns(),
                          weights.n() - first_column - packed.n()};
    packed.count_read(packed.matrix_count() * packed.n());
    gemms.emplace_back(packed, &encoded[s * total_rows], tiling, shape.column_unit);
    const std::vector<GemmBlock> blocks = plan_blocks(starts, shape, tiling, context.threads);
    tasks.reserve(tasks.size() + blocks.size());
    for (const GemmBlock& block : blocks) tasks.push_back({s, block});
  }
  const auto multiply = [&](Index i) {
    const GemmBlock& block = tasks[i].block;
    float* const first = output.at(block.matrix, 0) + weights.segments()[tasks[i].segment].first_column;
    gemms[tasks[i].segment].run(block, [&](Index row, Index column, Index columns, const float* sums) {
      std::copy_n(sums, columns, first + (row - block.matrix * rows) * output.row_stride + column);
    });
  };
  context.pool.run_stages(make_range_stage(total_rows, get_items_per_task(weights.k()), encode),
                          Stage{std::ssize(tasks), multiply});
}

}  // namespace

void matmul(const Context& context, const DenseWeights& weights, MatrixRows<const float> input, Index rows,
            MatrixRows<float> output) {
  const Index batch = ceil_div(kScratchBytes, weights.matrix_count() * get_encoded_row_bytes(weights));
  for (Index first = 0; first < rows; first += batch) {
    multiply_batch(context, weights, {input.at(0, first), input.row_stride, input.matrix_stride},
                   std::min(batch, rows - first),
                   {output.at(0, first), output.row_stride, output.matrix_stride});
  }
}

}  // namespace qmoe
