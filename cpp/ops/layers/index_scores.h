// The scores by which a sparse-attention indexer selects keys, computed without a score matrix per head.
#pragma once

#include <span>

#include "ops/context.h"
#include "ops/layers/indexer_key_cache.h"

namespace qmoe {

// scores[token][key] = scale * sum over heads of weights[token][head] * relu(dot(queries[token][head],
// keys[key]))
struct IndexScores {
  Index batch_size, token_count, head_count, key_size, key_count;
  const float* queries;  // [batch_size, token_count, head_count, key_size]
  const float* keys;     // [batch_size, key_count, key_size]
  const float* weights;  // [batch_size, token_count, head_count], or null for ones
  float scale;
  // If not empty, replaces `keys` with a cache for each token. Scores beyond a cache's length are zero.
  std::span<const IndexerKeyCache* const> token_caches = {};
};

void compute_index_scores(const Context& context, const IndexScores& index, float* scores);

}  // namespace qmoe
