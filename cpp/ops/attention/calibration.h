// Selects a layer's cache type and channel scales from the statistics of its queries, keys and values.
//
// A model is calibrated once, on fixed tokens, before any sequence runs. The result is then constant, so a
// token's bits do not depend on its batch or chunk.
#pragma once

#include <vector>

#include "kernels/attention/interface.h"

namespace qmoe {

struct Attention;

// Per-channel multipliers of one key/value head. `query` is the reciprocal of `key`, and `output` of `value`,
// so they change nothing in exact arithmetic. An empty vector stands for all ones.
struct ChannelScales {
  std::vector<float> key;
  std::vector<float> query;
  std::vector<float> value;
  std::vector<float> output;
};

inline const ChannelScales kNoScales;

// Returns `row` if `factors` is empty; else writes the product to `scaled`, which may be `row`.
const float* scale_channels(const float* row, const std::vector<float>& factors, float* scaled);

// Without calibration, a layer is int8 with no scales.
class LayerCalibration {
 public:
  void begin_recording(const PageFormat& int8_format, Index kv_head_count);
  // Accumulates the statistics of the new tokens. The result does not depend on how tokens are chunked.
  void record_tokens(const Attention& attention);
  void finish_recording();

  [[nodiscard]] bool is_recording() const { return !sums_.empty(); }
  [[nodiscard]] CacheType type() const { return type_; }
  // For each key/value head; empty before calibration.
  [[nodiscard]] const std::vector<ChannelScales>& scales() const { return scales_; }

 private:
  // Per channel, over all recorded tokens. Queries include the softmax scale, and are averaged over the
  // group.
  struct HeadSums {
    std::vector<double> query_squares;
    std::vector<double> keys;
    std::vector<double> key_squares;
    std::vector<double> value_squares;
  };
  struct HeadPowers;

  [[nodiscard]] HeadPowers get_powers(const HeadSums& sums) const;
  [[nodiscard]] ChannelScales select_scales(const HeadPowers& powers) const;
  [[nodiscard]] double estimate_int8_error(const HeadPowers& powers,
                                           const std::vector<float>& key_factors) const;

  PageFormat format_{};
  std::vector<HeadSums> sums_;
  Index token_count_ = 0;
  Index rotary_pair_count_ = 0;
  bool is_interleaved_ = false;
  CacheType type_ = CacheType::int8;
  std::vector<ChannelScales> scales_;
};

}  // namespace qmoe
