// Selects the instruction sets that this CPU supports.
#include <stdexcept>
#include <string>

#include "kernels/kernels.h"
#include "system/system.h"

namespace qmoe {

extern const Kernels kPortable, kAvx2, kAvxVnni, kAvx512Vnni, kNeonDot;

const std::vector<const Kernels*>& get_available_kernels() {
  static const std::vector<const Kernels*> available = [] {
    std::vector<const Kernels*> supported;
    [[maybe_unused]] const CpuFeatures cpu = detect_cpu_features();
#if defined(__x86_64__)
    if (cpu.avx512_vnni) supported.push_back(&kAvx512Vnni);
    if (cpu.avx_vnni) supported.push_back(&kAvxVnni);
    if (cpu.avx2) supported.push_back(&kAvx2);
#elif defined(__aarch64__)
    if (cpu.neon_dot) supported.push_back(&kNeonDot);
#endif
    supported.push_back(&kPortable);
    return supported;
  }();
  return available;
}

const Kernels& find_kernels(std::string_view name) {
  std::string names;
  for (const Kernels* kernels : get_available_kernels()) {
    if (name.empty() || name == kernels->name) return *kernels;
    names += std::string(names.empty() ? "" : ", ") + kernels->name;
  }
  throw std::invalid_argument("this CPU has no instruction set '" + std::string(name) + "'; it has " + names);
}

}  // namespace qmoe
