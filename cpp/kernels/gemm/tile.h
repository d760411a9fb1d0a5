// The register tile: a few rows times one group of one panel.
// The instruction set defines kTileRows, kTileVectors and kRegisterSumVectors.
#pragma once

#include "kernels/gemm/microkernels.h"

namespace qmoe {
namespace {

constexpr Index kPanelColumns = kTileVectors * kLanes;
constexpr Index kPanelRowBytes = kTileVectors * kVectorBytes;

QMOE_INLINE Floats load_scales(const std::byte* group, bool half, Index vector) {
  return half ? load_halves(group + vector * kVectorBytes / 2) : load<Floats>(group + vector * kVectorBytes);
}

QMOE_INLINE Index get_scale_bytes(bool half) { return half ? kPanelRowBytes / 2 : kPanelRowBytes; }

template <class Kernel>
QMOE_INLINE Index get_header_bytes(const PanelLayout& layout) {
  if (!Kernel::kScaled) return 0;
  return get_scale_bytes(layout.half_scales) + (layout.zero_points ? kPanelRowBytes / 2 : 0);
}

template <class Kernel>
QMOE_INLINE Index get_row_group_bytes(Index group) {
  return Kernel::kHeaderBytes + group * 4 / Kernel::kKPerLane;
}

QMOE_INLINE void prefetch_row(const std::byte* row) {
  QMOE_UNROLL
  for (Index line = 0; line < kPanelRowBytes; line += kCacheLine) __builtin_prefetch(row + line);
}

// An integer total starts with its zero level cancelled, so its offset is only that of a zero point.
template <class Kernel>
QMOE_INLINE Scales read_scales(const std::byte* group, const PanelLayout& layout, Index vector) {
  if (!Kernel::kScaled) return {splat(1.0F), splat(0.0F)};
  const Floats scale = load_scales(group, layout.half_scales, vector);
  const Floats shift =
      layout.zero_points ? load_scales(group + get_scale_bytes(layout.half_scales), true, vector) : Floats{};
  return {scale, scale * (Kernel::kInteger ? shift : shift - Kernel::kZeroLevel)};
}

// kRows rows times kVectors of a panel's vectors, from index `first`. Rows of `sums` are kStride vectors
// apart.
template <class Kernel, int kRows, int kVectors, Index kStride>
struct Tile {
  const std::byte* const (&rows)[kRows];
  Floats (*sums)[kStride];
  Index first;

  // The group starts at `row_offset` in each row. `prefetch` is called for the header and for each row of
  // weights, which interleaves the prefetches with the arithmetic: a burst would stall. The unpacked operands
  // are also stored at `copy`, unless it is nullptr.
  template <class Prefetch, class Copy = std::nullptr_t>
  QMOE_INLINE void multiply(Index row_offset, const std::byte* group, const PanelLayout& layout,
                            const Prefetch& prefetch, Copy copy = nullptr) const {
    typename Kernel::Total totals[kRows][kVectors];
    QMOE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      QMOE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if constexpr (Kernel::kInteger) {
          totals[r][v] = splat(load<uint32_t>(rows[r] + row_offset + offsetof(GroupHeader, start)));
        } else {
          totals[r][v] = sums[r][v];
        }
      }
    }
    Scales scales[kVectors] = {};
    if constexpr (!Kernel::kInteger) {
      QMOE_UNROLL
      for (int v = 0; v < kVectors; ++v) scales[v] = read_scales<Kernel>(group, layout, first + v);
    }

    const std::byte* weights = group + get_header_bytes<Kernel>(layout) + first * kVectorBytes;
    const Index end = row_offset + get_row_group_bytes<Kernel>(layout.group);
    Index codes = row_offset + Kernel::kHeaderBytes;
    if (Kernel::kScaled) prefetch(group);
    const auto multiply_unit = [&]() __attribute__((always_inline)) {
      QMOE_UNROLL
      for (int part = 0; part < Kernel::kParts; ++part) {
        if (part < Kernel::kWords) prefetch(weights + part * kPanelRowBytes);
        Words operands[kVectors];
        QMOE_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          operands[v] = Kernel::load_operand(weights + v * kVectorBytes, kPanelRowBytes, part, scales[v]);
        }
        if constexpr (std::is_pointer_v<Copy>) {
          QMOE_UNROLL
          for (int v = 0; v < kVectors; ++v, copy += kVectorBytes) store(copy, operands[v]);
        }
        QMOE_UNROLL
        for (int r = 0; r < kRows; ++r) {
          Kernel::step(totals[r], operands, splat(load<uint32_t>(rows[r] + codes + Index{part} * 4)));
        }
      }
      weights += Kernel::kWords * kPanelRowBytes;
      codes += Index{Kernel::kParts} * 4;
    };
    if (kSpecializesLayout && Kernel::kKPerLane == 4 && __builtin_constant_p(layout.group)) {
      QMOE_UNROLL
      for (Index done = 0; done < layout.group; done += Index{Kernel::kParts} * Kernel::kKPerLane)
        multiply_unit();
    } else {
      do multiply_unit();
      while (codes != end);
    }

    if constexpr (Kernel::kInteger) {
      add(totals, row_offset, group, layout);
    } else {
      QMOE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        QMOE_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[r][v] = totals[r][v];
      }
    }
  }

  // Scales a group's exact totals into the sums.
  QMOE_INLINE void add(const Words (&totals)[kRows][kVectors], Index row_offset, const std::byte* group,
                       const PanelLayout& layout) const {
    auto* destination = sums;
    // An optimization barrier. Without it the compiler keeps a second copy of the sums on the stack.
    if constexpr (kStride != kVectors) asm volatile("" : "+r"(destination));
    Floats scales[kVectors];
    QMOE_UNROLL
    for (int v = 0; v < kVectors; ++v) scales[v] = load_scales(group, layout.half_scales, first + v);
    QMOE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const auto scale = load<float>(rows[r] + row_offset);
      QMOE_UNROLL
      for (int v = 0; v < kVectors; ++v)
        destination[r][v] = Kernel::finish(totals[r][v], scale, scales[v], destination[r][v]);
    }
    if (!layout.zero_points) return;
    QMOE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Floats offset = read_scales<Kernel>(group, layout, first + v).offset;
      QMOE_UNROLL
      for (int r = 0; r < kRows; ++r)
        destination[r][v] = fma(offset, splat(load<float>(rows[r] + row_offset + offsetof(GroupHeader, sum))),
                                destination[r][v]);
    }
  }
};

using SumRow = Floats[kSumStride / kLanes];

// A tile of a panel's full width. Its sums stay in memory, since its totals fill the registers.
template <class Kernel, int kRows>
QMOE_INLINE auto make_wide_tile(const std::byte* const (&rows)[kRows], float* sums) {
  return Tile<Kernel, kRows, kTileVectors, kSumStride / kLanes>{rows, reinterpret_cast<SumRow*>(sums), 0};
}

// Calls `body` with `rows`, at most kTileRows, as a constant.
template <int kRows = kTileRows, class Body>
QMOE_INLINE void dispatch_row_count(Index rows, const Body& body) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return dispatch_row_count<kRows - 1>(rows, body);
  }
  body(std::integral_constant<int, kRows>{});
}

}  // namespace
}  // namespace qmoe
