// Dense GEMMs in every weight format, and the approximate LM head.
#pragma once

#include <cstring>

#include "harness.h"
#include "ops/gemm/head/approximate_lm_head.h"

namespace qmoe {

// Checks the values against `dot(matrix, column, input)`, and that the last rows have the same bits alone.
template <class Dot>
void check_matmul(const Kernels& kernels, Random& random, const DenseWeights& weights, double tolerance,
                  const Dot& dot) {
  const Index count = weights.matrix_count(), k = weights.k(), n = weights.n();
  const Index rows = random.next_int(1, random.next_bool() ? 8 : 40);
  const GuardedArray<float> input(rows * count * k, random);
  const auto run = [&](int threads, Index first, const GuardedArray<float>& output) {
    with_context(kernels, threads, threads * threads, [&](const Context& context) {
      matmul(context, weights, {&input[first * count * k], count * k, k}, rows - first,
             {output.data(), count * n, n});
    });
  };
  const Index first = random.next_bool() ? rows - 1 : random.next_int(0, rows - 1);
  const GuardedArray<float> all(rows * count * n);
  const GuardedArray<float> last((rows - first) * count * n);
  run(1, 0, all);
  run(3, first, last);
  CHECK(std::memcmp(&all[first * count * n], last.data(), last.size_bytes()) == 0);

  RelativeError error;
  for (Index i = 0; i < rows * count; i += 1 + rows / 4) {
    for (Index column = 0; column < n; ++column)
      error.add(all[i * n + column], dot(i % count, column, &input[i * k]));
  }
  CHECK(error.value() < tolerance);
}

// 8-bit codes with two ranges of rows, whose levels have 4 to 8 bits.
inline void check_dense(const Kernels& kernels, Random& random) {
  constexpr int kWidths[] = {8, 6, 5, 4};
  const Index block = Index{32} << random.next_int(0, 2);
  const Index run = kernels.panel_columns * random.next_int(1, 2);
  RandomWeights matrix(random, WeightFormat::int8, random.next_int(1, 2), run + random.next_int(1, 90),
                       block * random.next_int(1, 1536 / block), block);
  const Index wider = random.next_int(0, 3);
  const Index narrower = random.next_int(wider, 3);
  matrix.narrow_codes(0, kWidths[wider]);
  matrix.narrow_codes(run, kWidths[narrower]);
  TemporaryThreadPool pool(2);
  const DenseWeights weights(matrix.stored, true, kernels, pool);
  CHECK(weights.segments().front().weights.bits() == kWidths[wider]);
  CHECK(weights.segments().back().weights.bits() == kWidths[narrower]);
  check_matmul(kernels, random, weights, 2e-2, [&](auto... arguments) { return matrix.dot(arguments...); });
}

inline void check_float_weights(const Kernels& kernels, Random& random) {
  const Index count = random.next_int(1, 2), n = random.next_int(8, 90), k = random.next_int(8, 700);
  const bool transposed = random.next_bool();
  const Index type = random.next_int(0, 2);
  const GuardedArray<float> values(count * n * k, random);
  for (float& value : values) {
    if (type == 1) value = from_half(to_half(value));
    if (type == 2) value = std::bit_cast<float>(std::bit_cast<uint32_t>(value) & 0xffff0000U);
  }
  TemporaryThreadPool pool(2);
  const DenseWeights weights(StoredFloats{values.data(), count, n, k, transposed}, kernels, pool);
  CHECK(weights.segments()[0].weights.bits() == (type == 0 ? 32 : 16));
  check_matmul(kernels, random, weights, 1e-5, [&](Index matrix, Index column, const float* input) {
    double sum = 0;
    for (Index i = 0; i < k; ++i) {
      const Index offset = transposed ? i * n + column : column * k + i;
      sum += double{input[i]} * values[matrix * n * k + offset];
    }
    return sum;
  });
}

// The minimum and maximum levels times the minimum and maximum activations, in every combination.
inline void check_extremes(const Kernels& kernels, WeightFormat format) {
  constexpr Index kK = 256;
  constexpr Index kRows = 20;
  const WeightFormat stored = is_bit_split(format) ? WeightFormat::int8 : format;
  const Index bytes = kK * get_bit_width(stored) / 8;
  const int unused = is_bit_split(format) ? 128 - get_zero_level(format) : 0;
  const GuardedArray<uint8_t> codes(2 * bytes);
  std::fill_n(codes.data(), bytes, format == WeightFormat::fp4 ? 0x77 : 0xff - unused);
  std::fill_n(&codes[bytes], bytes, format == WeightFormat::fp4 ? 0xff : unused);
  const std::vector<float> scales(2 * kK, 1);
  TemporaryThreadPool pool(1);
  const DenseWeights weights({stored, 1, 2, kK, 128, codes.data(), {scales.data()}}, true, kernels, pool);
  CHECK(weights.segments()[0].weights.bits() == get_bit_width(format));
  const double max_level = format == WeightFormat::fp4 ? 6 : get_zero_level(format) - 1;
  const double min_level = format == WeightFormat::fp4 ? -6 : -get_zero_level(format);
  // With 16-bit totals, a group of equal values is encoded as 63.4 for 6-bit levels, which rounds.
  const double tolerance = format == WeightFormat::int6 && kernels.name == std::string("avx2") ? 7e-3 : 3e-7;
  for (const Index rows : {Index{2}, kRows}) {
    const GuardedArray<float> input(rows * kK);
    const GuardedArray<float> output(rows * 2);
    for (Index i = 0; i < rows * kK; ++i) input[i] = i / kK % 2 == 0 ? 1 : -1;
    with_context(kernels, 1, 1, [&](const Context& context) {
      matmul(context, weights, input.data(), rows, output.data());
    });
    for (Index i = 0; i < rows * 2; ++i) {
      const double expected = input[i / 2 * kK] * kK * (i % 2 == 0 ? max_level : min_level);
      CHECK(std::abs(output[i] / expected - 1) < tolerance);
    }
  }
}

inline void check_approximate_lm_head(const Kernels& kernels, Random& random) {
  const Index vocabulary = kernels.panel_columns * 60 + random.next_int(0, 20);
  const Index k = 32 * random.next_int(1, 2), rows = random.next_int(1, 3), top = random.next_int(1, 3);
  RandomWeights matrix(random, WeightFormat::int8, 1, vocabulary, k, 32);
  matrix.narrow_codes(0, random.next_bool() ? 8 : 6);
  TemporaryThreadPool pool(2);
  const DenseWeights exact(matrix.stored, true, kernels, pool);
  CHECK(ApproximateLmHead::is_supported(matrix.stored, exact));
  const ApproximateLmHead head(matrix.stored, exact, kernels, pool);
  const GuardedArray<float> input(rows * k, random);
  const GuardedArray<float> exact_logits(rows * vocabulary);
  const GuardedArray<float> approximate_logits(rows * vocabulary);
  with_context(kernels, 2, 2, [&](const Context& context) {
    matmul(context, exact, input.data(), rows, exact_logits.data());
    head.multiply(context, input.data(), std::vector(rows, top), approximate_logits.data());
  });
  for (Index first = 0; first < rows * vocabulary; first += vocabulary) {
    const std::vector<Index> expected = argsort_descending(&exact_logits[first], vocabulary);
    const std::vector<Index> actual = argsort_descending(&approximate_logits[first], vocabulary);
    for (Index i = 0; i < top; ++i)
      CHECK(actual[i] == expected[i] &&
            approximate_logits[first + actual[i]] == exact_logits[first + actual[i]]);
  }
}

}  // namespace qmoe
