// Predicts which experts a layer will select, while the previous layer runs.
//
// A layer changes the hidden state only slightly, so a router gives similar scores for the previous layer's
// input. A prediction only determines what is prefetched, and never changes a result.
//
// A layer changes the hidden state only a little, so its router gives much the same answer for the input of
// the layer before. A guess only decides what is read early, and never changes a result.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "ops/gemm/matmul.h"

namespace qmoe {

class PrefetchPredictor {
 public:
  // For more tokens, a layer has enough reads of its own to keep the disk busy.
  static constexpr Index kMaxTokens = 4;

  // `router` computes a score per expert, and each token selects the top `k`.
  PrefetchPredictor(std::shared_ptr<const DenseWeights> router, Index k);

  // The predicted experts for which `is_missing` is true, most likely first. `hidden` is [tokens][width].
  std::vector<int32_t> predict(const Context& context, const float* hidden, Index tokens, Index width,
                               const std::function<bool(Index expert)>& is_missing);
  // Compares the last prediction with `rows`, the actual row count of each expert.
  void update_accuracy(std::span<const Index> rows);

 private:
  struct Prediction {
    int32_t expert;
    Index rank;
  };

  std::shared_ptr<const DenseWeights> router_;
  std::vector<float> accuracy_;  // moving average, per rank
  std::vector<Prediction> predictions_;
};

}  // namespace qmoe
