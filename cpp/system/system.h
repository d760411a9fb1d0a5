// CPU features, paths and page allocation.
#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>

#include "system/cores.h"

namespace qmoe {

struct CpuFeatures {
  bool avx2 = false;  // with FMA and F16C
  bool avx_vnni = false;
  bool avx512_vnni = false;
  bool neon_dot = false;
};

CpuFeatures detect_cpu_features();

std::filesystem::path get_library_path();
std::filesystem::path get_user_cache_directory();

struct FreePages {
  size_t bytes;
  void operator()(std::byte* pages) const;
};
using Pages = std::unique_ptr<std::byte[], FreePages>;

// Zeroed memory, in huge pages if available, followed by a guard page.
Pages allocate_pages(size_t bytes);

// As allocate_pages, interleaved over the process's NUMA nodes. For weights, which every thread reads.
Pages allocate_shared_pages(size_t bytes);

}  // namespace qmoe
