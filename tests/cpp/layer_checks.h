// The layer operators on guarded buffers, against double precision.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "harness.h"
#include "ops/layers/index_scores.h"
#include "ops/layers/recurrent.h"
#include "ops/layers/row_program.h"

// A batch whose state is updated in place, and a copy of that state for the reference.
class RandomBatch {
 public:
  RandomBatch(Random& random, Index state_size, Index width)
      : tokens_(random.next_bool() ? 1 : random.next_int(2, 70)),
        count_(random.next_int(1, 2)),
        state_size_(state_size),
        width_(width),
        states_(count_ * state_size, random),
        outputs_(rows() * width),
        expected_(states_.begin(), states_.end()),
        batch_{{}, outputs_.data()} {
    for (Index b = 0; b < count_; ++b) {
      const Index token_count = b == 0 ? tokens_ : random.next_int(0, tokens_);
      float* const state = states_.data() + b * state_size_;
      const float* const past = random.next_int(0, 3) == 0 ? nullptr : state;
      batch_.sequences.push_back({b * tokens_, token_count, tokens_ - token_count, past, state});
    }
  }

  [[nodiscard]] Index rows() const { return count_ * tokens_; }

  // `step(row, state, output)` is the layer's definition for one token.
  template <class Layer, class Step>
  void check(const qmoe::Context& context, const Layer& layer, const Step& step) {
    run_layer(context, layer, batch_);
    for (Index b = 0; b < count_; ++b) {
      double* const state = expected_.data() + b * state_size_;
      if (batch_.sequences[b].past == nullptr) std::fill_n(state, state_size_, 0);
      for (Index row = b * tokens_; row < (b + 1) * tokens_; ++row) {
        std::vector<double> output(width_);
        if (row % tokens_ < batch_.sequences[b].token_count) step(row, state, output.data());
        check_close(&outputs_[row * width_], output);
      }
    }
    check_close(states_.data(), expected_);
  }

  static void check_close(const float* actual, const std::vector<double>& expected) {
    for (size_t i = 0; i < expected.size(); ++i)
      CHECK(std::abs(actual[i] - expected[i]) < 1e-4 * (1 + std::abs(expected[i])));
  }

 private:
  Index tokens_, count_, state_size_, width_;
  GuardedArray<float> states_, outputs_;
  std::vector<double> expected_;
  qmoe::RecurrentBatch batch_;
};

// Random rows, each value passed through `shape`.
struct RandomRows : qmoe::TokenRows {
  RandomRows(
      Random& random, Index rows, Index width, float (*shape)(float) = [](float x) { return x; })
      : values(rows * width, random) {
    std::ranges::transform(values, values.begin(), shape);
    data = values.data();
    stride = width;
  }
  GuardedArray<float> values;
};

inline float small_positive(float x) { return 0.1F + 0.1F * std::tanh(x); }
inline float small_negative(float x) { return -small_positive(x); }

inline void check_convolution(const qmoe::Context& context, Random& random) {
  const Index width = random.next_int(2, 5);
  const Index channels = random.next_int(1, random.next_int(0, 7) == 0 ? 1100 : 50);
  RandomBatch batch(random, (width - 1) * channels, channels);
  const RandomRows x(random, batch.rows(), channels), weights(random, width, channels),
      bias(random, 1, channels);
  const qmoe::Convolution layer{width, channels, x, weights.data, bias.data, true};
  batch.check(context, layer, [&](Index row, double* state, double* output) {
    for (Index c = 0; c < channels; ++c) {
      double sum = bias[0][c] + double{x[row][c]} * weights[width - 1][c];
      for (Index tap = 0; tap < width - 1; ++tap) {
        sum += state[tap * channels + c] * weights[tap][c];
        state[tap * channels + c] = tap < width - 2 ? state[(tap + 1) * channels + c] : x[row][c];
      }
      output[c] = sum / (1 + std::exp(-sum));
    }
  });
}

inline void check_linear_recurrence(const qmoe::Context& context, Random& random) {
  const Index key_heads = random.next_int(1, 2);
  const Index heads = key_heads * random.next_int(1, 3);
  const Index keys = random.next_int(1, 20);
  const Index values = random.next_bool() ? 32 * random.next_int(1, 2) : random.next_int(1, 50);
  const bool by_key = random.next_bool();
  const bool delta_rule = random.next_bool();
  RandomBatch batch(random, heads * keys * values, heads * values);
  const RandomRows q(random, batch.rows(), key_heads * keys), v(random, batch.rows(), heads * values);
  const RandomRows k(random, batch.rows(), key_heads * keys, [](float x) { return x / 4; });
  const RandomRows decay(random, batch.rows(), by_key ? heads * keys : heads, small_negative);
  const RandomRows beta(random, batch.rows(), heads, small_positive);
  qmoe::LinearRecurrence layer{heads, key_heads, keys, values, q, k, v, decay, beta, by_key, 0.5F};
  if (!delta_rule) layer.beta = {};
  batch.check(context, layer, [&](Index row, double* state, double* output) {
    for (Index column = 0; column < heads * values; ++column) {
      const Index head = column / values;
      const Index first = head * key_heads / heads * keys;
      double* const cells = state + head * keys * values + column % values;
      double recalled = 0;
      for (Index i = 0; i < keys; ++i) {
        cells[i * values] *= std::exp(double{decay[row][by_key ? head * keys + i : head]});
        recalled += cells[i * values] * k[row][first + i];
      }
      const double delta = delta_rule ? beta[row][head] * (v[row][column] - recalled) : v[row][column];
      for (Index i = 0; i < keys; ++i) {
        cells[i * values] += k[row][first + i] * delta;
        output[column] += 0.5 * q[row][first + i] * cells[i * values];
      }
    }
  });
}

