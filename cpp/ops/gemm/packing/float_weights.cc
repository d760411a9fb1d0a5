// Packs float matrices, such as routers.
#include <algorithm>
#include <cstring>
#include <span>

#include "kernels/half.h"
#include "ops/gemm/weights.h"

namespace qmoe {
namespace {

// Checkpoints hold 16-bit floats, which an export widens to fp32.
WeightFormat find_narrowest_exact_format(const StoredFloats& floats) {
  const std::span values(floats.values, floats.matrix_count * floats.n * floats.k);
  if (std::ranges::all_of(values, [](float x) { return std::bit_cast<uint32_t>(x) << 16 == 0; }))
    return WeightFormat::bfloat16;
  if (std::ranges::all_of(values, [](float x) { return from_half(to_half(x)) == x; }))
    return WeightFormat::float16;
  return WeightFormat::float32;
}

}  // namespace

PackedWeights::PackedWeights(const StoredFloats& floats, const Kernels& kernels, ThreadPool& pool)
    : format_(find_narrowest_exact_format(floats)),
      microkernel_(&kernels.gemm.exact[static_cast<int>(format_)]),
      matrix_count_(floats.matrix_count),
      n_(floats.n),
      k_(floats.k),
      lanes_(kernels.lanes),
      panel_columns_(kernels.panel_columns),
      panels_(ceil_div(n_, panel_columns_)),
      layout_{kMinGroupSize, ceil_div(k_, kMinGroupSize), kMinGroupSize * bits() / 8 * panel_columns_, false,
              false} {
  allocate();
  if (floats.bias != nullptr) {
    bias_.assign(floats.bias, floats.bias + n_);
    bias_.resize(panels_ * panel_columns_);
  }
  pool.for_each_range(matrix_count_ * panels_, panels_per_task(), [&](Index begin, Index end) {
    for (Index i = begin; i < end; ++i) pack_panel(floats, i);
  });
}

void PackedWeights::pack_panel(const StoredFloats& floats, Index index) {
  const Index first = index % panels_ * panel_columns_;
  const float* const matrix = floats.values + index / panels_ * n_ * k_;
  std::byte* const panel = first_panel_ + index * panel_bytes();
  const Index width = std::min(panel_columns_, n_ - first);
  for (Index k = 0; k < k_; ++k) {
    std::byte* const words = panel + k * bits() / 32 * panel_columns_ * 4;
    for (Index lane = 0; lane < width; ++lane) {
      const float value = matrix[floats.transposed ? k * n_ + first + lane : (first + lane) * k_ + k];
      if (format_ == WeightFormat::float32) {
        std::memcpy(words + lane * 4, &value, 4);
      } else if (format_ == WeightFormat::bfloat16) {
        const uint16_t high = std::bit_cast<uint32_t>(value) >> 16;
        std::memcpy(words + lane * 4 + k % 2 * 2, &high, 2);
      } else {
        const uint16_t half = to_half(value);
        std::memcpy(words + (lane / lanes_ * 2 + k % 2) * lanes_ * 2 + lane % lanes_ * 2, &half, 2);
      }
    }
  }
}

}  // namespace qmoe
