#include "ops/experts/disk/prefetch_predictor.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace qmoe {
namespace {

// A misprediction wastes disk bandwidth, so a rank is prefetched only while it has this accuracy.
constexpr float kMinAccuracy = 0.6F;
constexpr float kLearningRate = 1.0F / 16;
constexpr float kInitialAccuracy = 0.7F;

}  // namespace

PrefetchPredictor::PrefetchPredictor(std::shared_ptr<const DenseWeights> router, Index k)
    : router_(std::move(router)), accuracy_(k, kInitialAccuracy) {}

std::vector<int32_t> PrefetchPredictor::predict(const Context& context, const float* hidden, Index tokens,
                                                Index width, const std::function<bool(Index)>& is_missing) {
  predictions_.clear();
  if (tokens > kMaxTokens || width < router_->k()) return {};  // the experts' rows may be padded
  const Index experts = router_->n();
  std::vector<float> scores(tokens * experts);
  matmul(context, *router_, {hidden, width, 0}, tokens, {scores.data(), experts, 0});
  if (std::ranges::any_of(scores, [](float score) { return std::isnan(score); })) return {};

  std::vector<int32_t> order(experts);
  for (Index t = 0; t < tokens; ++t) {
    std::iota(order.begin(), order.end(), 0);
    std::ranges::partial_sort(order, order.begin() + std::ssize(accuracy_), std::greater{},
                              [&](int32_t expert) { return scores[t * experts + expert]; });
    for (Index rank = 0; rank < std::ssize(accuracy_); ++rank) {
      if (is_missing(order[rank])) predictions_.push_back({order[rank], rank});
    }
  }
  std::ranges::sort(predictions_, {}, &Prediction::rank);
  std::vector<int32_t> predicted;
  for (const auto [expert, rank] : predictions_) {
    if (accuracy_[rank] >= kMinAccuracy) predicted.push_back(expert);
  }
  return predicted;
}

void PrefetchPredictor::update_accuracy(std::span<const Index> rows) {
  for (const auto [expert, rank] : predictions_)
    accuracy_[rank] += ((rows[expert] > 0 ? 1.0F : 0.0F) - accuracy_[rank]) * kLearningRate;
  predictions_.clear();
}

}  // namespace qmoe
