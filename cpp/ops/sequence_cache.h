// The state of one sequence in every layer of a session: KV pages, recurrent states and indexer keys.
#pragma once

#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "ops/attention/kv_cache.h"
#include "ops/layers/indexer_key_cache.h"

namespace qmoe {

// The fixed-size state of one recurrent or convolution layer. Copies share the buffer until one is updated.
class RecurrentState {
 public:
  struct Update {
    std::shared_ptr<const float[]> past;  // null at length 0
    float* present;                       // may be the buffer of `past`
  };

  explicit RecurrentState(Index value_count) : value_count_(value_count) {}

  // With `keep_snapshot`, the state at `past_length` stays available until the next update.
  Update prepare_update(Index past_length, Index token_count, bool keep_snapshot);
  // Keeps only the version at `length`, if there is one.
  void truncate(Index length);
  [[nodiscard]] Index get_rollback_length(Index length) const;
  [[nodiscard]] Index get_bytes() const;
  [[nodiscard]] Index value_count() const { return value_count_; }
  // Throws unless the current version is at `length`.
  [[nodiscard]] std::span<float> get_values(Index length) const;

 private:
  struct Version {
    std::shared_ptr<float[]> values;
    Index length = 0;
  };

  Index value_count_;
  Version current_;
  Version snapshot_;
};

// The caller tracks the sequence's length, and passes it to each run. A layer's key is its kernel's address.
class SequenceCache {
 public:
  explicit SequenceCache(CacheType type) : kv_cache_(type) {}
  // A copy-on-write copy that can continue from `length` tokens, without rollback snapshots.
  SequenceCache(const SequenceCache& source, Index length);

  KvCache& kv_cache() { return kv_cache_; }
  RecurrentState& get_recurrent_state(const void* layer_key, Index value_count);
  IndexerKeyCache& get_indexer_keys(const std::string& tensor_name) { return indexer_keys_[tensor_name]; }
  // The largest length, up to `length`, that every layer can continue from.
  [[nodiscard]] Index get_rollback_length(Index length) const;
  // A shared buffer is divided among its owners, so the sizes of several caches add up.
  [[nodiscard]] Index get_bytes() const;

  // Serialization, in cache_serialization.cc. The host copies these buffers to or from a file. Their order
  // and sizes follow from the model and the lengths alone, so no size is ever read from a file.
  using Buffers = std::vector<std::span<std::byte>>;
  // What the tokens from `begin` to `end` appended: the pages of layers without a window, and indexer keys.
  Buffers get_token_buffers(Index begin, Index end);
  // What later tokens overwrite or free: the recurrent states and the sliding windows at `length`.
  Buffers get_state_buffers(Index length);
  // Keeps the token buffers up to `kept_length`, and allocates unshared buffers for the rest of `length`
  // tokens and for the state. The cache must have run once, so that it has every layer.
  void prepare_restore(Index kept_length, Index length);

 private:
  KvCache kv_cache_;
  std::map<const void*, RecurrentState> recurrent_states_;
  std::vector<const void*> recurrent_order_;  // the keys, in execution order
  std::map<std::string, IndexerKeyCache> indexer_keys_;
};

}  // namespace qmoe
