#include "ops/layers/indexer_key_cache.h"

#include <algorithm>

#include "ops/context.h"

namespace qmoe {

void IndexerKeyCache::append_keys(Index past_length, const float* keys, Index key_count, Index key_size) {
  require(past_length == 0 || (past_length <= length_ && key_size == key_size_), "the indexer cache holds ",
          length_, " keys of size ", key_size_, " and cannot continue from ", past_length, " of size ",
          key_size);
  key_size_ = key_size;
  length_ = past_length;
  pages_.resize(ceil_div(past_length, kPageKeyCount));
  for (const float* const end = keys + key_count * key_size; keys < end; keys += key_size, ++length_) {
    const Index offset = length_ % kPageKeyCount * key_size;
    if (offset == 0 || pages_.back().use_count() > 1) {
      const std::shared_ptr<float[]> page(new float[kPageKeyCount * key_size]);
      if (offset == 0) pages_.emplace_back();
      std::copy_n(pages_.back().get(), offset, page.get());
      pages_.back() = page;
    }
    std::copy_n(keys, key_size, pages_.back().get() + offset);
  }
}

Index IndexerKeyCache::get_bytes() const {
  Index bytes = 0;
  for (const auto& page : pages_)
    bytes += kPageKeyCount * key_size_ * Index{sizeof(float)} / page.use_count();
  return bytes;
}

}  // namespace qmoe
