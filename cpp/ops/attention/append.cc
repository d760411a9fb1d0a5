// Appends the new tokens' keys and values to the cache.
#include <algorithm>

#include "kernels/half.h"
#include "ops/attention/attention.h"

namespace qmoe {
namespace {

// Below this many values, waking another thread takes longer than storing them.
constexpr Index kMinParallelValues = 16384;

void append_to_tensors(const Attention& a, Index slot) {
  const Index size = a.head_size;
  const Index entry = slot / a.kv_heads;
  const Index head = slot % a.kv_heads;
  const Index past = a.get_cached_length(a.sequences[entry]);
  const Index tokens = a.already_cached ? 0 : a.sequences[entry].tokens;
  const auto get_rows = [&](const CacheTensor& cache) {
    return cache.present + slot * cache.capacity * size;
  };
  for (const CacheTensor& cache : {a.key_cache, a.value_cache}) {
    if (cache.past == cache.present) continue;
    std::copy_n(cache.past + slot * cache.past_capacity * size, past * size, get_rows(cache));
    std::fill(get_rows(cache) + (past + tokens) * size, get_rows(cache) + cache.capacity * size, 0.0F);
  }
  for (Index t = 0; t < tokens; ++t) {
    float* const to = get_rows(a.key_cache) + (past + t) * size;
    if (const float* const key = a.apply_rotary(a.keys, entry, t, head, to); key != to)
      std::copy_n(key, size, to);
    std::copy_n(a.get_head(a.values, entry, t, head), size, get_rows(a.value_cache) + (past + t) * size);
  }
}

void store_floats(const PageFormat& format, const float* row, Index slot, std::byte* rows) {
  if (format.type == CacheType::float32) {
    std::copy_n(row, format.size, reinterpret_cast<float*>(rows) + slot * format.size);
  } else {
    std::transform(row, row + format.size, reinterpret_cast<uint16_t*>(rows) + slot * format.size, to_half);
  }
}

}  // namespace

const float* Attention::apply_rotary(HeadRows rows, Index entry, Index token, Index head_index,
                                     float* scratch) const {
  const float* const from = get_head(rows, entry, token, head_index);
  const Index pairs = rotary.pairs;
  if (pairs == 0) return from;
  std::copy(from + 2 * pairs, from + head_size, scratch + 2 * pairs);
  const Index position = rotary.positions[get_row(entry, token)];
  const float* const cos = rotary.cos + position * pairs;
  const float* const sin = rotary.sin + position * pairs;
  const auto rotate_pair = [&](Index i, Index first, Index second) {
    const float x = from[first];
    const float y = from[second];
    scratch[first] = x * cos[i] - y * sin[i];
    scratch[second] = y * cos[i] + x * sin[i];
  };
  if (rotary.interleaved) {
    for (Index i = 0; i < pairs; ++i) rotate_pair(i, 2 * i, 2 * i + 1);
  } else {
    for (Index i = 0; i < pairs; ++i) rotate_pair(i, i, pairs + i);
  }
  return scratch;
}

void reserve_pages(const Attention& a) {
  for (size_t entry = 0; entry < a.pages.size(); ++entry)
    a.pages[entry]->prepare_append(a.sequences[entry].past, a.sequences[entry].tokens);
}

void append_to_page(const Kernels& kernels, const Attention& a, Index entry, Index head, Index index) {
  thread_local ScratchBuffer scratch;
  const LayerCache& cache = *a.pages[entry];
  const PageFormat& format = cache.format();
  const Sequence s = a.sequences[entry];
  const Index page = s.past / kPageKeys + index;
  auto* const rotated = scratch.allocate<float>(4 * format.width);
  float* const scaled_value = rotated + 3 * format.width;
  const ChannelScales& scales = cache.get_scales(head);
  const Index end = std::min(s.past + s.tokens, (page + 1) * kPageKeys);
  for (Index position = std::max(s.past, page * kPageKeys); position < end; ++position) {
    const Index t = position - s.past;
    const float* const key =
        scale_channels(a.apply_rotary(a.keys, entry, t, head, rotated), scales.key, rotated);
    const float* const value =
        scale_channels(a.get_head(a.values, entry, t, head), scales.value, scaled_value);
    std::byte* const to = cache.page(page, head);
    if (format.type == CacheType::int8) {
      kernels.attention.store_int8(format, key, value, position % kPageKeys, to, rotated + format.width);
      continue;
    }
    store_floats(format, key, position % kPageKeys, to);
    if (!format.latent) store_floats(format, value, position % kPageKeys, to + format.values_offset);
  }
}

void append_to_cache(const Context& context, const Attention& a) {
  const Index slots = std::ssize(a.sequences) * a.kv_heads;
  const auto run_parallel = [&](Index count, Index tokens_per_task, const auto& task) {
    context.pool.for_each_range(count, ceil_div(kMinParallelValues, 2 * a.head_size * tokens_per_task),
                                [&](Index begin, Index end) {
                                  for (Index i = begin; i < end; ++i) task(i);
                                });
  };
  if (a.pages.empty()) {
    const bool in_place = a.key_cache.past == a.key_cache.present;
    return run_parallel(slots, in_place ? a.length : a.key_cache.capacity,
                        [&](Index slot) { append_to_tensors(a, slot); });
  }
  std::vector<std::pair<Index, Index>> pages;  // (entry, nth) of each page that a new token reaches
  for (Index entry = 0; entry < std::ssize(a.sequences); ++entry) {
    const Sequence s = a.sequences[entry];
    for (Index index = 0; index < ceil_div(s.past % kPageKeys + s.tokens, kPageKeys); ++index)
      pages.emplace_back(entry, index);
  }
  run_parallel(std::ssize(pages) * a.kv_heads, std::min(a.length, kPageKeys), [&](Index i) {
    const auto [entry, index] = pages[i / a.kv_heads];
    append_to_page(context.kernels, a, entry, i % a.kv_heads, index);
  });
}

}  // namespace qmoe
