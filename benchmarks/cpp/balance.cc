// Simulates the load balance of the real task lists, for machines with more cores than this one.
// Usage: balance HIDDEN INNER EXPERTS K GATED BITS BLOCK PANEL_COLUMNS THREADS < row count per expert
// Prints the work per thread in multiply-adds, and the threads' utilization.
#include <cstdio>
#include <iostream>
#include <queue>

#include "ops/moe/moe.h"

using namespace qmoe;

namespace {

struct Schedule {
  Index work = 0;
  Index elapsed = 0;

  // One parallel loop: each task goes to the thread that is free first, and all wait for the last.
  void add_phase(const std::vector<Index>& costs, int threads) {
    std::priority_queue<Index, std::vector<Index>, std::greater<>> free_at({}, std::vector<Index>(threads));
    Index end = 0;
    for (const Index cost : costs) {
      end = std::max(end, free_at.top() + cost);
      free_at.push(free_at.top() + cost);
      free_at.pop();
      work += cost;
    }
    elapsed += end;
  }
};

std::vector<Index> estimate_costs(const std::vector<GemmBlock>& blocks, Index k) {
  std::vector<Index> costs;
  costs.reserve(blocks.size());
  for (const GemmBlock& block : blocks) costs.push_back(estimate_row_cost(block.rows) * block.columns * k);
  return costs;
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 10) return 2;
  const auto number = [&](int i) { return std::stoi(arguments[i]); };
  const Index hidden = number(1);
  const Index inner = number(2);
  const bool gated = number(5) != 0;
  const int threads = number(9);
  std::vector<Index> starts{0};
  for (Index rows = 0; std::cin >> rows;) starts.push_back(starts.back() + rows);

  // Plans read only the weights' sizes, so no expert needs packing.
  Kernels kernels = find_kernels("portable");
  kernels.panel_columns = number(8);
  TemporaryThreadPool pool(1);
  const auto columns = [&](Index count, Index k, bool gates) {
    const RowSelection stored{{.format = number(6) == 4 ? WeightFormat::int4 : WeightFormat::int8,
                               .matrix_count = 0,
                               .k = k,
                               .block_size = number(7)}};
    return WeightColumns{count, stored, gates ? std::optional(stored) : std::nullopt};
  };
  const ExpertColumns layout{columns(inner, hidden, gated), columns(hidden, inner, false)};
  ExpertLayer experts({layout, [](const void*) { return FileLocation{}; }}, true, kernels);
  const MoeLayer layer{{number(3), number(4), true, false}, {.gated = gated}, nullptr, &experts};
  const TuningTable tuning;
  const Context context{kernels, pool, threads, tuning};
  const MoePlan plan =
      plan_moe(context, layer, starts, starts.back(), should_use_strips(context, layer, starts.back()));

  Schedule schedule;
  schedule.add_phase(estimate_costs(plan.up, hidden), threads);
  std::vector<Index> down = estimate_costs(plan.down, inner);
  if (!plan.strips.empty()) {
    Index column_cost = 0;
    for (const Index cost : down) column_cost += cost / hidden;
    down.clear();
    for (const GemmBlock& strip : plan.strips) down.push_back(strip.columns * column_cost);
  }
  schedule.add_phase(down, threads);

  // Rereading an expert's weights because its rows were split does not count as useful work.
  Index useful = 0;
  for (const GemmBlock& block : split_rows(starts, 1, kMaxRows)) useful += estimate_row_cost(block.rows);
  useful *= hidden * inner * (gated ? 3 : 2);
  std::printf("%td %.3f\n", useful / threads,
              static_cast<double>(useful) / static_cast<double>(schedule.elapsed * threads));
}
