// The layout of packed weights, and the interface of the GEMM microkernels.
#pragma once

#include "kernels/basics.h"

namespace qmoe {

// Files store the first three. 5- and 6-bit levels are stored as 8-bit codes, and 16-bit floats as fp32.
enum class WeightFormat : uint8_t { int4, int8, fp4, int5, int6, bfloat16, float16, float32 };

constexpr int get_bit_width(WeightFormat format) {
  constexpr int kBits[] = {4, 8, 4, 5, 6, 16, 16, 32};
  return kBits[static_cast<int>(format)];
}

// 5- and 6-bit levels are packed in units of several words, with one byte of each word per code. The first
// operands of a unit are the words' low bits; the others are split into bit fields in the high bits. An
// operand is the XOR of its fields' shifted words, so that one mask serves all fields. Packing sets each
// field so that it cancels the bits that the other words contribute there.
struct BitField {
  int operand;
  int word;
  int shift;
  uint32_t mask;  // per byte, after the right shift
};
constexpr BitField kInt6Fields[] = {{0, 0, 0, 0x3f}, {1, 1, 0, 0x3f}, {2, 2, 0, 0x3f},
                                    {3, 0, 6, 0x03}, {3, 1, 4, 0x0c}, {3, 2, 2, 0x30}};
constexpr BitField kInt5Fields[] = {{0, 0, 0, 0x1f}, {1, 1, 0, 0x1f}, {2, 2, 0, 0x1f}, {3, 3, 0, 0x1f},
                                    {4, 4, 0, 0x1f}, {5, 0, 5, 0x07}, {5, 3, 2, 0x18}, {6, 1, 5, 0x07},
                                    {6, 4, 2, 0x18}, {7, 2, 5, 0x07}, {7, 3, 4, 0x08}, {7, 4, 3, 0x10}};
constexpr uint32_t kByteBroadcast = 0x01010101U;

constexpr bool is_bit_split(WeightFormat format) {
  return format == WeightFormat::int5 || format == WeightFormat::int6;
}
constexpr int get_unit_word_count(WeightFormat format) {
  return format == WeightFormat::int5 ? 5 : format == WeightFormat::int6 ? 3 : 1;
}

// Packed fp4 codes index this table, which holds 2 * value + 12. They are the stored codes with every bit
// flipped, which makes entry 0 zero: a byte that was masked out stays zero through the look-up.
constexpr uint8_t kFp4Levels[16] = {0, 4, 6, 8, 9, 10, 11, 12, 24, 20, 18, 16, 15, 14, 13, 12};

// The unsigned level that represents a weight of zero.
constexpr int get_zero_level(WeightFormat format) {
  return format == WeightFormat::fp4 ? 12 : 1 << (get_bit_width(format) - 1);
}

// A group is a range of k that shares one weight scale and one activation scale.
constexpr Index kMinGroupSize = 16;
constexpr Index kMaxGroupSize = 128;

// A row of integer activations is a sequence of groups: this header, then the group's codes.
// A row of float activations has no headers, and is zero-padded to a multiple of the group size.
struct GroupHeader {
  float scale;
  uint32_t start;  // the accumulator's initial value, which cancels the weights' zero level
  float sum;       // of the values; only weights with zero points need it
};

// Packed weights are panels of `Kernels::panel_columns` columns, so that a vector lane is an output column
// and no horizontal reduction is needed. A panel is a sequence of groups: a scale per column, optionally an
// fp16 (zero level - zero point) per column, then rows of one 32-bit word of codes per column. Float weights
// have no scales.
struct PanelLayout {
  Index group;
  Index groups;
  Index group_bytes;
  bool half_scales;
  bool zero_points;
};

// The maximum m and n of one call. The stride is a constant so that tiles address `sums` from one register,
// and not a power of two so that rows map to different cache sets.
constexpr Index kMaxRows = 192;
constexpr Index kMaxColumns = 256;
constexpr Index kSumStride = kMaxColumns + 16;
constexpr Index kExpandedBytes = Index{64} << 10;

// sums[row][column] += rows[row] . weights[column]. The bits of a sum depend on nothing else here.
struct GemmArgs {
  const std::byte* const* rows;
  Index row_count;
  const std::byte* panels;
  Index panel_count;
  PanelLayout layout;
  Index expand_bytes;  // size of the k-block that the row tiles share; 0 streams whole panels
  std::byte* expanded;
  float* sums;
  const std::byte* next;  // prefetch hint: the weights that this thread will probably read next
};

// The GEMM for one weight format and one activation encoding.
struct GemmMicrokernel {
  int k_per_lane;  // values that a 32-bit lane multiplies at once
  Index max_group;
  Index direct_rows;  // the largest m for which streaming the weights is fastest
  void (*prepare)(const float* values, Index count, Index group, std::byte* row);
  void (*multiply)(const GemmArgs& gemm);

  [[nodiscard]] constexpr Index row_bytes(Index count, Index group) const {
    return ceil_div(count, group) *
           ((k_per_lane > 1 ? Index{sizeof(GroupHeader)} : 0) + group * 4 / k_per_lane);
  }
};

// Indexed by WeightFormat. Float weights support only float activations; 5 and 6 bits only integer ones.
struct GemmMicrokernels {
  GemmMicrokernel quantized[5];
  GemmMicrokernel exact[8];
};

}  // namespace qmoe
