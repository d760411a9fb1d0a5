// AVX-VNNI: the byte dot product on 256-bit vectors, without AVX-512.
#include "kernels/isa/x86_256.h"
// The table needs the primitives above.
#include "kernels/table.h"

namespace qmoe {
namespace {

struct VnniDot : ByteDot {
  QMOE_INLINE static Words step(Words total, Words weights, Words values) {
    return as<Words>(_mm256_dpbusd_avx_epi32(as<__m256i>(total), as<__m256i>(weights), as<__m256i>(values)));
  }
};

}  // namespace

extern constinit const Kernels kAvxVnni = make_kernels<VnniDot>("avx_vnni");

}  // namespace qmoe
