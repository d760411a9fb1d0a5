// Rounding a vector to int8 after the Hadamard rotation adds noise to every channel in proportion to the
// vector's RMS. A score's error is therefore proportional to |query| * RMS(key). That product is the unit of
// error here: it is 1 for unit-variance queries and keys with a softmax scale of head_size^-0.5, and one unit
// is an absolute error of about 0.01 in the score.
#include "ops/attention/calibration.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <span>
#include <utility>

#include "ops/attention/attention.h"

namespace qmoe {
namespace {

using Powers = std::vector<double>;  // the mean square of each channel

// A layer at this level has a relative error of about 2% in its output.
constexpr double kMaxScoreError = 4.5;
// The error of float16's 11-bit significand, relative to int8's.
constexpr double kFloat16Error = 1.0 / 32;
// A channel's RMS must be a normal float16, with a factor of 64 of headroom below the largest.
constexpr double kMinFloat16Rms = 0x1p-14;
constexpr double kMaxFloat16Rms = 0x1p10;
// Keys are scaled only if that divides the error by more than this. A smaller gain is sampling noise.
constexpr double kMinScalingGain = 1.5;
// Values are scaled only if the head's RMS exceeds some channel's by more than this.
constexpr double kMaxValueImbalance = 6;
// Fraction of the power of the keys' mean that remains after a page's reference key is subtracted.
constexpr double kResidualMeanPower = 1.0 / 256;

double compute_mean(std::span<const double> values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

// Large scores saturate the softmax, so a head's output error grows as the square root of its score error.
// The limit applies to the mean of that over a layer's heads.
bool is_accurate(std::vector<double> score_errors) {
  for (double& error : score_errors) error = std::sqrt(error);
  return compute_mean(score_errors) <= std::sqrt(kMaxScoreError);
}

// Keeps the factor of an all-zero channel finite.
Powers add_floor(Powers powers) {
  const double floor = 1e-12 * compute_mean(powers) + 1e-30;
  for (double& power : powers) power += floor;
  return powers;
}

// Gives queries and keys the same power in each channel, which minimizes |query| * RMS(key).
std::vector<float> compute_balancing_factors(const Powers& queries, const Powers& keys) {
  std::vector<float> factors(keys.size());
  std::ranges::transform(add_floor(queries), add_floor(keys), factors.begin(), [](double query, double key) {
    return static_cast<float>(std::sqrt(std::sqrt(query / key)));
  });
  return factors;
}

// Gives the first `channel_count` channels unit power, which bounds the relative error of each.
std::vector<float> compute_equalizing_factors(const Powers& powers, Index channel_count) {
  std::vector<float> factors(powers.size(), 1.0F);
  std::ranges::transform(add_floor({powers.begin(), powers.begin() + channel_count}), factors.begin(),
                         [](double power) { return static_cast<float>(1 / std::sqrt(power)); });
  return factors;
}

std::vector<float> compute_reciprocals(std::vector<float> factors) {
  for (float& factor : factors) factor = 1 / factor;
  return factors;
}

bool is_imbalanced(std::span<const double> powers) {
  const double min_power = compute_mean(powers) / (kMaxValueImbalance * kMaxValueImbalance);
  return std::ranges::any_of(powers, [&](double power) { return power > 0 && power < min_power; });
}

bool is_in_float16_range(const Powers& powers) {
  return std::ranges::all_of(powers, [](double power) {
    return power == 0 || (std::sqrt(power) >= kMinFloat16Rms && std::sqrt(power) <= kMaxFloat16Rms);
  });
}

}  // namespace

const float* scale_channels(const float* row, const std::vector<float>& factors, float* scaled) {
  if (factors.empty()) return row;
  std::transform(factors.begin(), factors.end(), row, scaled, std::multiplies<>());
  return scaled;
}

struct LayerCalibration::HeadPowers {
  Powers queries;
  Powers keys;
  Powers rounded_keys;  // of the component that an int8 page rounds
  Powers values;
};

void LayerCalibration::begin_recording(const PageFormat& int8_format, Index kv_head_count) {
  require(scales_.empty(), "the layer is already calibrated");
  format_ = int8_format;
  token_count_ = 0;
  const std::vector<double> zeros(format_.size);
  sums_.assign(kv_head_count, {zeros, zeros, zeros, zeros});
}

void LayerCalibration::record_tokens(const Attention& a) {
  rotary_pair_count_ = a.rotary.pairs;
  is_interleaved_ = a.rotary.interleaved;
  const Index group_size = a.heads / a.kv_heads;
  const double query_weight = double{a.scale} * a.scale / static_cast<double>(group_size);
  std::vector<float> scratch(a.head_size);
  const auto add_squares = [&](const float* row, double weight, std::vector<double>& sums) {
    for (Index i = 0; i < a.head_size; ++i) sums[i] += weight * row[i] * row[i];
  };
  for (Index token = 0; token < a.sequences[0].tokens; ++token, ++token_count_) {
    for (Index head = 0; head < a.heads; ++head) {
      add_squares(a.apply_rotary(a.queries, 0, token, head, scratch.data()), query_weight,
                  sums_[head / group_size].query_squares);
    }
    for (Index head = 0; head < a.kv_heads; ++head) {
      HeadSums& sums = sums_[head];
      const float* const key = a.apply_rotary(a.keys, 0, token, head, scratch.data());
      for (Index i = 0; i < a.head_size; ++i) sums.keys[i] += key[i];
      add_squares(key, 1, sums.key_squares);
      add_squares(a.get_head(a.values, 0, token, head), 1, sums.value_squares);
    }
  }
}

void LayerCalibration::finish_recording() {
  const std::vector<HeadSums> head_sums = std::exchange(sums_, {});
  if (token_count_ < 2) return;  // no variance can be estimated
  std::vector<double> int8_errors;
  std::vector<double> float16_errors;
  bool fits_float16 = true;
  for (const HeadSums& sums : head_sums) {
    const HeadPowers powers = get_powers(sums);
    scales_.push_back(select_scales(powers));
    int8_errors.push_back(estimate_int8_error(powers, scales_.back().key));
    const double score_power =
        std::inner_product(powers.queries.begin(), powers.queries.end(), powers.keys.begin(), 0.0);
    float16_errors.push_back(kFloat16Error * std::sqrt(score_power));
    fits_float16 = fits_float16 && is_in_float16_range(powers.keys) && is_in_float16_range(powers.values);
  }
  if (is_accurate(int8_errors)) return;
  type_ = fits_float16 && is_accurate(float16_errors) ? CacheType::float16 : CacheType::float32;
}

LayerCalibration::HeadPowers LayerCalibration::get_powers(const HeadSums& sums) const {
  const auto count = static_cast<double>(token_count_);
  HeadPowers powers;
  for (Index i = 0; i < format_.size; ++i) {
    const double key_power = sums.key_squares[i] / count;
    const double mean_power = sums.keys[i] * sums.keys[i] / (count * count);
    const double variance = std::max(key_power - mean_power, 0.0) * count / (count - 1);
    powers.queries.push_back(sums.query_squares[i] / count);
    powers.keys.push_back(key_power);
    // Latent pages have no reference key.
    powers.rounded_keys.push_back(format_.latent ? key_power : variance + kResidualMeanPower * mean_power);
    powers.values.push_back(sums.value_squares[i] / count);
  }
  // Later positions rotate each channel of a pair into the other.
  for (Index pair = 0; pair < rotary_pair_count_; ++pair) {
    const Index first = is_interleaved_ ? 2 * pair : pair;
    const Index second = is_interleaved_ ? first + 1 : first + rotary_pair_count_;
    for (Powers* channels : {&powers.queries, &powers.keys, &powers.rounded_keys})
      (*channels)[first] = (*channels)[second] = ((*channels)[first] + (*channels)[second]) / 2;
  }
  return powers;
}

// Keys that the graph rotated before this node are not scaled, because their pairs are unknown here. That
// includes the rotary part of a latent key.
ChannelScales LayerCalibration::select_scales(const HeadPowers& powers) const {
  const auto reduces_error = [&](const std::vector<float>& key_factors) {
    return kMinScalingGain * estimate_int8_error(powers, key_factors) < estimate_int8_error(powers, {});
  };
  const Index value_count = format_.parts[0].size;
  const std::vector<float> value_factors = compute_equalizing_factors(powers.values, value_count);
  ChannelScales scales;
  if (is_imbalanced(std::span(powers.values).first(value_count)) ||
      (format_.latent && reduces_error(value_factors))) {
    scales.value = value_factors;
  }
  if (format_.latent) {
    scales.key = scales.value;
  } else if (rotary_pair_count_ > 0) {
    std::vector<float> key_factors = compute_balancing_factors(powers.queries, powers.rounded_keys);
    if (reduces_error(key_factors)) scales.key = std::move(key_factors);
  }
  scales.query = compute_reciprocals(scales.key);
  scales.output = compute_reciprocals(scales.value);
  return scales;
}

double LayerCalibration::estimate_int8_error(const HeadPowers& powers,
                                             const std::vector<float>& key_factors) const {
  double variance = 0;
  for (const PagePart& part : std::span(format_.parts).first(format_.latent ? 2 : 1)) {
    double query_power = 0;
    double key_power = 0;
    for (Index i = part.first; i < part.first + part.size; ++i) {
      const double factor = key_factors.empty() ? 1 : key_factors[i];
      query_power += powers.queries[i] / (factor * factor);
      key_power += powers.rounded_keys[i] * (factor * factor) / static_cast<double>(part.size);
    }
    variance += query_power * key_power;
  }
  return std::sqrt(variance);
}

}  // namespace qmoe
