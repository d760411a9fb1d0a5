#include "ops/gemm/head/approximate_lm_head.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "ops/gemm/block_gemm.h"

namespace qmoe {
namespace {

// An estimate's error is a sum of many rounding errors, and the margin is this many times a bound on its
// standard deviation. A normal variable exceeds that once in a billion draws.
constexpr float kMarginDeviations = 6;
// Each of the top k logits may lie in a panel of its own, and a few times as many panels are within the
// margin.
constexpr Index kPanelsPerLogit = 8;
constexpr Index kPanelsPerTask = 4;
// Bounds the temporary logits of exact rows that are gathered from a batch with approximate ones.
constexpr Index kMaxGatheredRows = 32;

struct ApproximateRow {
  const float* input;
  float* logits;
  Index top_k;
  float input_norm;
  float mean_logit;  // the input's product with the mean row of the weights
};

// Both stages of one run. The exact weights are packed in panels, so a candidate is a whole panel of tokens.
class TopKRescorer {
 public:
  TopKRescorer(const Context& context, const PackedWeights& exact, const RequantizedHead& requantized,
               std::span<const ApproximateRow> rows)
      : context_(context),
        exact_(exact),
        requantized_(requantized),
        rows_(rows),
        panel_width_(exact.panel_columns()),
        panel_count_(std::ssize(requantized.deviations)),
        panel_maxima_(rows.size() * panel_count_) {}

  // Returns the indices in `rows` of those with so many candidates that the exact head is faster.
  std::vector<Index> run() {
    estimate_logits();
    const std::vector<GemmBlock> top_panels = select_top_panels();
    rescore_panels(top_panels);
    std::vector<GemmBlock> candidates;
    std::vector<Index> rejected_rows;
    for (Index row = 0, first = 0; row < std::ssize(rows_); first += rows_[row++].top_k) {
      const Index previous_count = std::ssize(candidates);
      add_candidate_panels(row, get_kth_largest(std::span(top_panels).subspan(first, rows_[row].top_k)),
                           candidates);
      if (std::ssize(candidates) - previous_count <= panel_count_ / 2) continue;
      candidates.resize(previous_count);
      rejected_rows.push_back(row);
    }
    rescore_panels(candidates);
    return rejected_rows;
  }

 private:
  // The result is valid until the next call.
  [[nodiscard]] std::vector<const std::byte*> encode_inputs(const PackedWeights& weights) const {
    thread_local ScratchBuffer scratch;
    const Index row_bytes = weights.row_bytes(weights.k());
    auto* const first = scratch.allocate<std::byte>(std::ssize(rows_) * row_bytes);
    std::vector<const std::byte*> encoded(rows_.size());
    for (Index row = 0; row < std::ssize(rows_); ++row) {
      weights.prepare(rows_[row].input, weights.k(), first + row * row_bytes);
      encoded[row] = first + row * row_bytes;
    }
    return encoded;
  }

  // Fills the logits with estimates, and records the maximum of each panel.
  void estimate_logits() {
    const PackedWeights& weights = requantized_.weights;
    const std::vector<const std::byte*> encoded = encode_inputs(weights);
    const Tiling tiling = get_tiling(context_, "dense", weights, std::ssize(rows_));
    weights.count_read(weights.n());
    const Index starts[] = {0, std::ssize(rows_)};
    const std::vector<GemmBlock> blocks =
        plan_blocks(starts, {weights.n(), weights.k(), panel_width_}, tiling, context_.threads);
    const BlockGemm gemm(weights, encoded.data(), tiling, panel_width_);
    context_.pool.for_each(std::ssize(blocks), [&](Index i) {
      gemm.run(blocks[i], [&](Index row, Index column, Index column_count, const float* sums) {
        const float offset = rows_[row].mean_logit;
        std::transform(sums, sums + column_count, rows_[row].logits + column,
                       [=](float sum) { return sum + offset; });
        for (Index first = 0; first < column_count; first += panel_width_) {
          float maximum = -INFINITY;
          for (const float sum : std::span(sums + first, std::min(panel_width_, column_count - first)))
            maximum = std::max(maximum, sum);
          panel_maxima_[row * panel_count_ + (column + first) / panel_width_] = maximum + offset;
        }
      });
    });
  }

  // For each row in order, the `top_k` panels with the largest estimates. Marks them as rescored.
  std::vector<GemmBlock> select_top_panels() {
    std::vector<GemmBlock> blocks;
    std::vector<Index> order(panel_count_);
    for (Index row = 0; row < std::ssize(rows_); ++row) {
      float* const maxima = &panel_maxima_[row * panel_count_];
      std::iota(order.begin(), order.end(), 0);
      std::ranges::partial_sort(order, order.begin() + rows_[row].top_k,
                                [&](Index a, Index b) { return maxima[a] > maxima[b]; });
      for (const Index panel : std::span(order).first(rows_[row].top_k)) {
        blocks.push_back(get_block(row, panel));
        maxima[panel] = kRescored;
      }
    }
    return blocks;
  }

