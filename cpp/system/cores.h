// The CPU resources of this process.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>

namespace qmoe {

// The default thread count: the physical performance cores within the affinity mask and the cgroup's CPU
// quota. A second thread on a core adds no arithmetic throughput, and a slow core delays every join.
int get_core_count();

// The number of logical processors of any kind, within the same limits.
int get_processor_count();

// A bit mask of the NUMA nodes, among the first 64, that have a processor in the affinity mask.
uint64_t get_numa_nodes();

// Reads sysfs and procfs under `root`, for a process whose affinity mask is `allowed`.
struct CoreCounts {
  int cores;
  int processors;
  uint64_t numa_nodes = 0;
};
CoreCounts count_linux_cores(const std::filesystem::path& root, std::span<const int> allowed);

}  // namespace qmoe
