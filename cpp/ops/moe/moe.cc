#include "ops/moe/moe.h"

#include <numeric>
#include <utility>

#include "ops/gemm/block_gemm.h"

namespace qmoe {
namespace {

// Longer inputs run in batches.
constexpr Index kScratchBytes = Index{96} << 20;
constexpr Index kMinBatchTokens = 512;

// With more rows, splitting the rows gives enough tasks.
constexpr Index kMaxSeparatelyEncodedRows = 256;

// Up to this size, storing the results costs less than the short sequential reads of strips.
constexpr Index kMaxStoredResultBytes = Index{4} << 20;

GemmShape get_down_shape(const MoeLayer& layer) {
  return {layer.down().n(), layer.down().k(), layer.down().panel_columns()};
}

bool has_enough_strips(GemmShape shape, int threads) {
  return has_enough_tasks(shape.n / shape.column_unit, threads);
}

bool has_large_results(const MoeLayer& layer, Index rows) {
  return rows * layer.down().n() * 4 > kMaxStoredResultBytes;
}

// A batch after routing. A pair is a token and its i-th expert, and has the index token * k + i.
struct RoutedTokens {
  const std::byte* tokens = nullptr;  // encoded for the up projection
  Index token_count = 0;
  std::vector<float> weights = {};  // by pair
  std::vector<Index> rows = {};     // per expert: its number of pairs
  std::vector<Index> ends = {};     // per expert: the end of its pairs in `sorted`
  std::vector<Index> sorted = {};   // pair indices, sorted by expert
};

// A token is encoded once, however many experts read it.
RoutedTokens route_and_sort(const Context& context, const MoeLayer& layer, const MoeInput& input) {
  thread_local ScratchBuffer scratch;
  const RoutingRule& rule = layer.routing;
  const Index width = layer.up().k();
  const Index row_bytes = layer.up().row_bytes(width);
  auto* const tokens = scratch.allocate<std::byte>(input.tokens * row_bytes);
  std::vector<int32_t> experts(input.tokens * rule.k);
  RoutedTokens routed{tokens,
                      input.tokens,
                      std::vector<float>(experts.size()),
                      std::vector<Index>(rule.experts),
                      std::vector<Index>(rule.experts),
                      std::vector<Index>(experts.size())};
  context.pool.for_each_range(input.tokens, get_items_per_task(width), [&](Index begin, Index end) {
    route(context.kernels, rule, input.logits + begin * rule.experts,
          input.mixing != nullptr ? input.mixing + begin * rule.experts : nullptr, end - begin,
          &experts[begin * rule.k], &routed.weights[begin * rule.k]);
    for (Index t = begin; t < end; ++t)
      layer.up().prepare(input.hidden + t * width, width, tokens + t * row_bytes);
  });

  for (const int32_t expert : experts) ++routed.rows[expert];
  std::exclusive_scan(routed.rows.begin(), routed.rows.end(), routed.ends.begin(), Index{0});
  for (Index pair = 0; pair < std::ssize(experts); ++pair) routed.sorted[routed.ends[experts[pair]]++] = pair;
  return routed;
}

// The stage that sums the weighted results of each of the first `tokens` tokens.
auto make_combine_stage(const Context& context, const MoeLayer& layer, const RoutedTokens& routed,
                        Index tokens, const float* results, float* output) {
  const Index k = layer.routing.k;
  const Index width = layer.down().n();
  const Index span = std::min(width, round_up(get_items_per_task(k), kMaxLanes));
  const Index spans = ceil_div(width, span);
  const auto accumulate = [=, &context, &routed](Index i) {
    const Index token = i / spans;
    const Index column = i % spans * span;
    const Index columns = std::min(span, width - column);
    float* const total = output + token * width + column;
    std::fill_n(total, columns, 0.0F);
    for (Index pair = token * k; pair < (token + 1) * k; ++pair)
      context.kernels.add_scaled(results + pair * width + column, routed.weights[pair], columns, total);
  };
  return Stage{tokens * spans, accumulate};
}

// Both GEMMs for a set of experts: all that have pairs, unless some are still being read from disk.
// A row is one pair. Rows are sorted by expert, and a block's `matrix` is an index into `experts`.
class ExpertBatch {
 public:
  ExpertBatch(const Context& context, const MoeLayer& layer, const RoutedTokens& routed,
              std::span<const int32_t> experts)
      : context_(context), layer_(layer), routed_(routed), experts_(experts), width_(layer.up().k()) {
    thread_local ScratchBuffer scratch;
    starts_.reserve(experts.size() + 1);
    starts_.push_back(0);
    for (const int32_t expert : experts) starts_.push_back(starts_.back() + routed.rows[expert]);
    rows_ = starts_.back();

    const Index token_bytes = layer.up().row_bytes(width_);
    const Index hidden_bytes = layer.down().row_bytes(layer.down().k());
    auto* const hidden = scratch.allocate<std::byte>(rows_ * hidden_bytes);
    sources_.resize(rows_);
    inputs_.resize(rows_);
    hidden_.resize(rows_);
    for (Index matrix = 0, row = 0; matrix < std::ssize(experts); ++matrix) {
      for (const PackedWeights* weights : {&expert(matrix).up, &expert(matrix).down})
        weights->count_read(weights->n());
      for (; row < starts_[matrix + 1]; ++row) {
        const Index pair = routed.sorted[routed.ends[experts[matrix]] - (starts_[matrix + 1] - row)];
        sources_[row] = {pair / layer.routing.k, pair};
        inputs_[row] = routed.tokens + sources_[row].token * token_bytes;
        hidden_[row] = hidden + row * hidden_bytes;
      }
    }
  }

