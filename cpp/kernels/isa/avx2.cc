// AVX2 with FMA and F16C. Its byte product adds pairs into 16 bits and saturates there.
#include "kernels/isa/x86_256.h"
// The table needs the primitives above.
#include "kernels/table.h"

namespace qmoe {
namespace {

// Assembly, because with intrinsics the compiler hoists the products and spills the totals. It also spills
// them if one statement has several outputs. Issuing both multiplications before the additions measures
// fastest.
#define QMOE_PAIR_STEP(multiply, add)                                                 \
  Words first;                                                                        \
  Words second;                                                                       \
  asm volatile(multiply " %2, %1, %0" : "=x"(first) : "x"(weights[0]), "x"(values));  \
  asm volatile(multiply " %2, %1, %0" : "=x"(second) : "x"(weights[1]), "x"(values)); \
  asm volatile(add " %2, %1, %0" : "=x"(totals[0]) : "x"(totals[0]), "x"(first));     \
  asm volatile(add " %2, %1, %0" : "=x"(totals[1]) : "x"(totals[1]), "x"(second))

// Levels of up to 6 bits cannot saturate a pair, so a whole group accumulates in 16 bits. The running totals
// may wrap, but each final one fits: it has 32 terms of at most 8 * 127, or 16 of at most 16 * 127. For 6
// bits, the activation scale guarantees that.
struct NibbleDot : ByteDot {
  static constexpr Index kMaxGroupSize = 64;
  static constexpr bool kInt16Totals = true;

  QMOE_INLINE static void step(Words (&totals)[2], const Words (&weights)[2], Words values) {
    QMOE_PAIR_STEP("vpmaddubsw", "vpaddw");
  }
  QMOE_INLINE static Words multiply(Words unsigned_bytes, Words signed_bytes) {
    Words halves;
    asm volatile("vpmaddubsw %2, %1, %0" : "=x"(halves) : "x"(unsigned_bytes), "x"(signed_bytes));
    return halves;
  }
  QMOE_INLINE static Words add_halves(Words a, Words b) {
    asm volatile("vpaddw %2, %1, %0" : "=x"(a) : "x"(a), "x"(b));
    return a;
  }
  QMOE_INLINE static Ints widen(Words halves, Words factors) {
    return as<Ints>(_mm256_madd_epi16(as<__m256i>(halves), as<__m256i>(factors)));
  }
  // Rounds two vectors of values from 0 to 255.
  QMOE_INLINE static void store_unsigned(std::byte* bytes, Floats first, Floats second) {
    const __m256i shorts = _mm256_packs_epi32(_mm256_cvtps_epi32(first), _mm256_cvtps_epi32(second));
    const __m128i words =
        _mm_packus_epi16(_mm256_castsi256_si128(shorts), _mm256_extracti128_si256(shorts, 1));
    store(bytes, _mm_shuffle_epi32(words, _MM_SHUFFLE(3, 1, 2, 0)));
  }
  // Each half of a lane totals two of every four values. Lanes 0 and 2 get the sums of theirs.
  template <class T>
  QMOE_INLINE static T sum_halves(T sums) {
    return reduce<1>(sums + swap_lanes<4>(sums), [](T a, T b) { return a + b; });
  }
  // Each half of a lane starts from the zero level of its own two bytes.
  QMOE_INLINE static uint32_t start(Words sums, uint32_t zero) {
    const Words halves = sum_halves(sums) * (0 - zero);
    return (halves[0] & 0xffffU) | halves[2] << 16;
  }
  QMOE_INLINE static Ints finish(Words total) { return widen(total, splat(0x10001U)); }
};

// 8-bit levels would saturate, so they use 16-bit activations. That is as fast as any exact byte product on
// AVX2, and more accurate.
struct ShortDot : ByteDot {
  static constexpr int kKPerLane = 2;

  QMOE_INLINE static void step(Words (&totals)[2], const Words (&weights)[2], Words values) {
    QMOE_PAIR_STEP("vpmaddwd", "vpaddd");
  }
  QMOE_INLINE static void store_codes(std::byte* codes, Ints values) { store(codes, to_shorts(values)); }
};

}  // namespace

extern constinit const Kernels kAvx2 = make_kernels<NibbleDot, ShortDot>("avx2");

}  // namespace qmoe
