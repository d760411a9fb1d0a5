#include "ops/gemm/head/requantized_head.h"

#include <algorithm>
#include <cmath>

#include "kernels/half.h"

namespace qmoe {
namespace {

// Any mean row is correct, so a sample of the rows is enough.
constexpr Index kMeanSampleCount = 512;

std::vector<float> estimate_mean_row(const StoredWeights& stored) {
  std::vector<float> mean(stored.k);
  const Index count = std::min(kMeanSampleCount, stored.n);
  for (Index sample = 0; sample < count; ++sample) {
    const Index first = sample * stored.n / count * stored.block_count();
    for (Index block = 0; block < stored.block_count(); ++block) {
      const float scale = stored.scales[first + block] / static_cast<float>(count);
      for (Index i = block * stored.block_size; i < std::min((block + 1) * stored.block_size, stored.k); ++i)
        mean[i] += scale * static_cast<float>(stored.codes[first * stored.block_size + i] -
                                              get_zero_level(WeightFormat::int8));
    }
  }
  return mean;
}

// The format and dimensions of the 4-bit copy, without codes and scales.
StoredWeights get_requantized_layout(const StoredWeights& stored) {
  return {.format = WeightFormat::int4,
          .n = stored.n,
          .k = stored.k,
          .block_size = stored.k % 64 == 0 ? 64 : 32,
          .scales = {nullptr, TypedFloatView::Type::float16},
          .bias = stored.bias};
}

// Returns the panel's deviation.
float requantize_panel(const StoredWeights& stored, const Kernels& kernels, Index panel,
                       RequantizedHead& head) {
  const Index first = panel * kernels.panel_columns;
  StoredWeights panel_weights = get_requantized_layout(stored);
  panel_weights.n = std::min(kernels.panel_columns, stored.n - first);
  std::vector<uint8_t> codes(panel_weights.n * panel_weights.k / 2);
  std::vector<uint16_t> halves(panel_weights.n * panel_weights.block_count());
  std::vector<float> bias(panel_weights.n);
  std::vector<float> scales(stored.block_count());
  std::vector<float> output_scales(panel_weights.block_count());
  float variance = 0;
  for (Index r = 0; r < panel_weights.n; ++r) {
    const Index first_block = (first + r) * stored.block_count();
    for (Index b = 0; b < stored.block_count(); ++b) scales[b] = stored.scales[first_block + b];
    variance = std::max(
        variance,
        kernels.requantize({stored.codes + first_block * stored.block_size, scales.data(), stored.block_size,
                            head.mean_row.data(), panel_weights.k, panel_weights.block_size,
                            &codes[r * panel_weights.k / 2], output_scales.data()}));
    std::ranges::transform(output_scales, &halves[r * panel_weights.block_count()], to_half);
    if (stored.bias) bias[r] = stored.bias[first + r];
  }
  panel_weights.codes = codes.data();
  panel_weights.scales.data = halves.data();
  panel_weights.bias = {bias.data()};
  head.weights.pack_panel({panel_weights.n, {panel_weights}}, 0, panel);
  return std::sqrt(variance);
}

}  // namespace

RequantizedHead::RequantizedHead(const StoredWeights& stored, const Kernels& kernels, ThreadPool& pool)
    : mean_row(estimate_mean_row(stored)),
      weights({stored.n, {get_requantized_layout(stored)}}, true, kernels),
      deviations(ceil_div(stored.n, kernels.panel_columns)) {
  weights.allocate();
  pool.for_each_range(std::ssize(deviations), weights.panels_per_task(), [&](Index begin, Index end) {
    for (Index panel = begin; panel < end; ++panel)
      deviations[panel] = requantize_panel(stored, kernels, panel, *this);
  });
}

}  // namespace qmoe
