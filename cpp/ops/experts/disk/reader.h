// Reads stored experts into a fixed set of buffers, on dedicated I/O threads.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "ops/experts/disk/stored.h"

namespace qmoe {

// Not thread-safe. Requests are issued in FIFO order.
class ExpertReader {
 public:
  // The number of buffers of `buffer_bytes` each.
  static Index get_buffer_count(Index buffer_bytes);

  // With `resident`, the buffers' pages are faulted in immediately.
  ExpertReader(Index buffer_bytes, bool resident);
  ExpertReader(const ExpertReader&) = delete;
  ExpertReader& operator=(const ExpertReader&) = delete;
  ~ExpertReader();

  // Starts reading `expert`, unless it was requested already. Returns false if no buffer is free.
  bool request(const StoredExperts& layer, Index expert);
  [[nodiscard]] bool was_requested(const StoredExperts& layer, Index expert);
  [[nodiscard]] bool is_complete(const StoredExperts& layer, Index expert);
  // Returns the buffer of a requested expert, which is valid until it is released. Throws if a read failed.
  const std::byte* wait(const StoredExperts& layer, Index expert);
  // Frees the buffers of the experts that match `predicate`, and cancels their queued reads.
  void release(const std::function<bool(const StoredExperts& layer, Index expert)>& predicate);

  [[nodiscard]] Index bytes_read();

 private:
  struct Buffer {
    std::byte* memory = nullptr;
    const StoredExperts* layer = nullptr;  // null once it is released
    Index expert = 0;
    Index pending_read_count = 0;  // can be nonzero after the release
    std::exception_ptr error = nullptr;
  };
  struct QueueItem {
    ReadRequest read;
    Buffer* buffer;
  };

  Buffer* find(const StoredExperts& layer, Index expert);
  void process_requests();
  void stop();

  Pages pages_;
  std::vector<Buffer> buffers_;
  std::mutex mutex_;
  std::condition_variable requested_;
  std::condition_variable finished_;
  std::deque<QueueItem> queue_;
  Index bytes_read_ = 0;
  bool is_stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace qmoe