  [[nodiscard]] Index rows() const { return rows_; }

  // Adds the weighted results to `output`, which the first batch zeroes. Experts must be in ascending order.
  void add_to(float* output, bool is_first) const {
    const MoePlan plan = plan_moe(context_, layer_, starts_, std::ssize(routed_.sorted), true);
    const auto down = [&](Index i) { project_down_strip(plan, plan.strips[i], output, is_first); };
    project_up_then(plan, Stage{std::ssize(plan.strips), down});
  }

  // Writes each pair's result to its row of `results`, and then runs the stage `last`.
  template <class Task>
  void store_to(float* results, const Stage<Task>& last) const {
    const MoePlan plan = plan_moe(context_, layer_, starts_, std::ssize(routed_.sorted), false);
    const auto down = [&](Index i) {
      multiply_down(plan, plan.down[i], [&](Index row, Index column, Index columns, const float* sums) {
        std::copy_n(sums, columns, results + sources_[row].pair * width_ + column);
      });
    };
    project_up_then(plan, Stage{std::ssize(plan.down), down}, last);
  }

 private:
  [[nodiscard]] const Expert& expert(Index matrix) const { return (*layer_.experts)[experts_[matrix]]; }

  // The row whose destination to prefetch, since it is rarely in this core's cache.
  [[nodiscard]] Index get_prefetch_row(Index row) const { return std::min(row + 3, rows_ - 1); }

  template <class Consume>
  void multiply_up(const MoePlan& plan, const GemmBlock& block, const Consume& consume) const {
    BlockGemm(expert(block.matrix).up, inputs_.data(), plan.up_tiling, plan.up_unit)
        .run({0, block.row, block.rows, block.column, block.columns}, consume);
  }

  template <class Consume>
  void multiply_down(const MoePlan& plan, const GemmBlock& block, const Consume& consume,
                     const std::byte* next_weights = nullptr) const {
    BlockGemm(expert(block.matrix).down, hidden_.data(), plan.down_tiling, layer_.down().panel_columns())
        .run({0, block.row, block.rows, block.column, block.columns}, consume, next_weights);
  }

