// The C functions behind custom_ops/native/sequence_cache.py.
#include "ops/sequence_cache.h"

#include <algorithm>

#include "c_api/status.h"

using qmoe::CacheType;
using qmoe::SequenceCache;
using qmoe::Status;

QMOE_EXPORT SequenceCache* QmoeCacheCreate(int type, Status* status) {
  return catch_into(status, [&] { return new SequenceCache(static_cast<CacheType>(type)); });
}

QMOE_EXPORT SequenceCache* QmoeCacheCopy(const SequenceCache* cache, int64_t length, Status* status) {
  return catch_into(status, [&] { return new SequenceCache(*cache, length); });
}

// Writes an (address, size) pair for at most `capacity` buffers, and returns the number of buffers.
QMOE_EXPORT int64_t QmoeCacheGetBuffers(SequenceCache* cache, bool is_state, int64_t begin, int64_t end,
                                        int64_t* pairs, int64_t capacity, Status* status) {
  return catch_into(status, [&] {
    const auto buffers = is_state ? cache->get_state_buffers(end) : cache->get_token_buffers(begin, end);
    for (int64_t i = 0; i < capacity && i < std::ssize(buffers); ++i) {
      pairs[2 * i] = reinterpret_cast<intptr_t>(buffers[i].data());
      pairs[2 * i + 1] = std::ssize(buffers[i]);
    }
    return std::ssize(buffers);
  });
}

QMOE_EXPORT void QmoeCachePrepareRestore(SequenceCache* cache, int64_t kept_length, int64_t length,
                                         Status* status) {
  catch_into(status, [&] { cache->prepare_restore(kept_length, length); });
}

QMOE_EXPORT void QmoeCacheFree(SequenceCache* cache) { delete cache; }

QMOE_EXPORT void QmoeCacheBeginCalibration(SequenceCache* cache) { cache->kv_cache().begin_calibration(); }

// Writes the CacheType of at most `capacity` layers, and returns how many it wrote.
QMOE_EXPORT int64_t QmoeCacheFinishCalibration(SequenceCache* cache, uint8_t* types, int64_t capacity,
                                               Status* status) {
  return catch_into(status, [&] {
    const std::vector<CacheType> selected = cache->kv_cache().finish_calibration();
    const int64_t count = std::min<int64_t>(capacity, std::ssize(selected));
    for (int64_t i = 0; i < count; ++i) types[i] = static_cast<uint8_t>(selected[i]);
    return count;
  });
}

QMOE_EXPORT int64_t QmoeCacheGetRollbackLength(const SequenceCache* cache, int64_t length) {
  return cache->get_rollback_length(length);
}

QMOE_EXPORT int64_t QmoeCacheGetBytes(const SequenceCache* cache) { return cache->get_bytes(); }

QMOE_EXPORT int64_t QmoeGetHeadBytesPerToken(int type, int64_t head_size, bool is_latent) {
  return qmoe::get_page_format(static_cast<CacheType>(type), head_size, is_latent).bytes / qmoe::kPageKeys;
}
