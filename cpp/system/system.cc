#include "system/system.h"

#include <bit>
#include <cstdint>
#include <cstdlib>
#include <new>
#include <string>

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(_WIN32)
#include <windows.h>
#else
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>
#endif
#if defined(__linux__)
#include <linux/mempolicy.h>
#include <sys/auxv.h>
#include <sys/syscall.h>
#endif

namespace qmoe {
namespace {

constexpr size_t kAlignment = 64;

size_t align_up(size_t value, size_t alignment) { return (value + alignment - 1) / alignment * alignment; }

std::filesystem::path get_environment_path(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

}  // namespace

CpuFeatures detect_cpu_features() {
  CpuFeatures cpu;
#if defined(__x86_64__)
  // The builtin also checks that the operating system saves the wide registers.
  cpu.avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  cpu.avx512_vnni = __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
                    __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  unsigned eax = 0;
  unsigned unused = 0;
  cpu.avx_vnni =
      cpu.avx2 && __get_cpuid_count(7, 1, &eax, &unused, &unused, &unused) != 0 && (eax & 1U << 4) != 0;
#elif defined(__aarch64__) && defined(__linux__)
  cpu.neon_dot = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#elif defined(__aarch64__) && defined(__APPLE__)
  cpu.neon_dot = true;
#endif
  return cpu;
}

#if defined(_WIN32)

std::filesystem::path get_library_path() {
  HMODULE module = nullptr;
  GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN,
                     reinterpret_cast<LPCWSTR>(&get_library_path), &module);
  std::wstring path(32768, L'\0');
  path.resize(GetModuleFileNameW(module, path.data(), static_cast<DWORD>(path.size())));
  return path;
}

std::filesystem::path get_user_cache_directory() { return get_environment_path("LOCALAPPDATA") / "qmoe"; }

Pages allocate_pages(size_t bytes) {
  void* pages =
      VirtualAlloc(nullptr, align_up(bytes + 1, kAlignment), MEM_COMMIT | MEM_RESERVE, PAGE_READWRITE);
  if (pages == nullptr) throw std::bad_alloc();
  return {static_cast<std::byte*>(pages), FreePages{bytes}};
}

void FreePages::operator()(std::byte* pages) const { VirtualFree(pages, 0, MEM_RELEASE); }

#else

std::filesystem::path get_library_path() {
  Dl_info info{};
  dladdr(reinterpret_cast<void*>(&get_library_path), &info);
  return std::filesystem::absolute(info.dli_fname);
}

std::filesystem::path get_user_cache_directory() {
  const std::filesystem::path cache = get_environment_path("XDG_CACHE_HOME");
  return (cache.empty() ? get_environment_path("HOME") / ".cache" : cache) / "qmoe";
}

namespace {

constexpr size_t kHugePage = size_t{2} << 20;

size_t get_page_size() { return static_cast<size_t>(sysconf(_SC_PAGESIZE)); }

}  // namespace

// The data ends at the guard page, and its first page starts on a huge page's boundary.
Pages allocate_pages(size_t bytes) {
  const size_t used = align_up(bytes, kAlignment);
  const size_t span = align_up(used, get_page_size());
  const size_t reserved = span + get_page_size() + kHugePage;
  void* region = mmap(nullptr, reserved, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (region == MAP_FAILED) throw std::bad_alloc();

  const auto address = reinterpret_cast<uintptr_t>(region);
  const size_t skipped = align_up(address, kHugePage) - address;
  std::byte* const first = static_cast<std::byte*>(region) + skipped;
  if (skipped > 0) munmap(region, skipped);
  munmap(first + span + get_page_size(), kHugePage - skipped);
  Pages pages(first + span - used, FreePages{used});
  if (span > 0 && mprotect(first, span, PROT_READ | PROT_WRITE) != 0) throw std::bad_alloc();
#if defined(MADV_HUGEPAGE)
  madvise(first, span, MADV_HUGEPAGE);
#endif
  return pages;
}

void FreePages::operator()(std::byte* pages) const {
  const size_t span = align_up(bytes, get_page_size());
  munmap(pages + bytes - span, span + get_page_size());
}

#endif

// With first-touch placement a matrix would be on the node of the thread that packed it, and a step would get
// only that node's bandwidth.
Pages allocate_shared_pages(size_t bytes) {
  Pages pages = allocate_pages(bytes);
#if defined(__linux__)
  static const uint64_t nodes = get_numa_nodes();
  int policy = MPOL_DEFAULT;
  if (std::popcount(nodes) > 1 && syscall(SYS_get_mempolicy, &policy, nullptr, 0, nullptr, 0) == 0 &&
      policy == MPOL_DEFAULT) {  // any other policy was set by the user, with numactl
    const size_t offset = reinterpret_cast<uintptr_t>(pages.get()) % get_page_size();
    syscall(SYS_mbind, pages.get() - offset, offset + bytes, MPOL_INTERLEAVE, &nodes, 8 * sizeof nodes + 1,
            0);
  }
#endif
  return pages;
}

}  // namespace qmoe
