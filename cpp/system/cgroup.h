// The CPU and memory limits of the process's control groups, in cgroup v1 or v2.
//
// Each limit is the tightest among the process's group and its ancestors. Files are read under `root`, which
// is "/" outside tests.
#pragma once

#include <cstdint>
#include <filesystem>

namespace qmoe {

// The CPU quota in whole processors, at least 1. INT_MAX if there is none.
int get_cgroup_processor_limit(const std::filesystem::path& root);

// The memory limit minus the usage that the kernel cannot reclaim, in bytes. INT64_MAX if there is no limit.
int64_t get_cgroup_available_bytes(const std::filesystem::path& root);

}  // namespace qmoe
