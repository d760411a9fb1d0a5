// The inner loop of packing: transposes rows of codes into panel rows of one word per column.
#pragma once

#include <array>

#include "kernels/basics.h"

namespace qmoe {

// The number of words in a 128-bit vector, which every CPU has. It divides every panel width.
constexpr Index kInterleavedRows = 4;

struct WordLayout {
  Index groups;
  Index words;  // of one column in one group
  Index group_bytes;
  Index row_bytes;
  int bits;
  int k_per_lane;  // of the microkernel that will read them
  bool flipped;    // whether every bit is inverted
};

// `destination` is the first word of the first of these columns.
void interleave(const std::array<const uint8_t*, kInterleavedRows>& rows, const WordLayout& layout,
                std::byte* destination);

}  // namespace qmoe
