#include "system/resident.h"

#include <fstream>
#include <stdexcept>

#if defined(_WIN32)
#include <windows.h>
// It needs windows.h.
#include <psapi.h>
#elif defined(__APPLE__)
#include <mach/mach.h>
#else
#include <malloc.h>
#include <unistd.h>
#endif

namespace qmoe {

ResidentMemory get_resident_memory() {
#if defined(_WIN32)
  PROCESS_MEMORY_COUNTERS counters{};
  if (K32GetProcessMemoryInfo(GetCurrentProcess(), &counters, sizeof counters))
    return {static_cast<int64_t>(counters.WorkingSetSize), 0};
#elif defined(__APPLE__)
  mach_task_basic_info info{};
  mach_msg_type_number_t count = MACH_TASK_BASIC_INFO_COUNT;
  if (task_info(mach_task_self(), MACH_TASK_BASIC_INFO, reinterpret_cast<task_info_t>(&info), &count) == 0)
    return {static_cast<int64_t>(info.resident_size), 0};
#else
  int64_t reserved = 0;
  int64_t resident = 0;
  int64_t mapped = 0;
  if (std::ifstream("/proc/self/statm") >> reserved >> resident >> mapped)
    return {resident * sysconf(_SC_PAGESIZE), mapped * sysconf(_SC_PAGESIZE)};
#endif
  throw std::runtime_error("cannot read the resident memory size of this process");
}

void trim_heap() {
#if defined(__GLIBC__)
  malloc_trim(0);
#endif
}

}  // namespace qmoe
