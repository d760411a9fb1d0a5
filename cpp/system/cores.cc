#include "system/cores.h"

#include <algorithm>
#include <climits>
#include <fstream>
#include <map>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "system/cgroup.h"

#if defined(_WIN32)
#include <windows.h>

#include <bit>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#else
#include <sched.h>
#include <unistd.h>
#endif

namespace qmoe {
namespace {

using Path = std::filesystem::path;

// Arm's middle cores have about 80% of the capacity of its largest, and its little ones under half.
constexpr double kMinPerformanceCapacity = 0.6;

// Empty if the file does not exist.
std::string read_first_line(const Path& path) {
  std::string line;
  std::getline(std::ifstream(path), line);
  return line;
}

// 0 if the text starts with no number.
double parse_number(const std::string& text) {
  double number = 0;
  std::istringstream(text) >> number;
  return number;
}

// Whether a CPU list such as "0-3,8" contains `processor`.
bool is_listed(const std::string& list, int processor) {
  std::istringstream ranges(list);
  for (std::string range; std::getline(ranges, range, ',');) {
    const std::string last = range.substr(range.find('-') + 1);
    if (parse_number(range) <= processor && processor <= parse_number(last)) return true;
  }
  return false;
}

int count_performance_cores(const Path& root, std::span<const int> allowed) {
  const std::string intel_efficiency_cores = read_first_line(root / "sys/devices/cpu_atom/cpus");
  std::map<std::string, double> capacities;  // keyed by the core's list of thread siblings
  double max_capacity = 0;
  for (const int processor : allowed) {
    const std::string name = "cpu" + std::to_string(processor);
    const Path directory = root / "sys/devices/system/cpu" / name;
    const std::string siblings = read_first_line(directory / "topology/thread_siblings_list");
    const double capacity = is_listed(intel_efficiency_cores, processor)
                                ? 0
                                : std::max(1.0, parse_number(read_first_line(directory / "cpu_capacity")));
    capacities[siblings.empty() ? name : siblings] = capacity;
    max_capacity = std::max(max_capacity, capacity);
  }
  return static_cast<int>(std::ranges::count_if(
      capacities, [&](const auto& core) { return core.second >= kMinPerformanceCapacity * max_capacity; }));
}

uint64_t find_numa_nodes(const Path& root, std::span<const int> allowed) {
  const std::string online = read_first_line(root / "sys/devices/system/node/online");
  uint64_t nodes = 0;
  for (int node = 0; node < 64; ++node) {
    if (!is_listed(online, node)) continue;
    const std::string list =
        read_first_line(root / "sys/devices/system/node" / ("node" + std::to_string(node)) / "cpulist");
    if (std::ranges::any_of(allowed, [&](int processor) { return is_listed(list, processor); }))
      nodes |= uint64_t{1} << node;
  }
  return nodes;
}

#if defined(_WIN32)

CoreCounts count_cores() {
  DWORD_PTR allowed = 0;
  DWORD_PTR all = 0;
  GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all);
  DWORD bytes = 0;
  GetLogicalProcessorInformationEx(RelationProcessorCore, nullptr, &bytes);
  std::vector<char> records(bytes);
  using Record = SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX;
  GetLogicalProcessorInformationEx(RelationProcessorCore, reinterpret_cast<Record*>(records.data()), &bytes);
  std::map<int, int> cores_by_speed;
  int processors = 0;
  for (DWORD offset = 0; offset < bytes; offset += reinterpret_cast<Record*>(&records[offset])->Size) {
    const PROCESSOR_RELATIONSHIP& core = reinterpret_cast<Record*>(&records[offset])->Processor;
    const int usable = std::popcount(core.GroupMask[0].Mask & (allowed == all ? ~DWORD_PTR{0} : allowed));
    processors += usable;
    if (usable > 0) ++cores_by_speed[core.EfficiencyClass];
  }
  return processors > 0 ? CoreCounts{cores_by_speed.rbegin()->second, processors} : CoreCounts{1, 1};
}

#elif defined(__APPLE__)

CoreCounts count_cores() {
  const int processors = std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
  int cores = processors;
  size_t bytes = sizeof cores;
  sysctlbyname("hw.perflevel0.physicalcpu", &cores, &bytes, nullptr, 0);
  return {cores, processors};
}

#else

CoreCounts count_cores() {
  cpu_set_t mask[8] = {};  // Linux has at most 8,192 processors
  sched_getaffinity(getpid(), sizeof mask, mask);
  std::vector<int> allowed;
  for (int processor = 0; processor < int{sizeof mask} * CHAR_BIT; ++processor) {
    if (CPU_ISSET_S(processor, sizeof mask, mask)) allowed.push_back(processor);
  }
  return count_linux_cores("/", allowed);
}

#endif

}  // namespace

CoreCounts count_linux_cores(const Path& root, std::span<const int> allowed) {
  const int limit = get_cgroup_processor_limit(root);
  return {std::clamp(count_performance_cores(root, allowed), 1, limit),
          std::clamp(static_cast<int>(allowed.size()), 1, limit), find_numa_nodes(root, allowed)};
}

int get_core_count() { return count_cores().cores; }

uint64_t get_numa_nodes() { return count_cores().numa_nodes; }

int get_processor_count() { return count_cores().processors; }

}  // namespace qmoe
