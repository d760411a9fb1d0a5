// The register tile that both of attention's products use. A row is a query. A lane is a key in the
// first product, and one of a head's values in the second.
#pragma once

#include "kernels/attention/softmax.h"
#include "kernels/gemm/tile.h"

namespace qmoe {
namespace {

// Each step multiplies one 32-bit word of every lane.
struct TileOperands {
  const std::byte* rows;
  Index row_stride;
  const std::byte* lanes;
  Index step_stride;
  Index steps;
};

template <int kVectors>
QMOE_INLINE void read_step(const std::byte* lanes, const std::byte*& prefetch, Words (&operands)[kVectors]) {
  QMOE_UNROLL
  for (Index line = 0; line < kVectors * kVectorBytes; line += kCacheLine)
    __builtin_prefetch(prefetch + line);
  prefetch += kVectors * kVectorBytes;
  QMOE_UNROLL
  for (int v = 0; v < kVectors; ++v) operands[v] = load<Words>(lanes + v * kVectorBytes);
}

// `Math` gives Total and step.
// `prefetch` advances through the next page at the rate at which the tile reads this one.
// A total comes from start(row, vector), and goes to finish(row, vector, total).
template <class Math, int kRows, int kVectors, class Start, class Finish>
QMOE_INLINE void multiply_tile(const TileOperands& in, const std::byte*& prefetch, const Start& start,
                               const Finish& finish) {
  const std::byte* rows[kRows];
  typename Math::Total totals[kRows][kVectors];
  QMOE_UNROLL
  for (int r = 0; r < kRows; ++r) {
    rows[r] = in.rows + r * in.row_stride;
    QMOE_UNROLL
    for (int v = 0; v < kVectors; ++v) totals[r][v] = start(r, v);
  }
  const std::byte* lanes = in.lanes;
  Index offset = 0;
  do {
    Words operands[kVectors];
    read_step(lanes, prefetch, operands);
    QMOE_UNROLL
    for (int r = 0; r < kRows; ++r) Math::step(totals[r], operands, splat(load<uint32_t>(rows[r] + offset)));
    lanes += in.step_stride;
    offset += 4;
  } while (offset != in.steps * 4);
  QMOE_UNROLL
  for (int r = 0; r < kRows; ++r) {
    QMOE_UNROLL
    for (int v = 0; v < kVectors; ++v) finish(r, v, totals[r][v]);
  }
}

// Covers `width` lanes, a multiple of kMaxLanes, with body(first lane, vectors as a constant).
template <int kVectors = kTileVectors, class Body>
QMOE_INLINE void for_each_panel(Index width, const Body& body, Index first = 0) {
  for (; first + kVectors * kLanes <= width; first += kVectors * kLanes)
    body(first, std::integral_constant<int, kVectors>{});
  if constexpr (kVectors * kLanes > kMaxLanes) for_each_panel<kVectors / 2>(width, body, first);
}

// Calls body(first query, rows as a constant) for each tile of the queries that overlaps the page. The first
// prefetches the next page, and the others the current one, which is already cached.
template <class Body>
QMOE_INLINE void for_each_query_tile(const AttendArgs& a, const Body& body) {
  Page prefetch = a.next;
  // Even tiles: 4 + 4 queries reuse each operand better than 6 + 2.
  const Index max_count = ceil_div(a.query_count, ceil_div(a.query_count, kTileRows));
  for (Index first = 0; first < a.query_count; first += max_count) {
    const Index count = min(max_count, a.query_count - first);
    if (!overlaps_page(a, first, count)) continue;
    dispatch_row_count(count, [&](auto rows) { body(first, rows, prefetch); });
    prefetch = a.page;
  }
}

}  // namespace
}  // namespace qmoe
