#include "ops/layers/index_scores.h"

#include <algorithm>

namespace qmoe {

void compute_index_scores(const Context& context, const IndexScores& index, float* scores) {
  constexpr Index kKeysPerTask = 20 * IndexerKeyCache::kPageKeyCount;  // amortizes transposing the queries
  const Index tasks_per_token = ceil_div(index.key_count, kKeysPerTask);
  const Index padded_head_count = round_up(index.head_count, kMaxLanes);
  context.pool.for_each(index.batch_size * index.token_count * tasks_per_token, [&](Index task) {
    const Index token = task / tasks_per_token;
    const IndexerKeyCache* const cache = index.token_caches.empty() ? nullptr : index.token_caches[token];
    const Index begin = task % tasks_per_token * kKeysPerTask;
    const Index task_end = std::min(begin + kKeysPerTask, index.key_count);
    const Index end = cache != nullptr ? std::clamp(cache->length(), begin, task_end) : task_end;
    float* const token_scores = scores + token * index.key_count;
    std::fill(token_scores + end, token_scores + task_end, 0.0F);
    if (begin == end) return;

    thread_local ScratchBuffer scratch;
    auto* const weights = scratch.allocate<float>((1 + index.key_size) * padded_head_count);
    float* const queries = weights + padded_head_count;
    std::fill_n(weights, (1 + index.key_size) * padded_head_count, 0.0F);
    for (Index head = 0; head < index.head_count; ++head) {
      const Index row = token * index.head_count + head;
      weights[head] = index.weights != nullptr ? index.weights[row] * index.scale : index.scale;
      for (Index i = 0; i < index.key_size; ++i)
        queries[i * padded_head_count + head] = index.queries[row * index.key_size + i];
    }
    const Index step = cache != nullptr ? IndexerKeyCache::kPageKeyCount : kKeysPerTask;
    for (Index first = begin; first < end; first += step) {
      const Index tensor_row = token / index.token_count * index.key_count + first;
      const float* const keys =
          cache != nullptr ? cache->get_key(first) : index.keys + tensor_row * index.key_size;
      context.kernels.layers.score_keys({
          .heads = padded_head_count,
          .size = index.key_size,
          .count = std::min(step, end - first),
          .queries = queries,
          .weights = weights,
          .keys = keys,
          .scores = token_scores + first,
      });
    }
  });
}

}  // namespace qmoe
