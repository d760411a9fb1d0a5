// The kernels between a layer's GEMMs.
//
// Each processes one token at a time, in an order that depends only on the layer's dimensions. A token's bits
// therefore depend neither on the batch nor on the partition into tasks.
//
// Each works on one token at a time, in an order that only the layer's sizes decide. A token's bits
// therefore depend neither on the tokens beside it nor on how the work was cut into tasks.
#pragma once

#include "kernels/basics.h"

namespace qmoe {

// ---- Arithmetic within a token

enum class RowFunction : uint8_t {
  // Unary, element-wise.
  copy,
  sqrt,
  exp,
  log,
  sigmoid,
  tanh,
  softplus,
  cos,
  sin,
  // Binary, element-wise.
  add,
  sub,
  mul,
  div,
  max,
  min,
  pow,
  // Reductions over each row.
  dot,
  largest,
};

// Element (row, i) is data[row * stride + i * step]. A `stride` or `step` of 0 broadcasts.
struct StridedMatrix {
  float* data;
  Index stride;
  Index step;
};

struct RowOperands {
  Index rows;
  Index length;
  StridedMatrix result;  // overlaps neither operand
  StridedMatrix a;
  StridedMatrix b;  // equals `a` for a unary function
};

// ---- Layers with a state

// A column range of a matrix with one row per token.
struct TokenRows {
  const float* data;
  Index stride;

  [[gnu::always_inline]] const float* operator[](Index token) const { return data + token * stride; }
  [[nodiscard, gnu::always_inline]] TokenRows from(Index token, Index column) const {
    return {data + token * stride + column, stride};
  }
};

// One token of a depthwise convolution.
struct ConvolutionStep {
  Index width;
  Index channels;
  const float* const* taps;  // the token and those before it, oldest first
  TokenRows weights;         // a row for each tap
  const float* bias;         // or null
  bool silu;
  float* output;
};

// The number of state columns that a scan keeps in the L1 cache across tokens.
constexpr Index kStripColumns = 32;
// The number of tokens whose keys, queries and decays are prepared together.
constexpr Index kScanBlock = 16;

// One head of a linear recurrence. For each token:
//   state = exp(decay) * state
//   state += key * delta^T, where delta = value, or with the delta rule beta * (value - state^T * key)
//   output = scale * state^T * query
struct HeadScan {
  Index tokens;
  Index key_size;
  Index value_size;
  TokenRows query, key, value, decay;
  TokenRows beta;     // null without the delta rule
  bool decay_by_key;  // a decay for each row of the state, or one for all
  float scale;
  const float* past;  // [key_size, value_size], or null for zeros
  float* present;     // may be `past`
  float* output;
  Index output_stride;
  const float* next_past;  // the state of the head that follows, to prefetch; or null
  float* scratch;          // get_head_scan_scratch_size() floats
};

constexpr Index get_head_scan_scratch_size(Index key_size, Index value_size) {
  return round_up(key_size, kMaxLanes) * (round_up(value_size, kStripColumns) + 4 * kScanBlock);
}

// Up to kStripColumns channels of Mamba's selective scan. For each token:
//   state = exp(rates * step) * state + b * (x * step)^T
//   output = state^T * c
struct ChannelScan {
  Index tokens;
  Index size;
  Index channels;
  TokenRows x, step, b, c;
  Index state_stride;  // of the three below, which have `size` rows
  const float* rates;
  const float* past;  // or null for zeros
  float* present;     // may be `past`
  float* output;
  Index output_stride;
  float* scratch;  // 2 * size * kStripColumns floats
};

// ---- Sparse attention

// For one token: scores[key] = sum over heads of weights[head] * relu(query[head] . keys[key]).
struct KeyScoringArgs {
  Index heads;  // a multiple of kMaxLanes
  Index size;
  Index count;
  const float* queries;  // [size, heads]
  const float* weights;
  const float* keys;  // [count, size]
  float* scores;
};

struct LayerKernels {
  // sum = input + skip, and normalized = sum / sqrt(mean(sum^2) + epsilon) * gain.
  void (*add_and_normalize)(const float* input, const float* skip, const float* gain, float epsilon,
                            Index count, float* sum, float* normalized);
  void (*compute_rows)(RowFunction function, const RowOperands& operands);
  void (*convolve)(const ConvolutionStep& step);
  void (*scan_head)(const HeadScan& scan);
  void (*scan_channels)(const ChannelScan& scan);
  void (*score_keys)(const KeyScoringArgs& args);
};

}  // namespace qmoe
