// DeviceCapabilities, streams and graphs. A launch is checked against the device's limits and recorded;
// nothing runs.
#include <cuda_runtime_api.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "events.h"

namespace cuda_mock {
namespace {

constexpr size_t kMaxNameLength = 120;  // CUTLASS's names run to thousands of characters

struct Launch {
  dim3 grid;
  dim3 block;
  size_t shared_bytes;
  void* stream;
};

struct Node {
  cudaGraphNodeType type;
  cudaMemcpyKind copy;

  bool involves_host() const {
    return type == cudaGraphNodeTypeHost ||
           (type == cudaGraphNodeTypeMemcpy && copy != cudaMemcpyDeviceToDevice);
  }
};

using Graph = std::vector<Node>;

struct State {
  std::mutex mutex;
  std::string events;
  std::unordered_map<const void*, std::string_view> kernel_names;
  Graph* capturing = nullptr;
  bool capture_is_invalidated = false;
  std::atomic<uintptr_t> handles = 0x1000;
};

// Never destroyed: the provider still calls in while the process exits.
State& get_state() {
  static auto* const instance = new State;
  return *instance;
}

thread_local Launch configured;
thread_local cudaError_t last_error = cudaSuccess;

template <class Handle>
cudaError_t create(Handle* handle) {
  *handle = reinterpret_cast<Handle>(get_state().handles += 16);
  return cudaSuccess;
}

int get_attribute(cudaDeviceAttr which) {
  int value = 0;
  cudaDeviceGetAttribute(&value, which, 0);
  return value;
}

void queue_kernel(std::string_view name) {
  is_capturing() ? capture(name, cudaGraphNodeTypeKernel) : record("launch", name);
}

cudaError_t launch(const void* kernel, dim3 grid, dim3 block, size_t shared_bytes) {
  const auto entry = get_state().kernel_names.find(kernel);
  const std::string_view name = entry == get_state().kernel_names.end() ? "unnamed" : entry->second;
  const int64_t threads = int64_t{block.x} * block.y * block.z;
  if (grid.x == 0 || grid.y == 0 || grid.z == 0 || threads == 0 ||
      std::cmp_greater(std::max(grid.y, grid.z), get_attribute(cudaDevAttrMaxGridDimY)) ||
      threads > get_attribute(cudaDevAttrMaxThreadsPerBlock) ||
      std::cmp_greater(shared_bytes, get_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin))) {
    record("fault", "a launch that the device would record_fault: " + std::string(name));
    return last_error = cudaErrorInvalidConfiguration;
  }
  queue_kernel(name);
  return cudaSuccess;
}

}  // namespace

void record(std::string_view kind, std::string_view detail) {
  const std::scoped_lock lock(get_state().mutex);
  get_state().events.append(kind).append("\t").append(detail).append("\n");
}

bool is_capturing() { return get_state().capturing != nullptr; }

void capture(std::string_view name, cudaGraphNodeType type, cudaMemcpyKind copy) {
  get_state().capturing->push_back({type, copy});
  record("captured", name);
}

cudaError_t record_wait(std::string_view call) {
  if (!is_capturing()) return record("wait", call), cudaSuccess;
  record("fault", std::string(call) + " during capture");
  get_state().capture_is_invalidated = true;
  return last_error = cudaErrorStreamCaptureUnsupported;
}

}  // namespace cuda_mock

using namespace cuda_mock;

extern "C" {

const char* mock_take_events() {
  static std::string events;
  const std::scoped_lock lock(get_state().mutex);
  events = std::exchange(get_state().events, "");
  return events.c_str();
}

// For the generated functions of cuBLAS and cuDNN.
void mock_library_launch(const char* name) { queue_kernel(name); }

// What nvcc's generated code calls.
void** __cudaRegisterFatBinary(void*) {
  static void* module;
  return &module;
}
void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name) {
  get_state().kernel_names[kernel] = std::string_view(name, strnlen(name, kMaxNameLength));
}
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void* stream) {
  configured = {grid, block, shared_bytes, stream};
  return 0;
}
cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, void** stream) {
  *grid = configured.grid;
  *block = configured.block;
  *shared_bytes = configured.shared_bytes;
  *stream = configured.stream;
  return cudaSuccess;
}
cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
  *handle = kernel;
  return cudaSuccess;
}
cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**, size_t shared, void*) {
  return launch(kernel, grid, block, shared);
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**, size_t shared, cudaStream_t) {
  return launch(kernel, grid, block, shared);
}
cudaError_t cudaLaunchCooperativeKernel(const void* kernel, dim3 grid, dim3 block, void**, size_t shared,
                                        cudaStream_t) {
  return launch(kernel, grid, block, shared);
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void**) {
  return launch(kernel, config->gridDim, config->blockDim, config->dynamicSmemBytes);
}
cudaError_t cudaLaunchHostFunc(cudaStream_t, cudaHostFn_t function, void* data) {
  is_capturing() ? capture("host function", cudaGraphNodeTypeHost) : function(data);
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
const char* cudaGetErrorName(cudaError_t) { return "cudaErrorMock"; }
const char* cudaGetErrorString(cudaError_t) { return "the mock refused the call"; }

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return create(stream); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return create(stream); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return create(stream); }
cudaError_t cudaEventCreate(cudaEvent_t* event) { return create(event); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return create(event); }
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  *milliseconds = 1;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t) { return record_wait(__func__); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return record_wait(__func__); }
cudaError_t cudaStreamQuery(cudaStream_t) { return is_capturing() ? record_wait(__func__) : cudaSuccess; }
cudaError_t cudaEventQuery(cudaEvent_t) { return is_capturing() ? record_wait(__func__) : cudaSuccess; }
cudaError_t cudaDeviceSynchronize() { return record_wait(__func__); }

cudaError_t cudaStreamBeginCapture(cudaStream_t, cudaStreamCaptureMode) {
  get_state().capturing = new Graph;
  record("capture");
  return cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  Graph* const captured = std::exchange(get_state().capturing, nullptr);
  if (!std::exchange(get_state().capture_is_invalidated, false)) {
    return *graph = reinterpret_cast<cudaGraph_t>(captured), cudaSuccess;
  }
  delete captured;
  *graph = nullptr;
  return last_error = cudaErrorStreamCaptureInvalidated;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = is_capturing() ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  Graph& graph_nodes = *reinterpret_cast<Graph*>(graph);
  *count = nodes == nullptr ? graph_nodes.size() : std::min(*count, graph_nodes.size());
  for (size_t i = 0; nodes != nullptr && i < *count; ++i)
    nodes[i] = reinterpret_cast<cudaGraphNode_t>(&graph_nodes[i]);
  return cudaSuccess;
}
cudaError_t cudaGraphNodeGetType(cudaGraphNode_t node, cudaGraphNodeType* type) {
  return *type = reinterpret_cast<Node*>(node)->type, cudaSuccess;
}
cudaError_t cudaGraphMemcpyNodeGetParams(cudaGraphNode_t node, cudaMemcpy3DParms* parameters) {
  return *parameters = {.kind = reinterpret_cast<Node*>(node)->copy}, cudaSuccess;
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return delete reinterpret_cast<Graph*>(graph), cudaSuccess;
}
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  if (std::ranges::any_of(*reinterpret_cast<Graph*>(graph), &Node::involves_host)) {
    record("fault", "a graph whose replay would use host memory that has long been reused");
  }
  return create(executable);
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return record("release"), cudaSuccess; }
cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t) { return record("launch", "graph"), cudaSuccess; }
}
