// Device memory. Its addresses cannot be touched, so host code that reads one crashes as it would on a
// device. Copies are checked against the allocation's bounds, and use a shadow that lies behind it.
#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>

#include "events.h"

namespace cuda_mock {
namespace {

constexpr size_t kPage = 4096;
constexpr size_t kLargestStoredCopy = 1 << 20;  // weights are never read back, and would fill the host

struct Heap {
  std::mutex mutex;
  std::map<const char*, size_t> sizes;
  size_t used = 0;
  size_t capacity = size_t{80} << 30;
};

Heap& get_heap() {
  static auto* const instance = new Heap;
  return *instance;
}

size_t round_up_to_pages(size_t bytes) { return (bytes / kPage + 1) * kPage; }

struct Location {
  char* bytes;  // that the host may touch
  bool on_device;
  bool fits;
};

Location locate(const void* pointer, size_t bytes) {
  auto* const address = static_cast<char*>(const_cast<void*>(pointer));
  const std::scoped_lock lock(get_heap().mutex);
  auto block = get_heap().sizes.upper_bound(address);
  if (block == get_heap().sizes.begin()) return {address, false, true};
  const auto [start, size] = *--block;
  if (address >= start + round_up_to_pages(size)) return {address, false, true};
  return {address + round_up_to_pages(size), true, address + bytes <= start + size};
}

cudaError_t record_fault(const std::string& what) {
  record("fault", what);
  return cudaErrorInvalidValue;
}

cudaError_t copy(void* target, const void* source, size_t bytes, cudaMemcpyKind kind) {
  if (bytes == 0) return cudaSuccess;
  const Location to = locate(target, bytes);
  const Location from = locate(source, bytes);
  if (!to.fits || !from.fits) return record_fault("a copy past the end of an allocation");
  const auto actual = static_cast<cudaMemcpyKind>(2 * from.on_device + to.on_device);
  if (kind != cudaMemcpyDefault && kind != actual)
    return record_fault("a copy in another direction than declared");
  constexpr const char* kKinds[] = {"host_copy", "upload", "download", "device_copy"};
  if (is_capturing()) return capture(kKinds[actual], cudaGraphNodeTypeMemcpy, actual), cudaSuccess;
  record(kKinds[actual], std::to_string(bytes));
  if (bytes <= kLargestStoredCopy || !to.on_device) std::memmove(to.bytes, from.bytes, bytes);
  return cudaSuccess;
}

}  // namespace
}  // namespace cuda_mock

using namespace cuda_mock;

extern "C" {

size_t mock_device_bytes() { return get_heap().used; }
void mock_set_free_bytes(size_t bytes) { get_heap().capacity = get_heap().used + bytes; }

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  if (is_capturing()) return record_fault("cudaMalloc during capture");
  const std::scoped_lock lock(get_heap().mutex);
  if (get_heap().used + bytes > get_heap().capacity) return cudaErrorMemoryAllocation;
  const size_t span = round_up_to_pages(bytes);
  auto* const start = static_cast<char*>(
      mmap(nullptr, 2 * span, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  mprotect(start + span, span, PROT_READ | PROT_WRITE);
  get_heap().sizes[start] = bytes;
  get_heap().used += bytes;
  *pointer = start;
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  if (pointer == nullptr) return cudaSuccess;
  record_wait(__func__);
  const std::scoped_lock lock(get_heap().mutex);
  const auto block = get_heap().sizes.extract(static_cast<char*>(pointer));
  if (block.empty()) return record_fault("cudaFree of what is not an allocation");
  get_heap().used -= block.mapped();
  munmap(pointer, 2 * round_up_to_pages(block.mapped()));
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = get_heap().capacity;
  *free = get_heap().capacity - get_heap().used;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {.type = locate(pointer, 0).on_device ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered};
  return cudaSuccess;
}

cudaError_t cudaMallocHost(void** pointer, size_t bytes) {
  *pointer = std::aligned_alloc(kPage, round_up_to_pages(bytes));
  return cudaSuccess;
}
cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) { return cudaMallocHost(pointer, bytes); }
cudaError_t cudaFreeHost(void* pointer) { return std::free(pointer), cudaSuccess; }
cudaError_t cudaHostGetDevicePointer(void** device, void* host, unsigned) {
  return *device = host, cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t) {
  return copy(target, source, bytes, kind);
}
cudaError_t cudaMemcpy(void* target, const void* source, size_t bytes, cudaMemcpyKind kind) {
  if (const cudaError_t error = record_wait(__func__)) return error;
  return copy(target, source, bytes, kind);
}
cudaError_t cudaMemcpy2DAsync(void*, size_t, const void*, size_t, size_t width, size_t height,
                              cudaMemcpyKind kind, cudaStream_t) {
  if (is_capturing()) return capture("device_copy", cudaGraphNodeTypeMemcpy, kind), cudaSuccess;
  record("device_copy", std::to_string(width * height));
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t bytes, cudaStream_t) {
  const Location location = locate(target, bytes);
  if (!location.fits) return record_fault("a fill past the end of an allocation");
  if (is_capturing()) return capture("fill", cudaGraphNodeTypeMemset), cudaSuccess;
  record("fill", std::to_string(bytes));
  if (bytes <= kLargestStoredCopy) std::memset(location.bytes, value, bytes);
  return cudaSuccess;
}
cudaError_t cudaMemset(void* target, int value, size_t bytes) {
  return cudaMemsetAsync(target, value, bytes, nullptr);
}

// The provider reads one symbol: the shared memory that its XQA attention kernel needs. With the size for
// large heads, data-center cards take that kernel and the others take flash attention.
cudaError_t cudaMemcpyFromSymbol(void* target, const void*, size_t bytes, size_t, cudaMemcpyKind) {
  if (bytes != sizeof(uint32_t)) return record_fault("a read of an unknown symbol");
  *static_cast<uint32_t*>(target) = 140 << 10;
  return record_wait(__func__);
}
}
