// Grouped-query attention over a cache, in memory linear in the length.
#pragma once

#include <span>

#include "ops/attention/kv_cache.h"
#include "ops/context.h"

namespace qmoe {

// [batch * length] rows of heads, `stride` floats apart.
struct HeadRows {
  const float* data;
  Index stride;
};

// A batch entry's cached length, and its number of new tokens excluding padding.
struct Sequence {
  Index past;
  Index tokens;
};

struct Rotary {
  Index pairs = 0;  // 0: none
  bool interleaved = false;
  const float* cos = nullptr;  // [position][pairs]
  const float* sin = nullptr;
  const int64_t* positions = nullptr;  // [batch][length]
};

// [batch][kv_heads][capacity][head_size]. The past may be the present's own buffer.
struct CacheTensor {
  const float* past;
  Index past_capacity;
  float* present;
  Index capacity;
};

// What is added to the scores, [batch][heads][length][keys]. A stride of 0 shares it along that axis.
struct Bias {
  const float* data = nullptr;
  Index entry_stride = 0;
  Index head_stride = 0;
  Index token_stride = 0;
};

// The caller has checked that every position lies inside its table and its cache.
struct Attention {
  Index length;
  Index heads;
  Index kv_heads;
  Index head_size;
  float scale;
  float softcap;
  Index window;  // keys that a query attends to, its own included; 0: all
  bool causal;
  std::span<const Sequence> sequences;
  // Each sequence's first row, if they lie back to back. Empty if each is padded to `length` rows.
  std::span<const Index> first_rows = {};
  HeadRows queries;
  HeadRows keys;
  HeadRows values;
  Rotary rotary;
  // The cache is either these two tensors, or pages for each sequence.
  CacheTensor key_cache;
  CacheTensor value_cache;
  std::span<LayerCache* const> pages;
  const float* sinks;  // [heads], or null
  Bias bias;
  bool already_cached = false;  // the past is another layer's, and has the new tokens' keys and values too

  [[nodiscard]] Index get_cached_length(Sequence s) const { return s.past + (already_cached ? s.tokens : 0); }
  [[nodiscard]] Index get_row(Index entry, Index token) const {
    return (first_rows.empty() ? entry * length : first_rows[entry]) + token;
  }
  [[nodiscard]] const float* get_head(HeadRows rows, Index entry, Index token, Index head_index) const {
    return rows.data + get_row(entry, token) * rows.stride + head_index * head_size;
  }
  // A head of `rows` after RoPE, written to `scratch`; without RoPE, a pointer into `rows`.
  const float* apply_rotary(HeadRows rows, Index entry, Index token, Index head_index, float* scratch) const;
};

// Allocates the pages, if the cache is paged, for the two functions below.
void reserve_pages(const Attention& attention);
// Fills one head of the `index` page that a sequence's new tokens reach.
void append_to_page(const Kernels& kernels, const Attention& attention, Index entry, Index head, Index index);
void append_to_cache(const Context& context, const Attention& attention);

// Appends to the cache, and writes [batch][length][heads][head_size], with zeros for padding.
void attend(const Context& context, const Attention& attention, float* output);

}  // namespace qmoe
