// Layers that carry a state from token to token: convolutions, delta nets and Mamba.
#pragma once

#include <vector>

#include "ops/context.h"

namespace qmoe {

struct RecurrentBatch {
  struct Sequence {
    Index first_row;  // in the inputs and the output
    Index token_count;
    Index padding_count;  // rows after the tokens: they leave the state unchanged, and their output is zero
    const float* past;    // null for a state of zeros
    float* present;       // may be `past`
  };
  std::vector<Sequence> sequences;
  float* output;
};

// The state is the last `width - 1` inputs, [width - 1, channels].
struct Convolution {
  Index width;
  Index channels;
  TokenRows x;
  const float* weights;  // [width, channels]
  const float* bias;     // or null
  bool silu;
};

// See HeadScan. The state is [heads, key_size, value_size], and adjacent heads share a query and a key.
struct LinearRecurrence {
  Index heads;
  Index key_heads;
  Index key_size;
  Index value_size;
  TokenRows query, key, value, decay, beta;
  bool decay_by_key;
  float scale;
};

// See ChannelScan. The state and the rates are [size, channels].
struct SelectiveScan {
  Index size;
  Index channels;
  TokenRows x, step, b, c;
  const float* rates;
};

void run_layer(const Context& context, const Convolution& layer, const RecurrentBatch& batch);
void run_layer(const Context& context, const LinearRecurrence& layer, const RecurrentBatch& batch);
void run_layer(const Context& context, const SelectiveScan& layer, const RecurrentBatch& batch);

}  // namespace qmoe
