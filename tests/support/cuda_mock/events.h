// What the mock saw, as lines of "kind<TAB>detail" that __init__.py reads.
#pragma once

#include <cuda_runtime_api.h>

#include <string_view>

namespace cuda_mock {

void record(std::string_view kind, std::string_view detail = "");

// While a stream is captured, work is stored in a graph and the host may not wait for the device.
bool is_capturing();

// Adds a node to the graph that is being captured.
void capture(std::string_view name, cudaGraphNodeType type, cudaMemcpyKind copy = cudaMemcpyDefault);

// The host blocks until the device is idle. During a capture that fails, and invalidates the capture.
cudaError_t record_wait(std::string_view call);

}  // namespace cuda_mock
