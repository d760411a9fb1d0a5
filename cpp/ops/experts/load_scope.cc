#include "ops/experts/load_scope.h"

#include <algorithm>

namespace qmoe {

using enum CacheEntry::Use;

ExpertLoadScope::ExpertLoadScope(ExpertLayer& layer, std::span<const int32_t> experts, bool ascending,
                                 SlabAllocator& slabs, ExpertReader& reader)
    : layer_(layer),
      ascending_(ascending),
      slabs_(slabs),
      reader_(reader),
      pending_(experts.begin(), experts.end()) {
  // Releases the buffers of mispredicted experts. With `ascending` it releases all prefetches, which could
  // otherwise leave no buffer for the first expert.
  reader_.release([&](const StoredExperts& stored, Index expert) {
    return ascending || &stored != &layer.stored || !std::ranges::binary_search(experts, expert) ||
           layer.entries[expert].packed;
  });
  if (!ascending) {
    const auto is_cached = [&](int32_t expert) { return layer.entries[expert].packed != nullptr; };
    const auto missing = std::ranges::stable_partition(pending_, is_cached);
    std::ranges::stable_partition(missing, [&](int32_t e) { return reader.was_requested(layer.stored, e); });
  }
  set_use(pending_, pending);
}

ExpertLoadScope::~ExpertLoadScope() {
  for (const int32_t expert : unpacked_) layer_.entries[expert].packed.reset();
  set_use(ready_batch_, none);
  set_use(pending_, none);
  reader_.release([&](const StoredExperts& stored, Index) { return &stored == &layer_.stored; });
}

void ExpertLoadScope::run(ThreadPool& threads, const ComputeBatch& compute,
                          const std::function<void()>& on_disk_idle) {
  if (request_missing()) on_disk_idle();
  while (!pending_.empty()) {
    collect_ready_batch(threads);
    if (request_missing()) on_disk_idle();
    compute(ready_batch_);
  }
}

bool ExpertLoadScope::request_missing() {
  return std::ranges::all_of(pending_, [&](int32_t expert) {
    return layer_.entries[expert].packed || reader_.request(layer_.stored, expert);
  });
}

void ExpertLoadScope::collect_ready_batch(ThreadPool& threads) {
  set_use(ready_batch_, none);
  ready_batch_.clear();
  PackingBatch packing;
  for (const int32_t expert : pending_) {
    if (!layer_.entries[expert].packed) {
      const bool ready = ready_batch_.empty() || reader_.is_complete(layer_.stored, expert);
      if (!ready && !ascending_) continue;
      if (!ready || !admit(expert, packing)) break;
    }
    layer_.entries[expert].use = active;
    ready_batch_.push_back(expert);
  }
  std::erase_if(pending_, [&](int32_t expert) { return layer_.entries[expert].use == active; });
  packing.run(threads);
  unpacked_.clear();
  reader_.release([&](const StoredExperts& stored, Index expert) {
    return &stored == &layer_.stored && layer_.entries[expert].use == active;
  });
}

// The first expert of a batch always gets a slot, since no other is active.
bool ExpertLoadScope::admit(int32_t expert, PackingBatch& packing) {
  const ExpertColumns columns = layer_.stored.expert(expert, reader_.wait(layer_.stored, expert));
  std::unique_ptr<Expert> packed = layer_.create_expert(columns);
  CacheEntry& entry = layer_.entries[expert];
  std::byte* const slot = slabs_.allocate(packed->bytes(), entry);
  if (slot == nullptr) return false;
  packed->set_memory(slot);
  packing.add(*packed, columns);
  unpacked_.push_back(expert);
  entry.packed = std::move(packed);
  return true;
}

void ExpertLoadScope::set_use(std::span<const int32_t> experts, CacheEntry::Use use) {
  for (const int32_t expert : experts) layer_.entries[expert].use = use;
}

}  // namespace qmoe
