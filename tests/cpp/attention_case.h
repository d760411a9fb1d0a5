// A random attention layer, a sequence for it, and its result in double precision.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "harness.h"
#include "ops/attention/attention.h"

class AttentionCase {
 public:
  explicit AttentionCase(Random& random)
      : paged_(random.next_int(0, 3) > 0),
        type_(paged_ ? static_cast<qmoe::CacheType>(random.next_int(0, 2)) : qmoe::CacheType::float32),
        latent_(paged_ && random.next_int(0, 2) == 0),
        kv_heads_(latent_ ? 1 : random.next_int(1, 2)),
        heads_(kv_heads_ * random.next_int(1, 5)),
        size_(random.next_int(1, 12) * (random.next_int(0, 3) > 0 ? 8 : 1)),
        length_(random.next_int(1, random.next_int(0, 9) > 0 ? 80 : 600)),
        window_(random.next_bool() ? 0 : random.next_int(1, length_)),
        queries_(length_ * heads_ * size_, random),
        keys_(length_ * kv_heads_ * size_, random),
        own_values_(length_ * kv_heads_ * size_, random),
        values_(latent_ ? keys_.data() : own_values_.data()),
        bias_(random.next_int(0, 2) == 0 ? length_ * length_ : 0, random) {
    for (Index i = 0; i < std::ssize(bias_); ++i) {
      if (i / length_ != i % length_ && random.next_bool()) bias_[i] = -1e4F;
    }
  }

  // In chunks of up to `max_chunk_size` tokens, or whole for 0.
  template <class Attend>
  std::vector<float> run(Random& random, Index max_chunk_size, const Attend& attend) const {
    const GuardedArray<float> output(length_ * heads_ * size_);
    const GuardedArray<float> key_cache(kv_heads_ * length_ * size_);
    const GuardedArray<float> value_cache(kv_heads_ * length_ * size_);
    qmoe::LayerCalibration calibration;
    qmoe::LayerCache cache(qmoe::get_page_format(type_, size_, latent_), kv_heads_, window_, calibration);
    qmoe::LayerCache* const pages = &cache;
    for (qmoe::Sequence s{0, 0}; s.past < length_; s.past += s.tokens) {
      s.tokens =
          max_chunk_size > 0 ? std::min(random.next_int(1, max_chunk_size), length_ - s.past) : length_;
      const auto rows = [&](const float* data, Index heads) {
        return qmoe::HeadRows{data + s.past * heads * size_, heads * size_};
      };
      attend(qmoe::Attention{.length = s.tokens,
                             .heads = heads_,
                             .kv_heads = kv_heads_,
                             .head_size = size_,
                             .scale = scale(),
                             .softcap = 0,
                             .window = window_,
                             .causal = true,
                             .sequences = {&s, 1},
                             .queries = rows(queries_.data(), heads_),
                             .keys = rows(keys_.data(), kv_heads_),
                             .values = rows(values_, kv_heads_),
                             .rotary = {},
                             .key_cache = {key_cache.data(), length_, key_cache.data(), length_},
                             .value_cache = {value_cache.data(), length_, value_cache.data(), length_},
                             .pages = {&pages, paged_ ? 1U : 0U},
                             .sinks = nullptr,
                             .bias = {bias_.empty() ? nullptr : &bias_[s.past * length_], 0, 0, length_}},
             &output[s.past * heads_ * size_]);
    }
    return {output.begin(), output.end()};
  }

  // The largest error of any value. Inputs have a deviation of 1.
  [[nodiscard]] double error(const std::vector<float>& output) const {
    double max_error = 0;
    for (Index q = 0; q < length_ * heads_; ++q) {
      const Index token = q / heads_;
      std::vector<double> mixed(size_);
      double sum = 0;
      for (Index key = window_ > 0 ? std::max<Index>(0, token + 1 - window_) : 0; key <= token; ++key) {
        const Index offset = (key * kv_heads_ + q % heads_ / (heads_ / kv_heads_)) * size_;
        const float* const query = &queries_[q * size_];
        const double score = scale() * std::inner_product(query, query + size_, &keys_[offset], 0.0);
        const double weight = std::exp(score + (bias_.empty() ? 0 : bias_[token * length_ + key]));
        for (Index d = 0; d < size_; ++d) mixed[d] += weight * values_[offset + d];
        sum += weight;
      }
      for (Index d = 0; d < size_; ++d) {
        const double difference = std::abs(output[q * size_ + d] - mixed[d] / sum);
        if (!(difference <= max_error)) max_error = std::isnan(difference) ? INFINITY : difference;
      }
    }
    return max_error;
  }

  // About twice the rounding of the largest value that a cache may hold.
  [[nodiscard]] double tolerance() const {
    return type_ == qmoe::CacheType::int8 ? 0.07 : type_ == qmoe::CacheType::float16 ? 4e-3 : 5e-6;
  }

 private:
  [[nodiscard]] float scale() const { return 1 / std::sqrt(static_cast<float>(size_)); }

  bool paged_;
  qmoe::CacheType type_;
  bool latent_;
  Index kv_heads_;
  Index heads_;
  Index size_;
  Index length_;
  Index window_;
  GuardedArray<float> queries_;
  GuardedArray<float> keys_;
  GuardedArray<float> own_values_;
  const float* values_;
  GuardedArray<float> bias_;
};
