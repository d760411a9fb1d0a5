// The only file that nvcc compiles.
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <limits>
#include <stdexcept>

#include "cuda/norm.h"
#include "cuda/router.h"

namespace qmoe::cuda {
namespace {

template <class Call>
void launch_rows(void (*kernel)(Call), int threads, const Call& call, int64_t rows, void* stream) {
  if (rows == 0) return;
  if (rows > std::numeric_limits<int>::max()) throw std::invalid_argument("there are too many tokens");
  kernel<<<static_cast<unsigned>(rows), threads, 0, static_cast<cudaStream_t>(stream)>>>(call);
  if (const cudaError_t error = cudaGetLastError()) throw std::runtime_error(cudaGetErrorString(error));
}

}  // namespace

void launch(const RouterArguments& call, int64_t rows, void* stream) {
  launch_rows(grouped_top_k, kRouterThreads, call, rows, stream);
}

void launch(const NormArguments& call, int64_t rows, void* stream) {
  launch_rows(residual_norm, kNormThreads, call, rows, stream);
}

}  // namespace qmoe::cuda
