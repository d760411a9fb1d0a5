// The GEMM. For small m it streams the weights from memory. For larger m it loads a k-block of a panel into
// the cache once, and every row tile reuses it.
#pragma once

#include "kernels/gemm/tile.h"

namespace qmoe {
namespace {

// Zen 3 reads memory about 10% faster with several sequential streams. Streams alternate after each group, so
// large groups are faster with fewer streams.
QMOE_INLINE Index get_stream_count(const PanelLayout& layout) {
  return min(kMaxStreams, Index{layout.group_bytes <= 12 * kPanelRowBytes ? 4 : 2});
}

// Prefetch distance summed over all streams: about the capacity of a core's miss queue. More is slower.
constexpr Index kPrefetchBytes = 20 * kPanelRowBytes;

// The operands of one row tile for a range of groups.
struct TileArgs {
  const std::byte* const* rows;
  Index row_offset;
  const std::byte* weights;
  PanelLayout layout;
  float* sums;
  const std::byte* next;  // prefetch address
};

// Whether a tile has enough registers to keep its sums for a whole k-block.
template <class Kernel>
constexpr bool kKeepsSumsInRegisters = Kernel::kInteger && kRegisterSumVectors > 0;

// Whether row tiles share a k-block in packed form. Bit-split formats are too slow to unpack per tile.
template <class Kernel>
constexpr bool kStaysPacked = kKeepsSumsInRegisters<Kernel> && Kernel::kWords == 1;

// If `kUnroll`, the most common layout is passed as a compile-time constant.
template <bool kUnroll, bool kHalfScales, class Body>
QMOE_INLINE void dispatch_layout(const PanelLayout& layout, const Body& body) {
  if constexpr (kUnroll && kSpecializesLayout) {
    if (layout.group == 32 && layout.half_scales == kHalfScales && !layout.zero_points)
      return body(PanelLayout{32, layout.groups, layout.group_bytes, kHalfScales, false});
  }
  body(layout);
}

// Multiplies `panels` packed panels in an interleaved order. They are `panel_stride` panels apart.
template <class Kernel, int kRows>
[[gnu::noinline]] void stream_panels(const TileArgs args, Index panels, Index panel_stride) {
  const std::byte* rows[kRows];
  QMOE_UNROLL
  for (int r = 0; r < kRows; ++r) rows[r] = args.rows[r];
  // A memory-bound stream is not unrolled, because unrolling issues its prefetches in bursts.
  constexpr bool kUnroll = !kKeepsSumsInRegisters<Kernel> && Kernel::kInteger && Kernel::kBits < 8;
  dispatch_layout<kUnroll, true>(args.layout, [&](const PanelLayout layout) __attribute__((always_inline)) {
    const Index group_bytes =
        get_header_bytes<Kernel>(layout) + layout.group * Kernel::kBits / 32 * kPanelRowBytes;
    const Index panel_bytes = layout.groups * group_bytes;
    const Index prefetch_distance = kPrefetchBytes / panels;
    for (Index offset = 0, row_offset = 0; offset < panel_bytes;
         offset += group_bytes, row_offset += get_row_group_bytes<Kernel>(layout.group)) {
      const std::byte* group = args.weights + offset;
      const bool is_near_end = offset + prefetch_distance + group_bytes / 2 > panel_bytes;
      const Index prefetch_offset =
          is_near_end ? args.next - args.weights - panel_bytes + prefetch_distance : prefetch_distance;
      for (Index p = 0; p < panels; ++p, group += panel_stride * panel_bytes) {
        make_wide_tile<Kernel>(rows, args.sums + p * panel_stride * kPanelColumns)
            .multiply(row_offset, group, layout, [&](const std::byte* row) __attribute__((always_inline)) {
              prefetch_row(row + prefetch_offset);
            });
      }
    }
  });
}

// Multiplies a k-block once per kRegisterSumVectors of the panel, with the sums in registers. Storing them
// after every group would cost 12% of the speed, and unpacking uses ports that the multiplications leave
// idle.
template <class Kernel, int kRows>
[[gnu::noinline]] void multiply_with_register_sums(const TileArgs args, Index prefetch_bytes) {
  const std::byte* rows[kRows];
  QMOE_UNROLL
  for (int r = 0; r < kRows; ++r) rows[r] = args.rows[r];
  dispatch_layout<true, kStaysPacked<Kernel>>(
      args.layout, [&](const PanelLayout layout) __attribute__((always_inline)) {
        const std::byte* prefetch_address = args.next;
        const std::byte* const end = args.weights + layout.groups * layout.group_bytes;
        // With two tiles or more, this is at most one cache line.
        const Index prefetch_step =
            prefetch_bytes * kRegisterSumVectors / kTileVectors / (layout.group * Kernel::kBits / 32 + 1) + 1;
        const auto prefetch = [&](const std::byte*) __attribute__((always_inline)) {
          prefetch_l2(prefetch_address += prefetch_step, 1);
        };
        for (Index first = 0; first < kTileVectors; first += kRegisterSumVectors) {
          Floats sums[kRows][kRegisterSumVectors];
          QMOE_UNROLL
          for (int r = 0; r < kRows; ++r) {
            QMOE_UNROLL
            for (int v = 0; v < kRegisterSumVectors; ++v)
              sums[r][v] = load<Floats>(args.sums + r * kSumStride + (first + v) * kLanes);
          }
          const Tile<Kernel, kRows, kRegisterSumVectors, kRegisterSumVectors> tile{rows, sums, first};
          Index row_offset = args.row_offset;
          for (const std::byte* group = args.weights; group != end; group += layout.group_bytes) {
            tile.multiply(row_offset, group, layout, prefetch);
            row_offset += get_row_group_bytes<Kernel>(layout.group);
          }
          QMOE_UNROLL
          for (int r = 0; r < kRows; ++r) {
            QMOE_UNROLL
            for (int v = 0; v < kRegisterSumVectors; ++v)
              store(args.sums + r * kSumStride + (first + v) * kLanes, sums[r][v]);
          }
        }
      });
}

// Multiplies an expanded k-block, and prefetches `prefetch_bytes` per group.
template <class Kernel, int kRows>
[[gnu::noinline]] void multiply_expanded(const TileArgs args, Index prefetch_bytes) {
  const std::byte* rows[kRows];
  QMOE_UNROLL
  for (int r = 0; r < kRows; ++r) rows[r] = args.rows[r];
  dispatch_layout<Kernel::kKPerLane == 4, false>(args.layout, [&](PanelLayout layout) __attribute__((
                                                                  always_inline)) {
    layout.half_scales = false;
    const std::byte* prefetch_address = args.next;
    const std::byte* const end = args.weights + layout.groups * layout.group_bytes;
    Index row_offset = args.row_offset;
    for (const std::byte* group = args.weights; group != end; group += layout.group_bytes) {
      prefetch_l2(prefetch_address, prefetch_bytes);
      prefetch_address += prefetch_bytes;
      make_wide_tile<Kernel>(rows, args.sums).multiply(row_offset, group, layout, [](const std::byte*) {});
      row_offset += get_row_group_bytes<Kernel>(layout.group);
    }
  });
}

// Splits m into tiles whose heights differ by at most 1, which is faster than one short remainder tile.
struct RowTiles {
  explicit RowTiles(Index rows)
      : count((rows + kTileRows - 1) / kTileRows), height(rows / count), taller_count(rows % count) {}

