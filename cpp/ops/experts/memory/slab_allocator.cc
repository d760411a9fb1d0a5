#include "ops/experts/memory/slab_allocator.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace qmoe {
namespace {

// In tokens. benchmarks/memory/eviction.py compares the alternatives.
constexpr float kHalfLife = 32;

// A small cache has smaller slabs, so that it can still use nearly all of its capacity.
constexpr Index kMinSlabCount = 16;

// The expert of lowest priority is evicted first. A frequency is at most 1.
float get_priority(const CacheEntry& entry) {
  using enum CacheEntry::Use;
  return entry.use == active ? INFINITY : entry.use == pending ? 2 : entry.frequency;
}

}  // namespace

void record_use(std::span<CacheEntry> layer, std::span<const Index> rows, Index tokens) {
  const float decay = std::exp2(-static_cast<float>(tokens) / kHalfLife);
  const float per_row = (1 - decay) / static_cast<float>(tokens);
  constexpr float kMinFrequency = 1e-30F;  // avoids slow subnormal arithmetic for unused experts
  for (size_t e = 0; e < layer.size(); ++e)
    layer[e].frequency = layer[e].frequency * decay + static_cast<float>(rows[e]) * per_row + kMinFrequency;
}

float SlabAllocator::Slab::get_mean_priority() const {
  float sum = 0;
  for (const CacheEntry* owner : owners) sum += get_priority(*owner);
  return sum / static_cast<float>(slots);
}

void SlabAllocator::set_capacity(Index bytes) {
  capacity_ = bytes;
  while (reserved_bytes_ > capacity_ && slabs_.size() > 1) evict(find_eviction_candidate(0));
}

std::byte* SlabAllocator::allocate(Index bytes, CacheEntry& owner) {
  for (auto slab = slabs_.rbegin(); slab != slabs_.rend(); ++slab) {
    if (slab->slot_bytes == bytes && std::ssize(slab->owners) < slab->slots) return append(*slab, owner);
  }
  const Index slots = std::max<Index>(1, std::min(kSlabBytes, capacity_ / kMinSlabCount) / bytes);
  while (!slabs_.empty() && reserved_bytes_ + slots * bytes > capacity_) {
    CacheEntry** victim = nullptr;
    std::byte* memory = nullptr;
    float min_priority = INFINITY;
    for (Slab& slab : slabs_) {
      for (Index i = 0; slab.slot_bytes == bytes && i < std::ssize(slab.owners); ++i) {
        if (get_priority(*slab.owners[i]) >= min_priority) continue;
        min_priority = get_priority(*slab.owners[i]);
        victim = &slab.owners[i];
        memory = slab.pages.get() + i * bytes;
      }
    }
    // Layers may have experts of different sizes, so memory moves to the slot size of higher priority.
    if (const auto other = find_eviction_candidate(bytes);
        other != slabs_.end() && other->get_mean_priority() < min_priority) {
      evict(other);
      continue;
    }
    if (victim != nullptr) std::exchange(*victim, &owner)->packed.reset();
    return memory;
  }
  slabs_.push_back({bytes, slots, allocate_shared_pages(slots * bytes)});
  reserved_bytes_ += slots * bytes;
  return append(slabs_.back(), owner);
}

std::byte* SlabAllocator::append(Slab& slab, CacheEntry& owner) {
  slab.owners.push_back(&owner);
  used_bytes_ += slab.slot_bytes;
  return slab.pages.get() + (std::ssize(slab.owners) - 1) * slab.slot_bytes;
}

SlabAllocator::SlabIterator SlabAllocator::find_eviction_candidate(Index excluded_slot_bytes) {
  auto candidate = slabs_.end();
  float min_priority = INFINITY;
  for (auto slab = slabs_.begin(); slab != slabs_.end(); ++slab) {
    const float mean = slab->slot_bytes == excluded_slot_bytes ? INFINITY : slab->get_mean_priority();
    if (mean >= min_priority) continue;
    min_priority = mean;
    candidate = slab;
  }
  return candidate;
}

void SlabAllocator::evict(SlabIterator slab) {
  for (CacheEntry* owner : slab->owners) owner->packed.reset();
  reserved_bytes_ -= slab->slots * slab->slot_bytes;
  used_bytes_ -= std::ssize(slab->owners) * slab->slot_bytes;
  slabs_.erase(slab);
}

}  // namespace qmoe
