#include "ops/experts/disk/reader.h"

#include <algorithm>

namespace qmoe {
namespace {

// Enough for one token's experts in this layer and the next, and to keep the disk busy during a GEMM.
constexpr Index kBufferedBytes = Index{128} << 20;
constexpr Index kMinBufferCount = 2;
constexpr Index kMaxBufferCount = 32;

// The I/O depth. The operating system splits each read into several device requests.
constexpr int kThreadCount = 8;

}  // namespace

Index ExpertReader::get_buffer_count(Index buffer_bytes) {
  return std::clamp(kBufferedBytes / buffer_bytes, kMinBufferCount, kMaxBufferCount);
}

ExpertReader::ExpertReader(Index buffer_bytes, bool resident) : buffers_(get_buffer_count(buffer_bytes)) {
  pages_ = allocate_pages(buffers_.size() * buffer_bytes);
  if (resident) std::fill_n(pages_.get(), buffers_.size() * buffer_bytes, std::byte{});
  for (Index i = 0; i < std::ssize(buffers_); ++i) buffers_[i].memory = pages_.get() + i * buffer_bytes;
  try {
    for (int i = 0; i < kThreadCount; ++i) threads_.emplace_back([this] { process_requests(); });
  } catch (...) {
    stop();
    throw;
  }
}

ExpertReader::~ExpertReader() { stop(); }

void ExpertReader::stop() {
  {
    const std::scoped_lock lock(mutex_);
    is_stopping_ = true;
  }
  requested_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

ExpertReader::Buffer* ExpertReader::find(const StoredExperts& layer, Index expert) {
  for (Buffer& buffer : buffers_) {
    if (buffer.layer == &layer && buffer.expert == expert) return &buffer;
  }
  return nullptr;
}

bool ExpertReader::request(const StoredExperts& layer, Index expert) {
  std::unique_lock lock(mutex_);
  if (find(layer, expert) != nullptr) return true;
  if (std::ranges::count(buffers_, nullptr, &Buffer::layer) == 0) return false;
  auto buffer = buffers_.end();
  finished_.wait(lock, [&] {
    buffer = std::ranges::find_if(
        buffers_, [](const Buffer& b) { return b.layer == nullptr && b.pending_read_count == 0; });
    return buffer != buffers_.end();
  });
  *buffer = {buffer->memory, &layer, expert};
  for (const ReadRequest& read : layer.plan_reads(expert, buffer->memory)) {
    queue_.push_back({read, &*buffer});
    ++buffer->pending_read_count;
  }
  lock.unlock();
  requested_.notify_all();
  return true;
}

bool ExpertReader::was_requested(const StoredExperts& layer, Index expert) {
  const std::scoped_lock lock(mutex_);
  return find(layer, expert) != nullptr;
}

bool ExpertReader::is_complete(const StoredExperts& layer, Index expert) {
  const std::scoped_lock lock(mutex_);
  const Buffer* const buffer = find(layer, expert);
  return buffer != nullptr && buffer->pending_read_count == 0;
}

const std::byte* ExpertReader::wait(const StoredExperts& layer, Index expert) {
  std::unique_lock lock(mutex_);
  const Buffer* const buffer = find(layer, expert);
  if (buffer == nullptr)
    throw std::logic_error("ExpertReader::wait was called for an expert that was not requested");
  finished_.wait(lock, [&] { return buffer->pending_read_count == 0; });
  if (buffer->error) std::rethrow_exception(buffer->error);
  return buffer->memory;
}

void ExpertReader::release(const std::function<bool(const StoredExperts&, Index)>& predicate) {
  const std::scoped_lock lock(mutex_);
  for (Buffer& buffer : buffers_) {
    if (buffer.layer == nullptr || !predicate(*buffer.layer, buffer.expert)) continue;
    buffer.layer = nullptr;
    buffer.pending_read_count -=
        std::erase_if(queue_, [&](const QueueItem& item) { return item.buffer == &buffer; });
  }
}

Index ExpertReader::bytes_read() {
  const std::scoped_lock lock(mutex_);
  return bytes_read_;
}

void ExpertReader::process_requests() {
  std::unique_lock lock(mutex_);
  while (true) {
    requested_.wait(lock, [&] { return is_stopping_ || !queue_.empty(); });
    if (is_stopping_) return;
    const auto [read, buffer] = queue_.front();
    queue_.pop_front();
    lock.unlock();
    std::exception_ptr error;
    try {
      read.file->read(read.offset, read.bytes, read.destination);
    } catch (...) {
      error = std::current_exception();
    }
    lock.lock();
    bytes_read_ += read.bytes;
    if (error) buffer->error = std::move(error);
    if (--buffer->pending_read_count == 0) finished_.notify_all();
  }
}

}  // namespace qmoe
