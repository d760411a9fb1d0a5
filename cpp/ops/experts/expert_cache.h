// The packed experts of all layers of a session. They are read from the weight file and packed on demand.
//
// `mutex_` guards all members. A layer holds it for its whole forward pass, including disk reads, and takes
// no other lock that a run holds. So no run evicts an expert that another is using, and none can deadlock.
//
// One lock, the turn, guards it all. A layer holds the turn from its first expert to its last, and waits only
// for the disk meanwhile. So no run can lose an expert to another, and none can deadlock.
#pragma once

#include <list>
#include <map>

#include "ops/experts/disk/prefetch_predictor.h"
#include "ops/experts/load_scope.h"
#include "ops/experts/memory/budget.h"
#include "system/fork.h"

namespace qmoe {

struct ExpertCacheLimits {
  std::optional<Index> process_bytes = {};
  std::optional<Index> expert_bytes = {};

  [[nodiscard]] bool any() const { return process_bytes || expert_bytes; }
};

// The experts that one forward pass of a layer needs.
struct ExpertDemand {
  std::span<const Index> rows;  // row count per expert
  bool ascending;               // whether the experts must be computed in ascending order
  const float* hidden;          // the layer's input
  Index tokens;
};

// A use is one forward pass of a layer that needs an expert, for any number of tokens.
struct ExpertCacheStats {
  Index uses = 0;
  Index misses = 0;
  Index bytes_read = 0;
  Index bytes_held = 0;
};

class ExpertCache {
 public:
  // The minimum budget of a cache whose largest expert has `expert_bytes` in the file.
  static Index get_min_bytes(Index expert_bytes);

  explicit ExpertCache(const ExpertCacheLimits& limits);

  // All layers are added before the first run. They live as long as the cache.
  ExpertLayer& add(StoredExperts stored, bool quantize_activations, const Kernels& kernels);
  void add_predictor(const ExpertLayer& layer, PrefetchPredictor predictor);
  void set_mapped_table_bytes(MemoryBudget::GetTableBytes get_bytes);

  // Passes each expert that has rows to `compute` once. Cached experts are computed while the others are
  // read.
  void for_each_batch(const Context& context, ExpertLayer& layer, const ExpertDemand& demand,
                      const ComputeBatch& compute);
  [[nodiscard]] bool contains_all(const ExpertLayer& layer);

  // Loads about `bytes` of the missing experts, if all of them fit. Returns whether to call it again.
  bool load_missing(ThreadPool& threads, Index bytes);
  void load_all(ThreadPool& threads);

  // Evicts experts until the process can grow by `bytes`, and keeps that reservation until the next call.
  // Returns by how much the process could grow if all experts were evicted.
  Index reserve(Index bytes);
  // Evicts experts if the process has grown.
  void enforce_budget();

  [[nodiscard]] ExpertCacheStats get_stats();

 private:
  void prefetch(const Context& context, const ExpertLayer& layer, const ExpertDemand& demand);
  void pin_if_complete(ExpertLayer& layer);
  void update_capacity();
  Index measure_capacity();
  [[nodiscard]] Index get_max_buffer_bytes() const;
  ExpertReader& get_reader();
  void stop_reader();

  const ExpertCacheLimits limits_;
  std::mutex mutex_;
  std::list<ExpertLayer> layers_;
  std::map<const ExpertLayer*, PrefetchPredictor> predictors_;
  std::map<const ExpertLayer*, ExpertLayer*> next_layers_;  // as they last ran
  const ExpertLayer* previous_layer_ = nullptr;
  SlabAllocator slabs_;
  std::optional<MemoryBudget> budget_;
  Index reserved_capacity_ = PTRDIFF_MAX;
  ExpertCacheStats stats_;
  std::optional<ExpertReader> reader_;  // destroyed before `layers_`, whose files its threads read
  ForkHandler fork_handler_;
};

}  // namespace qmoe
