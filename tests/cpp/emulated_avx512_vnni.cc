#include <immintrin.h>
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// SIMDe lacks this one.
inline simde__m512 halves_to_floats(__m256i halves) {
  const __m256 parts[] = {_mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
                          _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
  return simde_mm512_loadu_ps(parts);
}

#undef _mm512_cvtph_ps
#define _mm512_cvtph_ps halves_to_floats
#define kAvx512Vnni kEmulatedAvx512Vnni
#include "kernels/isa/avx512_vnni.cc"
