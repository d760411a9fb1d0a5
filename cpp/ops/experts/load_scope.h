// Loads the experts that one forward pass of a layer needs, in batches as their reads complete.
#pragma once

#include "ops/experts/disk/reader.h"
#include "ops/experts/memory/slab_allocator.h"

namespace qmoe {

// Computes a batch of experts, which stay cached until it returns.
using ComputeBatch = std::function<void(std::span<const int32_t> ready_batch)>;

// The cache's mutex is held for its whole lifetime.
class ExpertLoadScope {
 public:
  // `experts` are in ascending order. With `ascending`, the batches preserve that order.
  ExpertLoadScope(ExpertLayer& layer, std::span<const int32_t> experts, bool ascending, SlabAllocator& slabs,
                  ExpertReader& reader);
  ExpertLoadScope(const ExpertLoadScope&) = delete;
  ExpertLoadScope& operator=(const ExpertLoadScope&) = delete;
  ~ExpertLoadScope();

  // Calls `on_disk_idle` before each batch that leaves no missing expert to request.
  void run(ThreadPool& threads, const ComputeBatch& compute, const std::function<void()>& on_disk_idle);

 private:
  // Requests as many missing experts as there are buffers. Returns whether all were requested.
  bool request_missing();
  // Collects the experts that are cached or whose reads are complete. Blocks only if there is none.
  void collect_ready_batch(ThreadPool& threads);
  bool admit(int32_t expert, PackingBatch& packing);
  void set_use(std::span<const int32_t> experts, CacheEntry::Use use);

  ExpertLayer& layer_;
  bool ascending_;
  SlabAllocator& slabs_;
  ExpertReader& reader_;
  std::vector<int32_t> pending_;
  std::vector<int32_t> ready_batch_;
  std::vector<int32_t> unpacked_;  // in `ready_batch_`, with a slot that is not packed yet
};

}  // namespace qmoe