inline void check_selective_scan(const qmoe::Context& context, Random& random) {
  const Index size = random.next_int(1, 17);
  const Index channels = random.next_int(1, 80);
  RandomBatch batch(random, size * channels, channels);
  const RandomRows x(random, batch.rows(), channels), b(random, batch.rows(), size),
      c(random, batch.rows(), size);
  const RandomRows step(random, batch.rows(), channels, small_positive),
      rates(random, size, channels, small_negative);
  const qmoe::SelectiveScan layer{size, channels, x, step, b, c, rates.data};
  batch.check(context, layer, [&](Index row, double* state, double* output) {
    for (Index at = 0; at < size * channels; ++at) {
      const Index i = at / channels;
      const Index channel = at % channels;
      const double dt = step[row][channel];
      state[at] = state[at] * std::exp(rates[i][channel] * dt) + b[row][i] * dt * x[row][channel];
      output[channel] += c[row][i] * state[at];
    }
  });
}

// softplus(a - max(a)) * tanh(a . w), where `a` is every first or second value of each row.
inline void check_row_program(const qmoe::Context& context, Random& random) {
  const Index tokens = random.next_int(1, 200);
  const Index rows = random.next_int(1, 4);
  const Index length = random.next_int(1, 140);
  const Index step = random.next_int(1, 2);
  const Index stride = (length - 1) * step + 1;
  char text[500];
  std::snprintf(
      text, sizeof text,
      "input %1$td %3$td\nweight %2$td\nscratch 3 %1$td\nscratch 2 %1$td %2$td\noutput %1$td %2$td\n"
      "largest %1$td %2$td  2 0 3 0  0 0 %3$td %4$td\n"
      "dot %1$td %2$td  2 1 3 0  0 0 %3$td %4$td  1 0 0 1\n"
      "tanh 1 %1$td  2 2 0 3  2 1 0 3\n"
      "sub %1$td %2$td  3 0 %2$td 1  0 0 %3$td %4$td  2 0 3 0\n"
      "softplus 1 %5$td  3 %5$td 0 1  3 0 0 1\n"
      "mul %1$td %2$td  4 0 %2$td 1  3 %5$td %2$td 1  2 2 3 0",
      rows, length, stride, step, rows * length);
  const GuardedArray<float> x(tokens * rows * stride, random), w(length, random), y(tokens * rows * length);
  float* const data[] = {x.data(), w.data(), nullptr, nullptr, y.data()};
  qmoe::RowProgram(text).run(context, data, tokens);
  for (Index row = 0; row < tokens * rows; ++row) {
    std::vector<double> a(length);
    double dot = 0;
    for (Index i = 0; i < length; ++i) dot += (a[i] = x[row * stride + i * step]) * w[i];
    const double largest = std::ranges::max(a);
    for (double& value : a) value = std::log1p(std::exp(value - largest)) * std::tanh(dot);
    RandomBatch::check_close(&y[row * length], a);
  }
}

inline void check_index_scores(const qmoe::Context& context, Random& random) {
  const Index tokens = random.next_int(1, 3);
  const Index heads = random.next_int(1, 35);
  const Index size = random.next_int(1, 9);
  const Index count = random.next_int(1, 40);
  const RandomRows queries(random, tokens * heads, size), keys(random, count, size),
      weights(random, tokens, heads);
  const GuardedArray<float> scores(tokens * count);
  compute_index_scores(context, {1, tokens, heads, size, count, queries.data, keys.data, weights.data, 0.5F},
                       scores.data());
  std::vector<double> expected(tokens * count);
  for (Index row = 0; row < tokens * heads; ++row) {
    for (Index key = 0; key < count; ++key) {
      const double dot = std::inner_product(keys[key], keys[key] + size, queries[row], 0.0);
      expected[row / heads * count + key] += 0.5 * weights.data[row] * std::max(dot, 0.0);
    }
  }
  RandomBatch::check_close(scores.data(), expected);
}

inline void check_layers(const qmoe::Context& context, Random& random) {
  check_convolution(context, random);
  check_linear_recurrence(context, random);
  check_selective_scan(context, random);
  check_row_program(context, random);
  check_index_scores(context, random);
}
