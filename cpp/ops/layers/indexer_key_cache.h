// One sequence's keys in one sparse-attention indexer. Copies share a page until one of them writes to it.
#pragma once

#include <memory>
#include <vector>

#include "kernels/kernels.h"

namespace qmoe {

class IndexerKeyCache {
 public:
  static constexpr Index kPageKeyCount = 50;  // a multiple of the scoring kernels' tile sizes

  // Discards the keys from index `past_length` on, and appends `keys`, which is [key_count, key_size].
  void append_keys(Index past_length, const float* keys, Index key_count, Index key_size);
  // The keys from `index` to the end of its page are contiguous.
  [[nodiscard]] const float* get_key(Index index) const {
    return pages_[index / kPageKeyCount].get() + index % kPageKeyCount * key_size_;
  }
  [[nodiscard]] Index length() const { return length_; }
  [[nodiscard]] Index key_size() const { return key_size_; }
  [[nodiscard]] Index get_bytes() const;

 private:
  Index length_ = 0;
  Index key_size_ = 0;
  std::vector<std::shared_ptr<float[]>> pages_;
};

}  // namespace qmoe
