// Allocates the memory of packed experts, and chooses which to evict.
//
// A slab has slots of equal size. A new expert reuses an evicted one's slot, since faulting in fresh pages
// costs as much as reading it. Memory returns to the operating system one slab at a time.
//
// It comes in slabs of equal slots. A new expert takes an old one's slot, since fresh pages cost as much as
// reading it. Memory goes back to the system a slab at a time.
#pragma once

#include <list>

#include "ops/experts/layer.h"

namespace qmoe {

class SlabAllocator {
 public:
  // The maximum size of a slab, unless one expert is larger.
  static constexpr Index kSlabBytes = Index{32} << 20;

  // Evicts slabs until they total at most `bytes`, but always keeps one.
  void set_capacity(Index bytes);
  [[nodiscard]] Index capacity() const { return capacity_; }

  // A slot for `owner`, possibly after an eviction. Null if the experts of all slots are active.
  std::byte* allocate(Index bytes, CacheEntry& owner);

  // The total size of the assigned slots, which are the resident part of the slabs.
  [[nodiscard]] Index used_bytes() const { return used_bytes_; }

 private:
  struct Slab {
    Index slot_bytes;
    Index slots;
    Pages pages;
    std::vector<CacheEntry*> owners = {};

    [[nodiscard]] float get_mean_priority() const;
  };
  using SlabIterator = std::list<Slab>::iterator;

  // The slab of lowest mean priority whose slot size is not `excluded_slot_bytes`. end() if each has an
  // active expert.
  SlabIterator find_eviction_candidate(Index excluded_slot_bytes);
  void evict(SlabIterator slab);
  std::byte* append(Slab& slab, CacheEntry& owner);

  std::list<Slab> slabs_;
  Index capacity_ = PTRDIFF_MAX;
  Index reserved_bytes_ = 0;
  Index used_bytes_ = 0;
};

// Updates the frequencies of `layer` after a pass of `tokens` tokens. `rows` is the row count per expert.
void record_use(std::span<CacheEntry> layer, std::span<const Index> rows, Index tokens);

}  // namespace qmoe
