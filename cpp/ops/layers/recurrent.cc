#include "ops/layers/recurrent.h"

#include <algorithm>

namespace qmoe {
namespace {

using Sequence = RecurrentBatch::Sequence;

// A task's weights and its last few inputs stay in the first-level cache.
constexpr Index kConvolutionChannels = 1024;
constexpr Index kConvolutionTokens = 64;
constexpr Index kTasksPerThread = 2;

float* get_thread_scratch(Index count) {
  thread_local ScratchBuffer scratch;
  return scratch.allocate<float>(count);
}

Index get_max_token_count(const RecurrentBatch& batch) {
  return std::ranges::max(batch.sequences, {}, &Sequence::token_count).token_count;
}

const float* get_past(const Sequence& sequence, Index offset) {
  return sequence.past != nullptr ? sequence.past + offset : nullptr;
}

void zero_padding(const RecurrentBatch& batch, Index width) {
  for (const Sequence& sequence : batch.sequences) {
    float* const padding = batch.output + (sequence.first_row + sequence.token_count) * width;
    std::fill_n(padding, sequence.padding_count * width, 0.0F);
  }
}

// One sequence's state rows followed by its input rows, starting at `channel`.
class ConvolutionWindow {
 public:
  ConvolutionWindow(const Convolution& layer, const Sequence& sequence, Index channel)
      : state_rows_(layer.width - 1), inputs_(layer.x.from(sequence.first_row, channel)) {
    static constexpr float kZeros[kConvolutionChannels] = {};
    const bool is_empty = state_rows_ == 0 || sequence.past == nullptr;
    past_ = is_empty ? TokenRows{kZeros, 0} : TokenRows{sequence.past + channel, layer.channels};
  }
  const float* operator[](Index row) const {
    return row < state_rows_ ? past_[row] : inputs_[row - state_rows_];
  }

 private:
  Index state_rows_;
  TokenRows inputs_;
  TokenRows past_{};
};

}  // namespace

void run_layer(const Context& context, const Convolution& layer, const RecurrentBatch& batch) {
  const Index state_rows = layer.width - 1;
  const Index column_count = ceil_div(layer.channels, kConvolutionChannels);
  const Index span_size = std::max(kConvolutionTokens, state_rows);
  struct Span {
    const Sequence* sequence;
    Index first_token;
  };
  std::vector<Span> spans;
  for (const Sequence& sequence : batch.sequences) {
    for (Index first = 0; first == 0 || first < sequence.token_count; first += span_size)
      spans.push_back({&sequence, first});
  }
  context.pool.for_each(std::ssize(spans) * column_count, [&](Index task) {
    const Sequence& sequence = *spans[task / column_count].sequence;
    const Index first = spans[task / column_count].first_token;
    const Index channel = task % column_count * kConvolutionChannels;
    const ConvolutionWindow window(layer, sequence, channel);
    std::vector<const float*> taps(layer.width);
    ConvolutionStep step{.width = layer.width,
                         .channels = std::min(kConvolutionChannels, layer.channels - channel),
                         .taps = taps.data(),
                         .weights = {layer.weights + channel, layer.channels},
                         .bias = layer.bias != nullptr ? layer.bias + channel : nullptr,
                         .silu = layer.silu,
                         .output = nullptr};
    for (Index token = first; token < std::min(first + span_size, sequence.token_count); ++token) {
      for (Index tap = 0; tap < layer.width; ++tap) taps[tap] = window[token + tap];
      step.output = batch.output + (sequence.first_row + token) * layer.channels + channel;
      context.kernels.layers.convolve(step);
    }
    // Only the first span reads the past, so it may overwrite it. Rows move towards the front.
    for (Index row = 0; first == 0 && row < state_rows; ++row) {
      float* const present = sequence.present + row * layer.channels + channel;
      const float* const source = window[sequence.token_count + row];
      if (present != source) std::copy_n(source, step.channels, present);
    }
  });
  zero_padding(batch, layer.channels);
}

void run_layer(const Context& context, const LinearRecurrence& layer, const RecurrentBatch& batch) {
  const Index state_size = layer.key_size * layer.value_size;
  const Index width = layer.heads * layer.value_size;
  const auto get_head_past = [&](Index i) {
    return get_past(batch.sequences[i / layer.heads], i % layer.heads * state_size);
  };
  const Index total_head_count = std::ssize(batch.sequences) * layer.heads;
  // With few tokens the time goes into reading the state, so a task takes several heads and prefetches.
  const Index heads_per_task =
      get_max_token_count(batch) >= kScanBlock
          ? 1
          : std::max<Index>(total_head_count / (kTasksPerThread * context.threads), 1);
  context.pool.for_each_range(total_head_count, heads_per_task, [&](Index begin, Index end) {
    float* const scratch = get_thread_scratch(get_head_scan_scratch_size(layer.key_size, layer.value_size));
    for (Index i = begin; i < end; ++i) {
      const Sequence& sequence = batch.sequences[i / layer.heads];
      const Index first = sequence.first_row;
      const Index head = i % layer.heads;
      const Index key_column = head / (layer.heads / layer.key_heads) * layer.key_size;
      context.kernels.layers.scan_head({
          .tokens = sequence.token_count,
          .key_size = layer.key_size,
          .value_size = layer.value_size,
          .query = layer.query.from(first, key_column),
          .key = layer.key.from(first, key_column),
          .value = layer.value.from(first, head * layer.value_size),
          .decay = layer.decay.from(first, layer.decay_by_key ? head * layer.key_size : head),
          .beta = layer.beta.data != nullptr ? layer.beta.from(first, head) : TokenRows{},
          .decay_by_key = layer.decay_by_key,
          .scale = layer.scale,
          .past = get_head_past(i),
          .present = sequence.present + head * state_size,
          .output = batch.output + first * width + head * layer.value_size,
          .output_stride = width,
          .next_past = i + 1 < end ? get_head_past(i + 1) : nullptr,
          .scratch = scratch,
      });
    }
  });
  zero_padding(batch, width);
}

void run_layer(const Context& context, const SelectiveScan& layer, const RecurrentBatch& batch) {
  const Index strips = ceil_div(layer.channels, kStripColumns);
  const Index strips_per_task =
      get_items_per_task(std::max<Index>(get_max_token_count(batch), 1) * layer.size * kStripColumns);
  context.pool.for_each_range(std::ssize(batch.sequences) * strips, strips_per_task,
                              [&](Index begin, Index end) {
                                float* const scratch = get_thread_scratch(2 * layer.size * kStripColumns);
                                for (Index i = begin; i < end; ++i) {
                                  const Sequence& sequence = batch.sequences[i / strips];
                                  const Index first = sequence.first_row;
                                  const Index channel = i % strips * kStripColumns;
                                  context.kernels.layers.scan_channels({
                                      .tokens = sequence.token_count,
                                      .size = layer.size,
                                      .channels = std::min(kStripColumns, layer.channels - channel),
                                      .x = layer.x.from(first, channel),
                                      .step = layer.step.from(first, channel),
                                      .b = layer.b.from(first, 0),
                                      .c = layer.c.from(first, 0),
                                      .state_stride = layer.channels,
                                      .rates = layer.rates + channel,
                                      .past = get_past(sequence, channel),
                                      .present = sequence.present + channel,
                                      .output = batch.output + first * layer.channels + channel,
                                      .output_stride = layer.channels,
                                      .scratch = scratch,
                                  });
                                }
                              });
  zero_padding(batch, layer.channels);
}

}  // namespace qmoe
