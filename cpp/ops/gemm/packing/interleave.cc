#include "ops/gemm/packing/interleave.h"

#include <cstring>

namespace qmoe {
namespace {

using WordQuad = uint32_t __attribute__((vector_size(16)));

// Exchanges the bits under `mask` with those `distance` above them.
template <uint32_t mask, int distance>
WordQuad swap_bits(WordQuad words) {
  const WordQuad difference = (words ^ words >> distance) & mask;
  return words ^ difference ^ difference << distance;
}

// `permute` reorders the codes of each word from k order to the order that microkernels.h expects.
template <class Permute>
void interleave_permuted(std::array<const uint8_t*, kInterleavedRows> rows, WordLayout layout,
                         std::byte* destination, const Permute& permute) {
  const uint32_t flip = layout.flipped ? ~0U : 0;
  const auto store_at = [&](std::byte* offset, WordQuad words) {
    words = permute(words ^ flip);
    std::memcpy(offset, &words, sizeof words);
  };
  const Index prefetch_distance = 4 * (rows[1] - rows[0]);  // to the rows of the next call
  for (Index g = 0, offset = 0; g < layout.groups; ++g, destination += layout.group_bytes) {
    Index w = 0;
    for (; w + 4 <= layout.words; w += 4, offset += sizeof(WordQuad)) {
      WordQuad in[kInterleavedRows];
      for (Index r = 0; r < kInterleavedRows; ++r) std::memcpy(&in[r], rows[r] + offset, sizeof(WordQuad));
      prefetch_l2(rows[offset / 16 % kInterleavedRows] + prefetch_distance + offset, 1);
      const WordQuad low[] = {__builtin_shufflevector(in[0], in[1], 0, 4, 1, 5),
                              __builtin_shufflevector(in[2], in[3], 0, 4, 1, 5)};
      const WordQuad high[] = {__builtin_shufflevector(in[0], in[1], 2, 6, 3, 7),
                               __builtin_shufflevector(in[2], in[3], 2, 6, 3, 7)};
      store_at(destination + w * layout.row_bytes, __builtin_shufflevector(low[0], low[1], 0, 1, 4, 5));
      store_at(destination + (w + 1) * layout.row_bytes, __builtin_shufflevector(low[0], low[1], 2, 3, 6, 7));
      store_at(destination + (w + 2) * layout.row_bytes,
               __builtin_shufflevector(high[0], high[1], 0, 1, 4, 5));
      store_at(destination + (w + 3) * layout.row_bytes,
               __builtin_shufflevector(high[0], high[1], 2, 3, 6, 7));
    }
    for (; w < layout.words; ++w, offset += 4) {
      uint32_t in[kInterleavedRows];
      for (Index r = 0; r < kInterleavedRows; ++r) std::memcpy(&in[r], rows[r] + offset, 4);
      store_at(destination + w * layout.row_bytes, WordQuad{in[0], in[1], in[2], in[3]});
    }
  }
}

}  // namespace

void interleave(const std::array<const uint8_t*, kInterleavedRows>& rows, const WordLayout& layout,
                std::byte* destination) {
  if (layout.k_per_lane == 1 || layout.k_per_lane * layout.bits == 32 || 8 % layout.bits != 0) {
    interleave_permuted(rows, layout, destination, [](WordQuad words) { return words; });
  } else if (layout.bits == 8) {
    interleave_permuted(rows, layout, destination,
                        [](WordQuad words) { return swap_bits<0xff00U, 8>(words); });
  } else {
    interleave_permuted(rows, layout, destination, [](WordQuad words) {
      return swap_bits<0x00f000f0U, 4>(swap_bits<0xff00U, 8>(words));
    });
  }
}

}  // namespace qmoe
