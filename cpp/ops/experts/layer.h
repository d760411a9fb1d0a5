// The experts of one layer, each of which may be cached or not.
#pragma once

#include <atomic>
#include <span>

#include "ops/experts/disk/stored.h"

namespace qmoe {

// One expert in the packed layout.
struct Expert {
  Expert(const ExpertColumns& stored, bool quantize_activations, const Kernels& kernels);

  [[nodiscard]] Index bytes() const;
  // `memory` has `bytes()` bytes, and need not be zeroed.
  void set_memory(std::byte* memory);

  PackedWeights up;
  PackedWeights down;
};

// Packs experts that already have memory, all in one parallel loop.
class PackingBatch {
 public:
  void add(Expert& expert, const ExpertColumns& stored) { items_.push_back({&expert, stored}); }
  void run(ThreadPool& threads) const;

 private:
  struct Item {
    Expert* expert;
    ExpertColumns stored;
  };
  std::vector<Item> items_;
};

// The cache's state for one expert.
struct CacheEntry {
  enum class Use : uint8_t { none, pending, active };  // by the running layer

  std::unique_ptr<Expert> packed;  // null unless cached
  float frequency = 0;             // decayed fraction of recent tokens that selected it
  Use use = Use::none;
};

class ExpertLayer {
 public:
  ExpertLayer(StoredExperts stored, bool quantize_activations, const Kernels& kernels);

  // For experts that are not in a file: packs and pins all of them.
  void pack_all(ThreadPool& threads);
  [[nodiscard]] std::unique_ptr<Expert> create_expert(const ExpertColumns& expert) const;
  [[nodiscard]] const Expert& operator[](Index expert) const { return *entries[expert].packed; }

  const StoredExperts stored;
  const Expert prototype;  // has the dimensions of every expert, and no weights
  std::vector<CacheEntry> entries;
  // All experts are cached and never evicted, so the layer runs without the cache's mutex.
  std::atomic<bool> is_pinned = false;

 private:
  bool quantize_;
  const Kernels& kernels_;
  Pages pages_;
};

}  // namespace qmoe
