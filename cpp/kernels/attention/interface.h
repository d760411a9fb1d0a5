// The attention kernels of one instruction set, and the pages of keys and values that they read.
//
// A query is multiplied with one page of keys at a time, and pages start at fixed positions. Nothing in its
// arithmetic depends on the other queries, so prefill and decode give the same bits.
#pragma once

#include "kernels/basics.h"

namespace qmoe {

constexpr Index kPageKeys = 64;

// No page has the type `automatic`: it stands for the type that each layer's calibration selects.
enum class CacheType : uint8_t { int8, float16, float32, automatic };

// A range of a head's channels that an int8 page stores with one scale for each token.
struct PagePart {
  Index first;  // in the head
  Index size;
  Index width;   // `size` rounded up to a multiple of kMaxLanes
  Index offset;  // in the page: kPageKeys float scales, then the codes

  [[nodiscard]] constexpr Index codes_offset() const { return offset + kPageKeys * 4; }
  [[nodiscard]] constexpr Index end() const {
    return width > 0 ? codes_offset() + kPageKeys * width : offset;
  }
};

// How a page holds one head.
//
// A float page is [token][size] keys, then the same of values. An int8 page has two parts, keys and values,
// and then its reference: see int8_encoding.h. Latent attention's keys are its values too, and are stored
// once. Its two parts are the latent and the rotary key, whose magnitudes differ.
struct PageFormat {
  CacheType type;
  Index size;
  bool latent;
  Index width;  // `size` rounded up to a multiple of kMaxLanes
  PagePart parts[2];
  Index values_offset;
  Index bytes;

  // A prepared query: `width` floats and, for int8 pages, a scale for each part and then the codes.
  [[nodiscard]] constexpr Index query_bytes() const {
    return round_up(width * (type == CacheType::int8 ? 6 : 4), kCacheLine) + kCacheLine;
  }
  // A query's running softmax: its unnormalized output, each lane's total weight, and its largest score.
  [[nodiscard]] constexpr Index total_offset() const { return width; }
  [[nodiscard]] constexpr Index maximum_offset() const { return width + kMaxLanes; }
  [[nodiscard]] constexpr Index state_floats() const { return width + 2 * kMaxLanes; }
  [[nodiscard]] constexpr Index scratch_floats() const { return 3 * kPageKeys * width; }
};

struct Page {
  const std::byte* keys;
  const std::byte* values;
};

// The key positions that one query attends to.
struct KeyRange {
  Index begin;
  Index end;
  const float* bias;  // added to each position's score; null for none
};

// Arguments for accumulating one page into the online softmax of `query_count` queries.
struct AttendArgs {
  Page page;
  Page next;    // to prefetch; it need not exist
  Index first;  // the position of the page's first key
  Index count;  // valid keys in the page
  Index query_count;
  const std::byte* queries;
  const KeyRange* key_range;
  float softcap;
  float* states;
  float* scratch;
};

struct AttentionKernels {
  // Writes a token into an int8 page. A page's tokens must arrive in order.
  void (*store_int8)(const PageFormat& format, const float* key, const float* value, Index slot,
                     std::byte* page, float* scratch);
  void (*prepare)(const PageFormat& format, const float* query, float scale, std::byte* prepared);
  void (*reset)(const PageFormat& format, float* states, Index count);
  void (*attend)(const PageFormat& format, const AttendArgs& attend);
  // Adds the running softmax over a later range of keys to `state`.
  void (*merge)(const PageFormat& format, const float* other, float* state);
  // A sink is one more score, which has no value; -infinity stands for none. Overwrites `state`.
  void (*finish)(const PageFormat& format, float* state, float sink, float* output);
};

}  // namespace qmoe