  template <class Body>
  QMOE_INLINE void for_each(TileArgs& args, const Body& body) const {
    for (Index t = 0; t < count; ++t) {
      const Index rows = height + (t < taller_count ? 1 : 0);
      dispatch_row_count(rows, body);
      args.rows += rows;
      args.sums += rows * kSumStride;
    }
  }

  Index count;
  Index height;
  Index taller_count;
};

// The layout in which row tiles read a k-block of `groups` groups. Float operands form a single group.
template <class Kernel>
QMOE_INLINE PanelLayout get_k_block_layout(const PanelLayout& packed, Index groups) {
  if (kStaysPacked<Kernel>)
    return {packed.group, groups, packed.group_bytes, packed.half_scales, packed.zero_points};
  const Index operand_bytes = packed.group / Kernel::kKPerLane * kPanelRowBytes;
  if (!Kernel::kInteger) return {groups * packed.group, 1, groups * operand_bytes, false, false};
  PanelLayout layout{packed.group, groups, operand_bytes, false, packed.zero_points};
  layout.group_bytes += get_header_bytes<Kernel>(layout);
  return layout;
}

// The first tile of a k-block has fewer rows, which leaves registers for unpacking the weights.
constexpr int kExpandingRows = 4;

// Multiplies a packed k-block, and stores its unpacked operands at `destination` for the other tiles. The
// stores overlap with the arithmetic. Integer operands keep a header, with fp32 scales.
template <class Kernel>
[[gnu::noinline]] void multiply_and_expand(const TileArgs args, Index prefetch_bytes,
                                           std::byte* destination) {
  const std::byte* rows[kExpandingRows];
  QMOE_UNROLL
  for (int r = 0; r < kExpandingRows; ++r) rows[r] = args.rows[r];
  dispatch_layout<Kernel::kKPerLane == 4, true>(
      args.layout, [&](const PanelLayout layout) __attribute__((always_inline)) {
        const std::byte* prefetch_address = args.next;
        const std::byte* const end = args.weights + layout.groups * layout.group_bytes;
        Index row_offset = args.row_offset;
        for (const std::byte* group = args.weights; group != end; group += layout.group_bytes) {
          prefetch_l2(prefetch_address, prefetch_bytes);
          prefetch_address += prefetch_bytes;
          if constexpr (Kernel::kInteger) {
            QMOE_UNROLL
            for (int v = 0; v < kTileVectors; ++v, destination += kVectorBytes)
              store(destination, load_scales(group, layout.half_scales, v));
            if (layout.zero_points) {
              std::memcpy(destination, group + get_scale_bytes(layout.half_scales), kPanelRowBytes / 2);
              destination += kPanelRowBytes / 2;
            }
          }
          make_wide_tile<Kernel>(rows, args.sums)
              .multiply(row_offset, group, layout, [](const std::byte*) {}, destination);
          destination += layout.group / Kernel::kKPerLane * kPanelRowBytes;
          row_offset += get_row_group_bytes<Kernel>(layout.group);
        }
      });
}

template <class Kernel>
void multiply_streamed(const GemmArgs& gemm) {
  const RowTiles tiles(gemm.row_count);
  const Index panel_bytes = gemm.layout.groups * gemm.layout.group_bytes;
  // Each stream is one contiguous range, which the hardware prefetcher detects.
  const Index streams = get_stream_count(gemm.layout);
  const Index panel_stride = (gemm.panel_count + streams - 1) / streams;
  for (Index first = 0; first < panel_stride; ++first) {
    const Index panels = (gemm.panel_count - first + panel_stride - 1) / panel_stride;
    const std::byte* const weights = gemm.panels + first * panel_bytes;
    const std::byte* const next = first + 1 < panel_stride ? weights + panel_bytes : gemm.next;
    TileArgs args{gemm.rows, 0, weights, gemm.layout, gemm.sums + first * kPanelColumns, next};
    tiles.for_each(args, [&](auto rows) { stream_panels<Kernel, rows>(args, panels, panel_stride); });
  }
}

// The number of rows before those of `RowTiles`.
template <class Kernel>
constexpr Index kLeadingRows = kStaysPacked<Kernel> ? 0 : kExpandingRows;

// The tiles of one k-block divide the prefetching of the next among them.
template <class Kernel>
void multiply_k_block(const GemmArgs& gemm, const RowTiles& tiles, Index panel, Index first, Index groups,
                      const std::byte* next) {
  PanelLayout packed = gemm.layout;
  const std::byte* const weights = gemm.panels + (panel * packed.groups + first) * packed.group_bytes;
  packed.groups = groups;
  const PanelLayout layout = get_k_block_layout<Kernel>(packed, groups);
  const Index prefetch_share = groups * packed.group_bytes / (tiles.count + (kStaysPacked<Kernel> ? 0 : 1));
  const Index prefetch_bytes = prefetch_share / layout.groups + 1;
  TileArgs args{gemm.rows,
                first * get_row_group_bytes<Kernel>(packed.group),
                weights,
                packed,
                gemm.sums + panel * kPanelColumns,
                next};
  if constexpr (!kStaysPacked<Kernel>) {
    multiply_and_expand<Kernel>(args, prefetch_share / groups + 1, gemm.expanded);
    args = {args.rows + kExpandingRows,
            args.row_offset,
            gemm.expanded,
            layout,
            args.sums + kExpandingRows * kSumStride,
            next + prefetch_share};
  }
  tiles.for_each(args, [&](auto rows) {
    // The next tile's rows may still be in the cache of the core that wrote them.
    const Index done = args.rows - gemm.rows + rows;
    for (Index r = done; panel == 0 && r < min(done + kTileRows, gemm.row_count); ++r)
      prefetch_l2(gemm.rows[r] + args.row_offset, groups * get_row_group_bytes<Kernel>(packed.group));
    if constexpr (kStaysPacked<Kernel>) {
      multiply_with_register_sums<Kernel, rows>(args, prefetch_bytes);
    } else if constexpr (kKeepsSumsInRegisters<Kernel>) {
      multiply_with_register_sums<typename Kernel::Expanded, rows>(args, prefetch_bytes);
    } else {
      multiply_expanded<typename Kernel::Expanded, rows>(args, prefetch_bytes);
    }
    args.next += prefetch_bytes * layout.groups;
  });
}

// With few tiles the GEMM is memory-bound, and reads the weights in memory order. With more, it processes the
// same k-block of every panel, so that the activations of that k-block stay in the cache.
template <class Kernel>
void multiply_blocked(const GemmArgs& gemm) {
  const RowTiles tiles(gemm.row_count - kLeadingRows<Kernel>);
  const PanelLayout& packed = gemm.layout;
  const Index max_groups =
      max(Index{1}, gemm.expand_bytes / get_k_block_layout<Kernel>(packed, 1).group_bytes);
  const Index k_block_count = (packed.groups + max_groups - 1) / max_groups;
  const Index groups_per_block = (packed.groups + k_block_count - 1) / k_block_count;
  const bool is_memory_order = gemm.row_count <= 4 * kTileRows;
  Index panel = 0;
  Index first = 0;
  for (Index step = 1; step <= k_block_count * gemm.panel_count; ++step) {
    const Index next_panel = is_memory_order ? step / k_block_count : step % gemm.panel_count;
    const Index next_first =
        (is_memory_order ? step % k_block_count : step / gemm.panel_count) * groups_per_block;
    const std::byte* const next =
        step < k_block_count * gemm.panel_count
            ? gemm.panels + (next_panel * packed.groups + next_first) * packed.group_bytes
            : gemm.next;
    multiply_k_block<Kernel>(gemm, tiles, panel, first, min(groups_per_block, packed.groups - first), next);
    panel = next_panel;
    first = next_first;
  }
}

template <class Kernel>
void multiply(const GemmArgs& gemm) {
  gemm.expand_bytes == 0 || gemm.row_count <= kLeadingRows<Kernel> ? multiply_streamed<Kernel>(gemm)
                                                                   : multiply_blocked<Kernel>(gemm);
}

template <class Kernel>
void prepare(const float* values, Index count, Index group, std::byte* row) {
  if constexpr (Kernel::kInteger) {
    for (Index i = 0; i < count; i += group, row += get_row_group_bytes<Kernel>(group)) {
      std::byte* const codes = row + sizeof(GroupHeader);
      store(row,
            group == 32 ? Kernel::encode(values + i, 32, codes) : Kernel::encode(values + i, group, codes));
    }
  } else {
    std::memcpy(row, values, count * sizeof(float));
    std::memset(row + count * sizeof(float), 0, (group - 1 - (count + group - 1) % group) * sizeof(float));
  }
}

template <class Kernel>
constexpr GemmMicrokernel make_microkernel() {
  // Expanding costs about as much as unpacking in three integer tiles or one float tile. Bit-split formats
  // take twice as long to unpack.
  const Index direct_rows =
      kKeepsSumsInRegisters<Kernel> || Kernel::kWords > 1 ? kTileRows : 4 * Kernel::kKPerLane + 2;
  return {Kernel::kKPerLane, Kernel::kGroupLimit, direct_rows, prepare<Kernel>, multiply<Kernel>};
}

// NarrowDot multiplies levels of up to 6 bits, and WideDot those of 8.
template <class NarrowDot, class WideDot>
constexpr GemmMicrokernels kGemmMicrokernels = {
    .quantized = {make_microkernel<IntegerMicrokernel<WeightFormat::int4, NarrowDot>>(),
                  make_microkernel<IntegerMicrokernel<WeightFormat::int8, WideDot>>(),
                  make_microkernel<IntegerMicrokernel<WeightFormat::fp4, NarrowDot>>(),
                  make_microkernel<IntegerMicrokernel<WeightFormat::int5, NarrowDot>>(),
                  make_microkernel<IntegerMicrokernel<WeightFormat::int6, NarrowDot>>()},
    .exact = {make_microkernel<DequantizingMicrokernel<WeightFormat::int4>>(),
              make_microkernel<DequantizingMicrokernel<WeightFormat::int8>>(),
              make_microkernel<DequantizingMicrokernel<WeightFormat::fp4>>(),
              {},
              {},
              make_microkernel<FloatMicrokernel<WeightFormat::bfloat16>>(),
              make_microkernel<FloatMicrokernel<WeightFormat::float16>>(),
              make_microkernel<FloatMicrokernel<WeightFormat::float32>>()},
};

}  // namespace
}  // namespace qmoe
