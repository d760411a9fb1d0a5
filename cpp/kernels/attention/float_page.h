// Attention over a page of float32 or float16, as a cache tensor holds it too.
#pragma once

#include "kernels/attention/product.h"

namespace qmoe {
namespace {

struct FloatMath {
  using Total = Floats;

  template <int n>
  QMOE_INLINE static void step(Floats (&totals)[n], const Words (&lanes)[n], Words row) {
    QMOE_UNROLL
    for (int v = 0; v < n; ++v) accumulate(totals[v], as<Floats>(lanes[v]), as<Floats>(row));
  }
};

// The page's rows as [kPageKeys][width] floats: in place if they have that layout, or else converted into
// `scratch`.
inline const float* load_float_rows(const PageFormat& format, const std::byte* rows, Index count,
                                    float* scratch) {
  const bool half = format.type == CacheType::float16;
  if (!half && format.size == format.width && count == kPageKeys) return reinterpret_cast<const float*>(rows);
  const Index row_bytes = format.size * (half ? 2 : 4);
  const Index full_width = format.size / kLanes * kLanes;
  for (Index key = 0; key < count; ++key, rows += row_bytes) {
    float* const to = scratch + key * format.width;
    for (Index i = 0; i < format.width; i += kLanes) {
      const std::byte* from = rows + i * (half ? 2 : 4);
      std::byte tail[kVectorBytes];
      if (i >= full_width) {
        std::memset(tail, 0, sizeof tail);
        if (i < format.size) std::memcpy(tail, from, rows + row_bytes - from);
        from = tail;
      }
      store(to + i, half ? load_halves(from) : load<Floats>(from));
    }
  }
  std::memset(scratch + count * format.width, 0, (kPageKeys - count) * format.width * sizeof(float));
  return scratch;
}

// From [kPageKeys][width] to [width][kPageKeys], so that a lane is a key.
inline void transpose_keys(const float* from, Index width, float* to) {
  using Quad = float __attribute__((vector_size(16)));
  for (Index key = 0; key < kPageKeys; key += 4) {
    for (Index i = 0; i < width; i += 4) {
      const auto row = [&](Index r) { return load<Quad>(from + (key + r) * width + i); };
      const Quad low[2] = {__builtin_shufflevector(row(0), row(1), 0, 4, 1, 5),
                           __builtin_shufflevector(row(2), row(3), 0, 4, 1, 5)};
      const Quad high[2] = {__builtin_shufflevector(row(0), row(1), 2, 6, 3, 7),
                            __builtin_shufflevector(row(2), row(3), 2, 6, 3, 7)};
      float* const column = to + i * kPageKeys + key;
      store(column, __builtin_shufflevector(low[0], low[1], 0, 1, 4, 5));
      store(column + kPageKeys, __builtin_shufflevector(low[0], low[1], 2, 3, 6, 7));
      store(column + 2 * kPageKeys, __builtin_shufflevector(high[0], high[1], 0, 1, 4, 5));
      store(column + 3 * kPageKeys, __builtin_shufflevector(high[0], high[1], 2, 3, 6, 7));
    }
  }
}

QMOE_INLINE const std::byte* as_bytes(const void* data) { return static_cast<const std::byte*>(data); }

template <int kRows>
void attend_float_tile(const PageFormat& format, const AttendArgs& a, Index first_query, const float* keys,
                       const float* values, Page prefetch) {
  const Index width = format.width;
  const Index state_floats = format.state_floats();
  const std::byte* const queries = a.queries + first_query * format.query_bytes();
  PageRow scores[kRows];
  for_each_panel(kPageKeys, [&]<int kVectors>(Index lane, std::integral_constant<int, kVectors>) {
    multiply_tile<FloatMath, kRows, kVectors>(
        {queries, format.query_bytes(), as_bytes(keys + lane), kPageKeys * 4, width}, prefetch.keys,
        [](int, int) { return Floats{}; },
        [&](int r, int v, Floats total) { scores[r][lane / kLanes + v] = total; });
  });
  float rescales[kRows];
  update_softmax<false>(format, a, first_query, kRows, scores, rescales);
  for_each_panel(width, [&]<int kVectors>(Index lane, std::integral_constant<int, kVectors>) {
    float* const outputs = a.states + first_query * state_floats + lane;
    multiply_tile<FloatMath, kRows, kVectors>(
        {as_bytes(scores), sizeof(PageRow), as_bytes(values + lane), width * 4, a.count}, prefetch.values,
        [&](int r, int v) { return load<Floats>(outputs + r * state_floats + v * kLanes) * rescales[r]; },
        [&](int r, int v, Floats total) { store(outputs + r * state_floats + v * kLanes, total); });
  });
}

inline void attend_floats(const PageFormat& format, const AttendArgs& a) {
  const Index floats = kPageKeys * format.width;
  const float* const rows = load_float_rows(format, a.page.keys, a.count, a.scratch);
  float* const keys = a.scratch + floats;
  transpose_keys(rows, format.width, keys);
  const float* const values =
      format.latent ? rows : load_float_rows(format, a.page.values, a.count, a.scratch + 2 * floats);
  for_each_query_tile(a, [&](Index first, auto tile_rows, Page prefetch) {
    attend_float_tile<tile_rows>(format, a, first, keys, values, prefetch);
  });
}

}  // namespace
}  // namespace qmoe
