#include "ops/sequence_cache.h"

#include <new>
#include <utility>

#include "ops/context.h"

namespace qmoe {
namespace {

std::shared_ptr<float[]> allocate_state(Index value_count) {
  constexpr std::align_val_t kAlignment{kCacheLine};
  return {new (kAlignment) float[value_count], [](float* values) { operator delete[](values, kAlignment); }};
}

}  // namespace

RecurrentState::Update RecurrentState::prepare_update(Index past_length, Index token_count,
                                                      bool keep_snapshot) {
  require(get_rollback_length(past_length) == past_length, "the recurrent state is at length ",
          current_.length, " and cannot continue from length ", past_length);
  if (past_length != current_.length) std::swap(current_, snapshot_);
  const bool needs_snapshot = keep_snapshot && past_length > 0;
  std::shared_ptr<float[]> present;
  if (!needs_snapshot && current_.values.use_count() == 1) {
    present = current_.values;
  } else {
    present = snapshot_.values.use_count() == 1 ? snapshot_.values : allocate_state(value_count_);
  }
  const Version past = std::exchange(current_, {present, past_length + token_count});
  snapshot_ = needs_snapshot ? past : Version{};
  return {past_length > 0 ? past.values : nullptr, present.get()};
}

void RecurrentState::truncate(Index length) {
  if (current_.length != length) current_ = snapshot_.length == length ? snapshot_ : Version{};
  snapshot_ = {};
}

Index RecurrentState::get_rollback_length(Index length) const {
  if (current_.length <= length) return current_.length;
  return snapshot_.length <= length ? snapshot_.length : 0;
}

Index RecurrentState::get_bytes() const {
  Index bytes = 0;
  for (const Version* version : {&current_, &snapshot_}) {
    if (version->values) bytes += value_count_ * Index{sizeof(float)} / version->values.use_count();
  }
  return bytes;
}

SequenceCache::SequenceCache(const SequenceCache& source, Index length) : SequenceCache(source) {
  for (auto& [layer_key, state] : recurrent_states_) state.truncate(length);
}

RecurrentState& SequenceCache::get_recurrent_state(const void* layer_key, Index value_count) {
  if (!recurrent_states_.contains(layer_key)) recurrent_order_.push_back(layer_key);
  RecurrentState& state = recurrent_states_.try_emplace(layer_key, value_count).first->second;
  require(state.value_count() == value_count, "the cache holds a recurrent state of ", state.value_count(),
          " values, expected ", value_count);
  return state;
}

Index SequenceCache::get_rollback_length(Index length) const {
  // After a failed run the layers hold different lengths, so iterate to one that all of them have.
  for (Index previous = -1; length != previous;) {
    previous = length;
    for (const auto& [layer_key, state] : recurrent_states_) length = state.get_rollback_length(length);
  }
  return length >= kv_cache_.get_min_length() ? length : 0;
}

Index SequenceCache::get_bytes() const {
  Index bytes = kv_cache_.bytes();
  for (const auto& [layer_key, state] : recurrent_states_) bytes += state.get_bytes();
  for (const auto& [tensor_name, keys] : indexer_keys_) bytes += keys.get_bytes();
  return bytes;
}

}  // namespace qmoe
