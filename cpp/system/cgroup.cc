#include "system/cgroup.h"

#include <algorithm>
#include <climits>
#include <fstream>
#include <map>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

namespace qmoe {
namespace {

using Path = std::filesystem::path;

// cgroup v1 reports the absence of a limit as about 2^63.
constexpr int64_t kUnlimitedBytes = int64_t{1} << 62;

bool has_item(const std::string& comma_separated, const std::string& item) {
  return ("," + comma_separated + ",").find("," + item + ",") != std::string::npos;
}

// mountinfo writes whitespace and backslashes as a backslash and three octal digits.
Path unescape_path(std::string text) {
  for (size_t index = 0; index + 3 < text.size(); ++index) {
    if (text[index] == '\\')
      text.replace(index, 4, 1, static_cast<char>(std::stoi(text.substr(index + 1, 3), nullptr, 8)));
  }
  return text;
}

struct Mount {
  Path group;  // the group that appears at `directory`; in a container, often its own
  Path directory;
};

// The mounts of the v1 hierarchy that has `controller`, or of the v2 hierarchy if that is empty.
std::vector<Mount> find_mounts(const Path& root, const std::string& controller) {
  std::vector<Mount> mounts;
  std::ifstream lines(root / "proc/self/mountinfo");
  for (std::string line; std::getline(lines, line);) {
    // ID PARENT DEVICE GROUP DIRECTORY ... - TYPE SOURCE OPTIONS
    std::istringstream fields(line);
    std::string skipped, group, directory, type, options;
    fields >> skipped >> skipped >> skipped >> group >> directory;
    while (fields >> skipped && skipped != "-") {
    }
    fields >> type >> skipped >> options;
    if (controller.empty() ? type == "cgroup2" : type == "cgroup" && has_item(options, controller))
      mounts.push_back({unescape_path(group), root / unescape_path(directory).relative_path()});
  }
  // Sandboxes provide the files at the conventional location without a cgroup mount.
  if (mounts.empty()) mounts.push_back({"/", root / "sys/fs/cgroup" / controller});
  return mounts;
}

// The directories of the process's group and its visible ancestors, in each hierarchy that may have
// `controller`.
std::vector<Path> find_group_directories(const Path& root, const std::string& controller) {
  std::vector<Path> directories;
  std::ifstream lines(root / "proc/self/cgroup");
  for (std::string id, controllers, group;
       std::getline(lines, id, ':') && std::getline(lines, controllers, ':') && std::getline(lines, group);) {
    if (!controllers.empty() && !has_item(controllers, controller)) continue;
    for (const Mount& mount : find_mounts(root, controllers.empty() ? "" : controller)) {
      const Path relative = Path(group).lexically_relative(mount.group);
      if (relative.empty() || *relative.begin() == "..") continue;  // the mount shows another subtree
      Path directory = mount.directory;
      directories.push_back(directory);
      for (const Path& name : relative) {
        if (name != ".") directories.push_back(directory /= name);
      }
    }
  }
  return directories;
}

// The file's integer number `index`. None if the file is missing, or has "max" or -1 there.
std::optional<int64_t> read_integer(const Path& path, int index = 0) {
  std::ifstream file(path);
  int64_t value = -1;
  for (int i = 0; i <= index; ++i) file >> value;
  return file && value >= 0 ? std::optional(value) : std::nullopt;
}

int get_processor_limit(const Path& directory) {
  const bool is_v2 = read_integer(directory / "cpu.max").has_value();
  const auto quota = read_integer(directory / (is_v2 ? "cpu.max" : "cpu.cfs_quota_us"));
  const auto period =
      is_v2 ? read_integer(directory / "cpu.max", 1) : read_integer(directory / "cpu.cfs_period_us");
  if (!quota || !period || *period == 0) return INT_MAX;
  return static_cast<int>(std::clamp<int64_t>(*quota / *period, 1, INT_MAX));
}

int64_t get_available_bytes(const Path& directory) {
  std::map<std::string, int64_t> stats;
  std::ifstream stat_file(directory / "memory.stat");
  for (std::string key; stat_file >> key;) stat_file >> stats[key];

  // This v1 value includes the ancestors that a container cannot see.
  int64_t limit = stats.try_emplace("hierarchical_memory_limit", INT64_MAX).first->second;
  // Above memory.high the process is not killed, but throttled almost to a halt.
  for (const char* name : {"memory.max", "memory.high", "memory.limit_in_bytes"})
    limit = std::min(limit, read_integer(directory / name).value_or(INT64_MAX));
  if (limit >= kUnlimitedBytes) return INT64_MAX;
  // In v1, only the total_* values include the descendants.
  const int64_t usage = stats.contains("total_rss") ? stats["total_rss"] + stats["total_shmem"]
                                                    : stats["anon"] + stats["shmem"];
  return std::max<int64_t>(limit - usage, 0);
}

}  // namespace

int get_cgroup_processor_limit(const Path& root) {
  int limit = INT_MAX;
  for (const Path& directory : find_group_directories(root, "cpu"))
    limit = std::min(limit, get_processor_limit(directory));
  return limit;
}

int64_t get_cgroup_available_bytes(const Path& root) {
  int64_t bytes = INT64_MAX;
  for (const Path& directory : find_group_directories(root, "memory"))
    bytes = std::min(bytes, get_available_bytes(directory));
  return bytes;
}

}  // namespace qmoe
