#include "ops/attention/kv_cache.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <new>
#include <utility>

#include "ops/context.h"

namespace qmoe {

PageFormat get_page_format(CacheType type, Index head_size, bool latent) {
  if (type == CacheType::automatic) type = CacheType::int8;  // the estimate before calibration
  PageFormat format{type, head_size, latent, round_up(head_size, kMaxLanes), {}, 0, 0};
  if (type != CacheType::int8) {
    const Index rows = kPageKeys * head_size * (type == CacheType::float16 ? 2 : 4);
    format.values_offset = latent ? 0 : rows;
    format.bytes = format.values_offset + rows;
    return format;
  }
  // Every published latent is a power of two wide, and its rotary key narrower.
  const auto latent_size = static_cast<Index>(std::bit_floor(static_cast<size_t>(head_size)));
  const Index first_size = latent && head_size > kMaxLanes ? latent_size : head_size;
  const Index second_size = latent ? head_size - first_size : head_size;
  format.parts[0] = {0, first_size, round_up(first_size, kMaxLanes), 0};
  format.parts[1] = {latent ? first_size : 0, second_size, round_up(second_size, kMaxLanes),
                     format.parts[0].end()};
  format.bytes = format.parts[1].end() + (latent ? 0 : (kPageKeys + format.width) * 4);
  return format;
}

void copy_token(const PageFormat& format, const std::byte* from, Index from_slot, std::byte* to,
                Index to_slot) {
  if (format.type != CacheType::int8) {
    const Index row = format.bytes / kPageKeys;
    std::memcpy(to + to_slot * row, from + from_slot * row, row);
    return;
  }
  // Scales and codes alike are rows of one word for each token.
  for (Index offset = 0, end = format.bytes; offset < end; offset += kPageKeys * 4)
    std::memcpy(to + offset + to_slot * 4, from + offset + from_slot * 4, 4);
}

void LayerCache::prepare_append(Index past, Index tokens) {
  require(past == 0 || (past >= get_min_length() && past <= length_),
          "the KV cache can resume from a length of ", get_min_length(), " to ", length_, " tokens; got ",
          past);
  if (past == 0) first_page_ = 0;
  pages_.resize(ceil_div(past, kPageKeys) - first_page_);
  length_ = past;
  if (window_ > 0) {
    const Index expired_count = std::max<Index>(0, past + 1 - window_) / kPageKeys - first_page_;
    pages_.erase(pages_.begin(), pages_.begin() + expired_count);
    first_page_ += expired_count;
  }
  if (past % kPageKeys != 0 && pages_.back().use_count() > 1) {
    std::shared_ptr<std::byte[]> copy = allocate_page();
    std::copy_n(pages_.back().get(), heads_ * format_.bytes, copy.get());
    pages_.back() = std::move(copy);
  }
  while ((first_page_ + std::ssize(pages_)) * kPageKeys < past + tokens) pages_.push_back(allocate_page());
  length_ = past + tokens;
}

const ChannelScales& LayerCache::get_scales(Index head) const {
  const std::vector<ChannelScales>& scales = calibration_->scales();
  return format_.type == CacheType::int8 && head < std::ssize(scales) ? scales[head] : kNoScales;
}

Index LayerCache::bytes() const {
  Index total = 0;
  for (const auto& page : pages_) total += heads_ * format_.bytes / page.use_count();
  return total;
}

std::shared_ptr<std::byte[]> LayerCache::allocate_page() const {
  constexpr std::align_val_t kAligned{kCacheLine};
  return {new (kAligned) std::byte[heads_ * format_.bytes](),
          [](std::byte* page) { operator delete[](page, kAligned); }};
}

LayerCache& KvCache::layer(LayerCalibration& calibration, Index heads, Index head_size, bool latent,
                           Index window) {
  if (is_calibrating_ && !layers_.contains(&calibration)) {
    calibration.begin_recording(get_page_format(CacheType::int8, head_size, latent), heads);
    recording_layers_.push_back(&calibration);
  }
  if (!layers_.contains(&calibration)) layer_order_.push_back(&calibration);
  const PageFormat format =
      get_page_format(type_ == CacheType::automatic ? calibration.type() : type_, head_size, latent);
  LayerCache& layer_cache =
      layers_.try_emplace(&calibration, format, heads, window, calibration).first->second;
  require(layer_cache.format().size == head_size && layer_cache.format().latent == latent,
          "the KV cache was created for a different head_size");
  return layer_cache;
}

std::vector<CacheType> KvCache::finish_calibration() {
  is_calibrating_ = false;
  std::vector<CacheType> types;
  for (LayerCalibration* layer : std::exchange(recording_layers_, {})) {
    layer->finish_recording();
    types.push_back(layer->type());
  }
  return types;
}

Index KvCache::get_min_length() const {
  Index length = 0;
  for (const auto& [owner, layer] : layers_) length = std::max(length, layer.get_min_length());
  return length;
}

Index KvCache::bytes() const {
  Index total = 0;
  for (const auto& [owner, layer] : layers_) total += layer.bytes();
  return total;
}

}  // namespace qmoe
