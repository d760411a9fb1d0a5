// Peak compute and memory throughput, which benchmarks measure between rounds. Built with -march=native.
#include <atomic>
#include <cstring>

#include "ops/context.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

using qmoe::Index;

// Independent byte products, with no additions that the instruction does not do itself.
#if defined(__AVX512VNNI__)
#define PRODUCT(n) "vpdpbusd %%zmm14, %%zmm15, %%zmm" #n "\n"
constexpr Index kProductBytes = 64;
#elif defined(__AVXVNNI__)
#define PRODUCT(n) "%{vex%} vpdpbusd %%ymm14, %%ymm15, %%ymm" #n "\n"
constexpr Index kProductBytes = 32;
#elif defined(__AVX2__)
#define PRODUCT(n) "vpmaddubsw %%ymm14, %%ymm15, %%ymm" #n "\n"
constexpr Index kProductBytes = 32;
#else
#define PRODUCT(n) "sdot v" #n ".4s, v14.16b, v15.16b\n"
constexpr Index kProductBytes = 16;
#endif

// The caller of a function expects the vector registers that this clobbers to be lost.
[[gnu::noinline]] void multiply_in_registers(Index rounds) {
  for (Index i = 0; i < rounds; ++i) {
#if defined(__x86_64__)
    asm volatile(PRODUCT(0) PRODUCT(1) PRODUCT(2) PRODUCT(3) PRODUCT(4) PRODUCT(5) PRODUCT(6) PRODUCT(7)
                     PRODUCT(8) PRODUCT(9) PRODUCT(10) PRODUCT(11)::
                         : "memory");
#else
    asm volatile(PRODUCT(16) PRODUCT(17) PRODUCT(18) PRODUCT(19) PRODUCT(20) PRODUCT(21) PRODUCT(22)
                     PRODUCT(23) PRODUCT(24) PRODUCT(25) PRODUCT(26) PRODUCT(27)::
                         : "memory");
#endif
  }
}

}  // namespace

// Returns the multiply-adds done.
EXPORT Index multiply_bytes(int threads) {
  constexpr Index kRounds = 100'000;
  const Index tasks = Index{32} * threads;
  qmoe::TemporaryThreadPool(threads).for_each(tasks, [](Index) { multiply_in_registers(kRounds); });
  return tasks * kRounds * 12 * kProductBytes;
}

// Reads huge pages far larger than the cache, `streams` at a time on each thread. Returns the bytes read.
EXPORT Index read_memory(int threads, Index streams) {
  constexpr Index kBytes = Index{512} << 20;
  constexpr Index kTaskBytes = Index{4} << 20;
  constexpr Index kPrefetchDistance = 2048;
  static const qmoe::Pages memory = [] {
    qmoe::Pages pages = qmoe::allocate_pages(kBytes);
    std::memset(pages.get(), 1, kBytes);
    return pages;
  }();
  static std::atomic<int> sink;
  qmoe::TemporaryThreadPool(threads).for_each_range(kBytes, kTaskBytes, [&](Index begin, Index /*end*/) {
    const Index length = kTaskBytes / streams;
    int total = 0;
    for (Index i = 0; i < length; i += qmoe::kCacheLine) {
      for (Index s = 0; s < streams; ++s) {
        const std::byte* const line = memory.get() + begin + s * length + i;
        __builtin_prefetch(line + kPrefetchDistance);
        total += static_cast<int>(*line);
      }
    }
    sink += total;
  });
  return kBytes;
}