  // All stages run as one parallel job.
  template <class... Tasks>
  void project_up_then(const MoePlan& plan, const Stage<Tasks>&... later_stages) const {
    thread_local ScratchBuffer scratch;
    const Index inner = layer_.down().k();
    const Index separate_row_count = plan.encodes_separately ? rows_ : 0;
    auto* const activated = scratch.allocate<float>(separate_row_count * inner);
    const auto up = [&](Index i) {
      plan.encodes_separately ? project_up(plan, plan.up[i], activated)
                              : project_up_and_encode(plan, plan.up[i]);
    };
    const auto encode = [&](Index begin, Index end) {
      for (Index row = begin; row < end; ++row)
        layer_.down().prepare(activated + row * inner, inner, hidden_[row]);
    };
    context_.pool.run_stages(Stage{std::ssize(plan.up), up},
                             make_range_stage(separate_row_count, get_items_per_task(inner), encode),
                             later_stages...);
  }

  // Fuses the activation function with the encoding for the down projection.
  void project_up_and_encode(const MoePlan& plan, const GemmBlock& block) const {
    const int gate_shift = layer_.activation.gated ? 1 : 0;
    Index offset_column = -1;
    Index offset = 0;
    multiply_up(plan, block, [&](Index row, Index column, Index columns, const float* sums) {
      if (std::exchange(offset_column, column) != column)
        offset = layer_.down().row_bytes(column >> gate_shift);
      prefetch_l2(hidden_[get_prefetch_row(row)] + offset, columns);
      alignas(kCacheLine) float activated[kMaxColumns];
      context_.kernels.activate(sums, columns >> gate_shift, layer_.activation, activated);
      layer_.down().prepare(activated, columns >> gate_shift, hidden_[row] + offset);
    });
  }

  void project_up(const MoePlan& plan, const GemmBlock& block, float* activated) const {
    const int gate_shift = layer_.activation.gated ? 1 : 0;
    multiply_up(plan, block, [&](Index row, Index column, Index columns, const float* sums) {
      context_.kernels.activate(sums, columns >> gate_shift, layer_.activation,
                                activated + row * layer_.down().k() + (column >> gate_shift));
    });
  }

  void project_down_strip(const MoePlan& plan, const GemmBlock& strip, float* output, bool is_first) const {
    const auto add = [&](Index row, Index column, Index columns, const float* sums) {
      prefetch_l2(output + sources_[get_prefetch_row(row)].token * width_ + column, columns * 4);
      const Source source = sources_[row];
      context_.kernels.add_scaled(sums, routed_.weights[source.pair], columns,
                                  output + source.token * width_ + column);
    };
    for (Index t = 0; is_first && t < routed_.token_count; ++t)
      std::fill_n(output + t * width_ + strip.column, strip.columns, 0.0F);
    for (Index i = 0; i < std::ssize(plan.down); ++i) {
      const GemmBlock& rows = plan.down[i];
      const GemmBlock& next = plan.down[std::min(i + 1, std::ssize(plan.down) - 1)];
      multiply_down(plan, {rows.matrix, rows.row, rows.rows, strip.column, strip.columns}, add,
                    expert(next.matrix).down.panel(0, strip.column));
    }
  }

  struct Source {
    Index token;
    Index pair;
  };

