#include <immintrin.h>
#include <simde/x86/avx512/dpbusd.h>

#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define kAvxVnni kEmulatedAvxVnni
#include "kernels/isa/avx_vnni.cc"