  // The k-th largest logit of k panels, which is a lower bound on that of the whole row.
  [[nodiscard]] float get_kth_largest(std::span<const GemmBlock> blocks) const {
    std::vector<float> values;
    for (const GemmBlock& block : blocks) {
      for (const float logit : std::span(rows_[block.row].logits + block.column, block.columns))
        values.push_back(std::isnan(logit) ? -INFINITY : logit);
    }
    const auto kth = values.begin() + std::ssize(blocks) - 1;
    std::ranges::nth_element(values, kth, std::greater{});
    return *kth;
  }

  void add_candidate_panels(Index row, float threshold, std::vector<GemmBlock>& blocks) const {
    for (Index panel = 0; panel < panel_count_; ++panel) {
      const float maximum = panel_maxima_[row * panel_count_ + panel];
      const float margin = kMarginDeviations * requantized_.deviations[panel] * rows_[row].input_norm;
      const bool is_excluded = maximum + margin < threshold;
      if (!std::isnan(maximum) && !is_excluded) blocks.push_back(get_block(row, panel));
    }
  }

  void rescore_panels(std::span<const GemmBlock> blocks) const {
    const std::vector<const std::byte*> encoded = encode_inputs(exact_);
    const BlockGemm gemm(exact_, encoded.data(), get_tiling(context_, "dense", exact_, 1), panel_width_);
    exact_.count_read(std::ssize(blocks) * panel_width_);
    const auto store = [&](Index row, Index column, Index column_count, const float* sums) {
      std::copy_n(sums, column_count, rows_[row].logits + column);
    };
    context_.pool.for_each_range(std::ssize(blocks), kPanelsPerTask, [&](Index begin, Index end) {
      for (Index i = begin; i < end; ++i)
        gemm.run(blocks[i], store, exact_.panel(0, blocks[std::min(i + 1, end - 1)].column));
    });
  }

  [[nodiscard]] GemmBlock get_block(Index row, Index panel) const {
    return {0, row, 1, panel * panel_width_, std::min(panel_width_, exact_.n() - panel * panel_width_)};
  }

  static constexpr float kRescored = NAN;

  const Context& context_;
  const PackedWeights& exact_;
  const RequantizedHead& requantized_;
  std::span<const ApproximateRow> rows_;
  Index panel_width_;
  Index panel_count_;
  std::vector<float> panel_maxima_;  // [row][panel]
};

void multiply_gathered_rows(const Context& context, const DenseWeights& weights, const float* input,
                            std::span<const Index> rows, float* logits) {
  const Index k = weights.segments()[0].weights.k();
  const Index n = weights.segments()[0].weights.n();
  for (Index first = 0; first < std::ssize(rows); first += kMaxGatheredRows) {
    const Index row_count = std::min(kMaxGatheredRows, std::ssize(rows) - first);
    std::vector<float> gathered(row_count * k);
    std::vector<float> results(row_count * n);
    for (Index i = 0; i < row_count; ++i) std::copy_n(input + rows[first + i] * k, k, &gathered[i * k]);
    matmul(context, weights, gathered.data(), row_count, results.data());
    for (Index i = 0; i < row_count; ++i) std::copy_n(&results[i * n], n, logits + rows[first + i] * n);
  }
}

}  // namespace

bool ApproximateLmHead::is_supported(const StoredWeights& stored, const DenseWeights& exact) {
  return exact.segments().size() == 1 && exact.segments()[0].weights.bits() > 5 &&
         stored.zero_points == nullptr && stored.k % 32 == 0 && stored.block_size % 32 == 0;
}

ApproximateLmHead::ApproximateLmHead(const StoredWeights& stored, const DenseWeights& exact,
                                     const Kernels& kernels, ThreadPool& pool)
    : exact_(exact), requantized_(stored, kernels, pool) {}

void ApproximateLmHead::multiply(const Context& context, const float* input, std::span<const Index> top_k,
                                 float* logits) const {
  const PackedWeights& exact = exact_.segments()[0].weights;
  const Index max_top_k = std::ssize(requantized_.deviations) / kPanelsPerLogit;
  std::vector<ApproximateRow> approximate_rows;
  std::vector<Index> approximate_indices;
  std::vector<Index> exact_indices;
  for (Index row = 0; row < std::ssize(top_k); ++row) {
    if (top_k[row] > 0 && top_k[row] <= max_top_k) {
      const float* const values = input + row * exact.k();
      const float* const end = values + exact.k();
      const float input_norm = std::sqrt(std::transform_reduce(values, end, values, 0.0F));
      const float mean_logit = std::transform_reduce(values, end, requantized_.mean_row.data(), 0.0F);
      if (std::isfinite(input_norm + mean_logit)) {
        approximate_rows.push_back({values, logits + row * exact.n(), top_k[row], input_norm, mean_logit});
        approximate_indices.push_back(row);
        continue;
      }
    }
    exact_indices.push_back(row);
  }
  if (!approximate_rows.empty()) {
    for (const Index rejected : TopKRescorer(context, exact, requantized_, approximate_rows).run())
      exact_indices.push_back(approximate_indices[rejected]);
  }
  if (exact_indices.size() == top_k.size()) return matmul(context, exact_, input, std::ssize(top_k), logits);
  multiply_gathered_rows(context, exact_, input, exact_indices, logits);
}

}  // namespace qmoe
