// A sequence's keys and values, kept by the library in pages.
//
// Growing adds a page and copies nothing. A copy of a cache shares its pages until one of the two writes.
#pragma once

#include <map>
#include <memory>
#include <span>
#include <vector>

#include "kernels/attention/interface.h"
#include "ops/attention/calibration.h"

namespace qmoe {

PageFormat get_page_format(CacheType type, Index head_size, bool latent);

// Copies a token between two pages of latent attention.
void copy_token(const PageFormat& format, const std::byte* from, Index from_slot, std::byte* to,
                Index to_slot);

// The pages of one attention layer. Each holds kPageKeys tokens of every head.
class LayerCache {
 public:
  LayerCache(const PageFormat& format, Index heads, Index window, LayerCalibration& calibration)
      : format_(format), heads_(heads), window_(window), calibration_(&calibration) {}

  [[nodiscard]] LayerCalibration& calibration() const { return *calibration_; }
  // Only int8 pages are scaled.
  [[nodiscard]] const ChannelScales& get_scales(Index head) const;

  [[nodiscard]] const PageFormat& format() const { return format_; }
  // Truncates to `past` tokens, frees the pages before the window, and allocates pages for `tokens` more.
  void prepare_append(Index past, Index tokens);
  [[nodiscard]] std::byte* page(Index page_index, Index head) const {
    return pages_[page_index - first_page_].get() + head * format_.bytes;
  }
  // The smallest nonzero length that the cache can be truncated to.
  [[nodiscard]] Index get_min_length() const {
    return first_page_ > 0 ? first_page_ * kPageKeys + window_ - 1 : 0;
  }
  // A shared page's bytes are divided among its owners, so that the sizes of several caches add up.
  [[nodiscard]] Index bytes() const;

  // For serialization: see SequenceCache.
  [[nodiscard]] bool has_window() const { return window_ > 0; }
  void prepare_restore(Index kept_length, Index length);
  // The pages of the tokens from `begin` to `end` that a query at position `end` attends to.
  [[nodiscard]] std::vector<std::span<std::byte>> get_pages(Index begin, Index end) const;

 private:
  [[nodiscard]] std::shared_ptr<std::byte[]> allocate_page() const;

  PageFormat format_;
  Index heads_;
  Index window_;                   // 0: none
  LayerCalibration* calibration_;  // owned by the layer's kernel
  Index length_ = 0;
  Index first_page_ = 0;
  std::vector<std::shared_ptr<std::byte[]>> pages_;
};

class KvCache {
 public:
  explicit KvCache(CacheType type) : type_(type) {}

  // The pages of the layer that `calibration` identifies. They start empty.
  LayerCache& layer(LayerCalibration& calibration, Index heads, Index head_size, bool latent, Index window);
  [[nodiscard]] Index get_min_length() const;
  [[nodiscard]] Index bytes() const;
  // In execution order, which unlike their keys is the same in every process.
  std::vector<LayerCache*> get_layers();

  // Between these two calls, each layer that runs with this cache records statistics and outputs zeros. The
  // result applies to all later caches of the session, and this one must be discarded.
  void begin_calibration() { is_calibrating_ = true; }
  // Returns the selected type of each layer, in execution order.
  std::vector<CacheType> finish_calibration();
  [[nodiscard]] bool is_calibrating() const { return is_calibrating_; }

 private:
  CacheType type_;
  std::map<const LayerCalibration*, LayerCache> layers_;
  std::vector<const LayerCalibration*> layer_order_;
  bool is_calibrating_ = false;
  std::vector<LayerCalibration*> recording_layers_;
};

}  // namespace qmoe
