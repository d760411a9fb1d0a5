// The buffers of a SequenceCache that a host saves and restores.
#include <algorithm>

#include "ops/context.h"
#include "ops/sequence_cache.h"

namespace qmoe {
namespace {

// The first page that a query at `position` attends to.
Index get_first_visible_page(Index position, Index window) {
  return window > 0 ? std::max<Index>(0, position + 1 - window) / kPageKeys : 0;
}

void append_buffers(SequenceCache::Buffers& buffers, const SequenceCache::Buffers& source) {
  buffers.insert(buffers.end(), source.begin(), source.end());
}

}  // namespace

std::vector<std::span<std::byte>> LayerCache::get_pages(Index begin, Index end) const {
  const Index first_page = std::max(begin / kPageKeys, get_first_visible_page(end, window_));
  require(first_page >= first_page_ && end <= length_, "the cache holds tokens ", first_page_ * kPageKeys,
          " to ", length_, ", expected ", first_page * kPageKeys, " to ", end);
  std::vector<std::span<std::byte>> pages;
  for (Index index = first_page; index * kPageKeys < end; ++index)
    pages.emplace_back(page(index, 0), heads_ * format_.bytes);
  return pages;
}

void LayerCache::prepare_restore(Index kept_length, Index length) {
  if (!has_window()) return prepare_append(kept_length, length - kept_length);
  const Index first_page = get_first_visible_page(length, window_);
  prepare_append(0, length - first_page * kPageKeys);
  first_page_ = first_page;
  length_ = length;
}

std::vector<LayerCache*> KvCache::get_layers() {
  std::vector<LayerCache*> layers;
  layers.reserve(layer_order_.size());
  for (const LayerCalibration* key : layer_order_) layers.push_back(&layers_.at(key));
  return layers;
}

std::span<float> RecurrentState::get_values(Index length) const {
  require(length > 0 && length == current_.length, "the recurrent state is at length ", current_.length,
          ", expected ", length);
  return {current_.values.get(), static_cast<size_t>(value_count_)};
}

SequenceCache::Buffers SequenceCache::get_token_buffers(Index begin, Index end) {
  require(begin >= 0 && begin <= end, "the token range is ", begin, " to ", end);
  Buffers buffers;
  for (const LayerCache* layer : kv_cache_.get_layers()) {
    if (!layer->has_window()) append_buffers(buffers, layer->get_pages(begin, end));
  }
  constexpr Index kPageKeyCount = IndexerKeyCache::kPageKeyCount;
  for (const auto& [tensor_name, keys] : indexer_keys_) {
    require(end <= keys.length(), "the indexer cache holds ", keys.length(), " keys, expected ", end);
    for (Index index = begin; index < end;) {
      const Index key_count = std::min(end - index, kPageKeyCount - index % kPageKeyCount);
      const std::span values(const_cast<float*>(keys.get_key(index)), key_count * keys.key_size());
      buffers.push_back(std::as_writable_bytes(values));
      index += key_count;
    }
  }
  return buffers;
}

SequenceCache::Buffers SequenceCache::get_state_buffers(Index length) {
  Buffers buffers;
  for (const LayerCache* layer : kv_cache_.get_layers()) {
    if (layer->has_window()) append_buffers(buffers, layer->get_pages(0, length));
  }
  for (const void* key : recurrent_order_)
    buffers.push_back(std::as_writable_bytes(recurrent_states_.at(key).get_values(length)));
  return buffers;
}

void SequenceCache::prepare_restore(Index kept_length, Index length) {
  require(kept_length >= 0 && kept_length <= length && length <= INT32_MAX && kept_length % kPageKeys == 0 &&
              length % kPageKeys == 0,
          "kept_length is ", kept_length, " and length is ", length, "; expected ascending multiples of ",
          kPageKeys);
  for (LayerCache* layer : kv_cache_.get_layers()) layer->prepare_restore(kept_length, length);
  for (auto& [layer_key, state] : recurrent_states_) {
    state = RecurrentState(state.value_count());
    if (length > 0) state.prepare_update(0, length, false);
  }
  for (auto& [tensor_name, keys] : indexer_keys_) {
    const std::vector<float> zeros(keys.key_size());
    keys.append_keys(kept_length, zeros.data(), 0, keys.key_size());
    while (keys.length() < length) keys.append_keys(keys.length(), zeros.data(), 1, keys.key_size());
  }
}

}  // namespace qmoe
