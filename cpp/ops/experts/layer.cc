#include "ops/experts/layer.h"

#include <algorithm>

namespace qmoe {
namespace {

// Even a single expert is split into this many tasks.
constexpr Index kMinTaskCount = 8;

}  // namespace

Expert::Expert(const ExpertColumns& stored, bool quantize_activations, const Kernels& kernels)
    : up(stored.up, quantize_activations, kernels), down(stored.down, quantize_activations, kernels) {}

Index Expert::bytes() const {
  return round_up(up.matrix_bytes(), kCacheLine) + round_up(down.matrix_bytes(), kCacheLine);
}

void Expert::set_memory(std::byte* memory) {
  up.set_memory(memory);
  down.set_memory(memory + round_up(up.matrix_bytes(), kCacheLine));
}

void PackingBatch::run(ThreadPool& threads) const {
  struct Task {
    PackedWeights* weights;
    const WeightColumns* columns;
    Index begin;
    Index end;
  };
  std::vector<Task> tasks;
  const auto add_tasks = [&](PackedWeights& weights, const WeightColumns& columns) {
    const Index panels = ceil_div(weights.n(), weights.panel_columns());
    const Index step =
        std::min(weights.panels_per_task(), ceil_div(2 * std::ssize(items_) * panels, kMinTaskCount));
    for (Index begin = 0; begin < panels; begin += step)
      tasks.push_back({&weights, &columns, begin, std::min(panels, begin + step)});
  };
  for (const Item& item : items_) {
    add_tasks(item.expert->up, item.stored.up);
    add_tasks(item.expert->down, item.stored.down);
  }
  threads.for_each(std::ssize(tasks), [&](Index i) {
    const Task& task = tasks[i];
    for (Index panel = task.begin; panel < task.end; ++panel)
      task.weights->pack_panel(*task.columns, panel, panel);
  });
}

ExpertLayer::ExpertLayer(StoredExperts stored, bool quantize_activations, const Kernels& kernels)
    : stored(std::move(stored)),
      prototype(this->stored.get_prototype(), quantize_activations, kernels),
      entries(this->stored.count()),
      quantize_(quantize_activations),
      kernels_(kernels) {}

std::unique_ptr<Expert> ExpertLayer::create_expert(const ExpertColumns& expert) const {
  return std::make_unique<Expert>(expert, quantize_, kernels_);
}

void ExpertLayer::pack_all(ThreadPool& threads) {
  PackingBatch packing;
  Index bytes = 0;
  for (Index e = 0; e < stored.count(); ++e) {
    const ExpertColumns columns = stored.expert(e, nullptr);
    entries[e].packed = create_expert(columns);
    packing.add(*entries[e].packed, columns);
    bytes += entries[e].packed->bytes();
  }
  pages_ = allocate_shared_pages(bytes);
  std::byte* next = pages_.get();
  for (const CacheEntry& entry : entries) {
    entry.packed->set_memory(next);
    next += entry.packed->bytes();
  }
  packing.run(threads);
  is_pinned = true;
}

}  // namespace qmoe
