// C functions that need no handle. The Python callers validate the arguments.
#include "c_api/status.h"
#include "kernels/kernels.h"
#include "ops/gemm/weights.h"
#include "system/cgroup.h"
#include "system/cores.h"
#include "system/resident.h"

QMOE_EXPORT float QmoeQuantize(const float* weights, int64_t block_count, int64_t block_size, int bits,
                               const float* peak_offsets, int64_t offset_count, std::byte* codes,
                               float* scales) {
  return qmoe::find_kernels("").quantize(
      {weights, block_count, block_size, bits, peak_offsets, offset_count, codes, scales});
}

QMOE_EXPORT int64_t QmoeGetWeightBytesRead() { return qmoe::get_weight_bytes_read(); }

QMOE_EXPORT const char* QmoeGetInstructionSet() { return qmoe::find_kernels("").name; }

QMOE_EXPORT int QmoeGetCoreCount() { return qmoe::get_core_count(); }

QMOE_EXPORT int QmoeGetProcessorCount() { return qmoe::get_processor_count(); }

QMOE_EXPORT int64_t QmoeGetCgroupAvailableBytes(const char* root, qmoe::Status* status) {
  return catch_into(status, [&] { return qmoe::get_cgroup_available_bytes(root); });
}

QMOE_EXPORT void QmoeTrimHeap() { qmoe::trim_heap(); }
