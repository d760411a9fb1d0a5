// The one device that the mock reports. Its compute capability decides which kernels the provider picks.
#include <cuda_runtime_api.h>

#include <cstdlib>
#include <cstring>

namespace {

constexpr int kThreadsPerBlock = 1024;

cudaDeviceProp make_properties() {
  const char* const setting = std::getenv("MOCK_CUDA_CAPABILITY");  // 86 for 8.6
  const int capability = setting == nullptr ? 90 : std::atoi(setting);
  const size_t shared_kib = capability == 90 ? 227 : capability == 80 ? 163 : capability < 80 ? 64 : 99;
  cudaDeviceProp device{};
  std::strcpy(device.name, "Mock");
  device.major = capability / 10;
  device.minor = capability % 10;
  size_t free = 0;
  cudaMemGetInfo(&free, &device.totalGlobalMem);
  device.sharedMemPerBlock = 48 << 10;
  device.sharedMemPerBlockOptin = shared_kib << 10;
  device.sharedMemPerMultiprocessor = (shared_kib + 1) << 10;
  device.regsPerBlock = device.regsPerMultiprocessor = 1 << 16;
  device.warpSize = 32;
  device.maxThreadsPerBlock = device.maxThreadsDim[0] = device.maxThreadsDim[1] = kThreadsPerBlock;
  device.maxThreadsDim[2] = 64;
  device.maxGridSize[0] = 0x7fffffff;
  device.maxGridSize[1] = device.maxGridSize[2] = 0xffff;
  device.multiProcessorCount = 128;
  device.maxThreadsPerMultiProcessor = 2 * kThreadsPerBlock;
  device.maxBlocksPerMultiProcessor = 32;
  device.l2CacheSize = 48 << 20;
  device.cooperativeLaunch = device.unifiedAddressing = 1;
  return device;
}

const cudaDeviceProp& get_properties() {
  static const cudaDeviceProp instance = make_properties();
  return instance;
}

cudaError_t set_result(int* result, size_t value) {
  *result = static_cast<int>(value);
  return cudaSuccess;
}

}  // namespace

extern "C" {

cudaError_t cudaGetDevice(int* device) { return set_result(device, 0); }
cudaError_t cudaGetDeviceCount(int* count) { return set_result(count, 1); }
cudaError_t cudaDriverGetVersion(int* version) { return set_result(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return set_result(version, CUDART_VERSION); }
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* result, int) {
  return *result = get_properties(), cudaSuccess;
}
size_t cudnnGetVersion() { return 90000; }

cudaError_t cudaDeviceGetAttribute(int* result, cudaDeviceAttr attribute, int) {
  // clang-format off
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return set_result(result, get_properties().major);
    case cudaDevAttrComputeCapabilityMinor: return set_result(result, get_properties().minor);
    case cudaDevAttrMultiProcessorCount: return set_result(result, get_properties().multiProcessorCount);
    case cudaDevAttrMaxSharedMemoryPerBlock: return set_result(result, get_properties().sharedMemPerBlock);
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return set_result(result, get_properties().sharedMemPerBlockOptin);
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return set_result(result, get_properties().sharedMemPerMultiprocessor);
    case cudaDevAttrMaxThreadsPerBlock: return set_result(result, get_properties().maxThreadsPerBlock);
    case cudaDevAttrMaxThreadsPerMultiProcessor: return set_result(result, get_properties().maxThreadsPerMultiProcessor);
    case cudaDevAttrMaxGridDimX: return set_result(result, get_properties().maxGridSize[0]);
    case cudaDevAttrMaxGridDimY: return set_result(result, get_properties().maxGridSize[1]);
    case cudaDevAttrMaxGridDimZ: return set_result(result, get_properties().maxGridSize[2]);
    case cudaDevAttrWarpSize: return set_result(result, get_properties().warpSize);
    case cudaDevAttrL2CacheSize: return set_result(result, get_properties().l2CacheSize);
    default: return set_result(result, 1);  // the others ask whether a feature is there
  }
  // clang-format on
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* kernel, const void*) {
  *kernel = {};
  kernel->maxThreadsPerBlock = kThreadsPerBlock;
  kernel->numRegs = 32;
  kernel->ptxVersion = kernel->binaryVersion = 10 * get_properties().major + get_properties().minor;
  kernel->maxDynamicSharedSizeBytes = static_cast<int>(get_properties().sharedMemPerBlockOptin);
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute attribute, int value) {
  const bool exceeds_limit = attribute == cudaFuncAttributeMaxDynamicSharedMemorySize &&
                             static_cast<size_t>(value) > get_properties().sharedMemPerBlockOptin;
  return exceeds_limit ? cudaErrorInvalidValue : cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t shared_bytes, unsigned) {
  return set_result(blocks, shared_bytes > get_properties().sharedMemPerBlockOptin ? 0 : 2);
}
}
