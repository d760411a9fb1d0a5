// Recurrences, one token at a time. A lane is a column of the state, so no horizontal reduction is needed.
//
// The chunked form that GPUs use would save 25% of the arithmetic, but its rounding depends on the chunk
// size.
//
// The chunked form that GPUs use would save a quarter of the arithmetic, but would round differently
// for each length of chunk.
#pragma once

#include "kernels/layers/lanes.h"

namespace qmoe {
namespace {

constexpr Index kStripVectors = 4 * kLanes <= kStripColumns ? 4 : kStripColumns / kLanes;
constexpr Index kStrip = kStripVectors * kLanes;

using StripRow = Floats[kStripVectors];

QMOE_INLINE void copy_strip_row(const float* source, Index count, float* destination) {
  if (count < kStrip) return static_cast<void>(std::memcpy(destination, source, count * sizeof(float)));
  QMOE_UNROLL
  for (Index i = 0; i < kStrip; i += kLanes) store(destination + i, load<Floats>(source + i));
}

// Copies `matrix` (null: zeros) into zero-padded strips, [strips, rows, kStrip]. The row stride of `matrix`
// is a power of two, so its rows would conflict in the cache.
void copy_to_strips(const float* matrix, Index stride, Index rows, Index columns, float* strips) {
  for (Index row = 0; row < rows; ++row) {
    for (Index column = 0; column < columns; column += kStrip) {
      float* const destination = strips + column * rows + row * kStrip;
      if (matrix == nullptr || columns - column < kStrip) std::memset(destination, 0, sizeof(StripRow));
      if (matrix != nullptr) copy_strip_row(matrix + row * stride + column, columns - column, destination);
    }
  }
}

void copy_from_strips(const float* strips, Index rows, Index columns, float* matrix, Index stride) {
  for (Index row = 0; row < rows; ++row) {
    for (Index column = 0; column < columns; column += kStrip)
      copy_strip_row(strips + column * rows + row * kStrip, columns - column, matrix + row * stride + column);
  }
}

// One token's factors for each row of a head's state.
struct RowFactors {
  float* decay;
  float* key;
  float* query;
  float* decayed_key;  // key * decay, applied to the state before this token's update
};

void prepare_token(const HeadScan& scan, Index token, const RowFactors& factors) {
  const Floats shared_decay = exp(splat(*scan.decay[token]));
  for (Index i = 0; i < scan.key_size; i += kLanes) {
    const Index remaining = scan.key_size - i;
    const Floats decay =
        scan.decay_by_key ? exp(load_partial(scan.decay[token] + i, remaining)) : shared_decay;
    const Floats key = load_partial(scan.key[token] + i, remaining);
    store(factors.decay + i, decay);
    store(factors.key + i, key);
    store(factors.query + i, load_partial(scan.query[token] + i, remaining) * scan.scale);
    store(factors.decayed_key + i, key * decay);
  }
}

// kStrip columns of a head's state, before and after a token. The pointers differ only for a single token.
struct Strip {
  const float* before;
  float* after;
  Index stride;
};

// The stride between tokens is too large for the hardware prefetcher.
QMOE_INLINE void prefetch_inputs(const HeadScan& scan, Index token, Index column) {
  constexpr Index kStripBytes = kStrip * sizeof(float);
  prefetch_l2(scan.value[token] + column, kStripBytes);
  prefetch_l2(scan.output + token * scan.output_stride + column, kStripBytes);
  if (column > 0) return;
  prefetch_l2(scan.key[token], scan.key_size * Index{sizeof(float)});
  prefetch_l2(scan.query[token], scan.key_size * Index{sizeof(float)});
}

// Scans `count` tokens from `first` over the strip that starts at `column`. One pass per token updates the
// state, and computes the output and the next token's delta-rule term.
template <bool kDeltaRule>
void scan_strip(const HeadScan& scan, const RowFactors* factors, Index first, Index count, Index column,
                Strip strip) {
  const Index rows = scan.key_size;
  StripRow retrieved = {};
  for (Index row = 0; kDeltaRule && row < rows; ++row) {
    QMOE_UNROLL
    for (Index v = 0; v < kStripVectors; ++v)
      retrieved[v] = fma(splat(factors[0].decayed_key[row]),
                         load<Floats>(strip.before + row * strip.stride + v * kLanes), retrieved[v]);
  }
  for (Index t = 0; t < count; ++t) {
    const Index token = first + t;
    StripRow delta = {};
    StripRow output = {};
    QMOE_UNROLL
    for (Index v = 0; v < kStripVectors; ++v) {
      const Index offset = column + v * kLanes;
      if (offset < scan.value_size)
        delta[v] = load_partial(scan.value[token] + offset, scan.value_size - offset);
      if constexpr (kDeltaRule) delta[v] = (delta[v] - retrieved[v]) * *scan.beta[token];
      retrieved[v] = Floats{};
    }
    if (token + kScanBlock < scan.tokens) prefetch_inputs(scan, token + kScanBlock, column);
    const RowFactors token_factors = factors[t];
    const float* const next_decayed_key = factors[min(t + 1, count - 1)].decayed_key;
    const bool prefetch = token == 0 && scan.next_past != nullptr && column + kStrip <= scan.value_size;
    for (Index row = 0; row < rows; ++row) {
      if (prefetch) prefetch_l2(scan.next_past + column * rows + row * kStrip, kStrip * sizeof(float));
      const Floats decay = splat(token_factors.decay[row]);
      const Floats key = splat(token_factors.key[row]);
      const Floats query = splat(token_factors.query[row]);
      const Floats decayed_key = splat(next_decayed_key[row]);
      QMOE_UNROLL
      for (Index v = 0; v < kStripVectors; ++v) {
        const Index offset = row * strip.stride + v * kLanes;
        const Floats state = fma(key, delta[v], load<Floats>(strip.before + offset) * decay);
        store(strip.after + offset, state);
        output[v] = fma(query, state, output[v]);
        if constexpr (kDeltaRule) retrieved[v] = fma(decayed_key, state, retrieved[v]);
      }
    }
    QMOE_UNROLL
    for (Index v = 0; v < kStripVectors; ++v) {
      const Index offset = column + v * kLanes;
      if (offset < scan.value_size)
        store_partial(scan.output + token * scan.output_stride + offset, output[v], scan.value_size - offset);
    }
  }
}

void scan_head(const HeadScan& scan) {
  const Index rows = scan.key_size;
  const Index padded = round_up(rows, kMaxLanes);
  RowFactors factors[kScanBlock];
  for (Index t = 0; t < kScanBlock; ++t) {
    float* const token_factors = scan.scratch + 4 * t * padded;
    factors[t] = {token_factors, token_factors + padded, token_factors + 2 * padded,
                  token_factors + 3 * padded};
  }
  float* const strips = scan.scratch + 4 * kScanBlock * padded;
  // For a single token, copying the state into strips and back would cost more than it saves.
  const bool skips_copy = scan.tokens == 1 && scan.past != nullptr && scan.value_size % kStrip == 0;
  if (!skips_copy) copy_to_strips(scan.past, scan.value_size, rows, scan.value_size, strips);
  const auto scan_strip_function = scan.beta.data != nullptr ? scan_strip<true> : scan_strip<false>;
  for (Index first = 0; first < scan.tokens; first += kScanBlock) {
    const Index count = min(kScanBlock, scan.tokens - first);
    for (Index t = 0; t < count; ++t) prepare_token(scan, first + t, factors[t]);
    for (Index column = 0; column < scan.value_size; column += kStrip) {
      const Strip strip = skips_copy ? Strip{scan.past + column, scan.present + column, scan.value_size}
                                     : Strip{strips + column * rows, strips + column * rows, kStrip};
      scan_strip_function(scan, factors, first, count, column, strip);
    }
  }
  if (!skips_copy) copy_from_strips(strips, rows, scan.value_size, scan.present, scan.value_size);
}

void scan_channels(const ChannelScan& scan) {
  float* const states = scan.scratch;
  float* const rates = scan.scratch + scan.size * kStripColumns;
  copy_to_strips(scan.past, scan.state_stride, scan.size, scan.channels, states);
  copy_to_strips(scan.rates, scan.state_stride, scan.size, scan.channels, rates);
  for (Index token = 0; token < scan.tokens; ++token) {
    for (Index column = 0; column < scan.channels; column += kLanes) {
      const Index remaining = scan.channels - column;
      const Floats step = load_partial(scan.step[token] + column, remaining);
      const Floats x = load_partial(scan.x[token] + column, remaining) * step;
      Floats output{};
      for (Index row = 0; row < scan.size; ++row) {
        const Index offset = (column / kStrip * scan.size + row) * kStrip + column % kStrip;
        const Floats decayed = load<Floats>(states + offset) * exp(load<Floats>(rates + offset) * step);
        const Floats state = fma(splat(scan.b[token][row]), x, decayed);
        store(states + offset, state);
        output = fma(splat(scan.c[token][row]), state, output);
      }
      store_partial(scan.output + token * scan.output_stride + column, output, remaining);
    }
  }
  copy_from_strips(states, scan.size, scan.channels, scan.present, scan.state_stride);
}

}  // namespace
}  // namespace qmoe