  const Context& context_;
  const MoeLayer& layer_;
  const RoutedTokens& routed_;
  std::span<const int32_t> experts_;
  Index width_;
  Index rows_;
  std::vector<Index> starts_;
  // By row.
  std::vector<Source> sources_;
  std::vector<const std::byte*> inputs_;
  std::vector<std::byte*> hidden_;
};

void run_batch(const Context& context, const MoeLayer& layer, const MoeInput& input, bool uses_strips,
               float* output) {
  const RoutedTokens routed = route_and_sort(context, layer, input);
  const ExpertDemand demand{routed.rows, uses_strips, input.hidden, input.tokens};
  if (uses_strips) {
    bool is_first = true;
    layer.cache->for_each_batch(context, *layer.experts, demand, [&](std::span<const int32_t> experts) {
      ExpertBatch(context, layer, routed, experts).add_to(output, std::exchange(is_first, false));
    });
  } else {
    thread_local ScratchBuffer scratch;
    auto* const results = scratch.allocate<float>(std::ssize(routed.sorted) * layer.down().n());
    Index remaining_pair_count = std::ssize(routed.sorted);
    layer.cache->for_each_batch(context, *layer.experts, demand, [&](std::span<const int32_t> experts) {
      const ExpertBatch batch(context, layer, routed, experts);
      remaining_pair_count -= batch.rows();
      batch.store_to(results,
                     make_combine_stage(context, layer, routed, remaining_pair_count == 0 ? input.tokens : 0,
                                        results, output));
    });
  }
}

// Once each expert has kMaxRows rows, more tokens only evict the activations from the cache.
Index get_max_batch_tokens(const Context& context, const MoeLayer& layer) {
  constexpr Index kIndexBytesPerPair = 40;
  const Index result = has_enough_strips(get_down_shape(layer), context.threads) ? 0 : layer.down().n() * 4;
  const Index scratch =
      layer.up().row_bytes(layer.up().k()) +
      layer.routing.k * (layer.down().row_bytes(layer.down().k()) + result + kIndexBytesPerPair);
  const Index saturating_tokens =
      std::max(kMinBatchTokens, layer.routing.experts * kMaxRows / layer.routing.k);
  return std::min(saturating_tokens, ceil_div(kScratchBytes, scratch));
}

}  // namespace

bool should_use_strips(const Context& context, const MoeLayer& layer, Index rows) {
  return has_enough_strips(get_down_shape(layer), context.threads) && has_large_results(layer, rows);
}

MoePlan plan_moe(const Context& context, const MoeLayer& layer, std::span<const Index> starts,
                 Index batch_rows, bool uses_strips) {
  const Index m = ceil_div(batch_rows, layer.routing.experts);
  MoePlan plan{};
  plan.up_tiling = get_tiling(context, "up", layer.up(), m);
  plan.down_tiling = get_tiling(context, "down", layer.down(), m);
  // To encode its own results, a task must cover whole groups of the down projection's input.
  const Index panel = layer.up().panel_columns();
  const Index group_columns = std::max(panel, layer.down().layout().group * (layer.activation.gated ? 2 : 1));
  const Index matrices = std::ssize(split_rows(starts, 0, kMaxRows));
  plan.encodes_separately = group_columns > panel && starts.back() <= kMaxSeparatelyEncodedRows &&
                            !has_enough_tasks(matrices * layer.up().n() / group_columns, context.threads);
  plan.up_unit = plan.encodes_separately ? panel : group_columns;
  plan.up =
      plan_blocks(starts, {layer.up().n(), layer.up().k(), plan.up_unit}, plan.up_tiling, context.threads);

  const GemmShape down = get_down_shape(layer);
  if (uses_strips) {
    plan.down = split_rows(starts, down.n, plan.down_tiling.rows);
    plan.strips = plan_strips(plan.down, down, plan.down_tiling, context.threads);
  } else {
    plan.down = plan_blocks(starts, down, plan.down_tiling, context.threads);
  }
  return plan;
}

void run_moe(const Context& context, const MoeLayer& layer, const MoeInput& input, float* output) {
  const Index width = layer.up().k();
  const Index experts = layer.routing.experts;
  // Each batch would reread the missing experts, and only strips keep the scratch of one large batch small.
  if (has_large_results(layer, input.tokens * layer.routing.k) && !layer.cache->contains_all(*layer.experts))
    return run_batch(context, layer, input, true, output);
  Index batches = ceil_div(input.tokens, get_max_batch_tokens(context, layer));
  for (Index first = 0; batches > 0; --batches) {
    const MoeInput part{input.hidden + first * width, input.logits + first * experts,
                        input.mixing != nullptr ? input.mixing + first * experts : nullptr,
                        ceil_div(input.tokens - first, batches)};
    run_batch(context, layer, part, should_use_strips(context, layer, part.tokens * layer.routing.k),
              output + first * width);
    first += part.tokens;
  }
}

}  // namespace qmoe
