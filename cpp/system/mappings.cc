#include "system/mappings.h"

#if defined(__linux__)

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <new>
#include <sstream>
#include <string>
#include <string_view>

namespace qmoe {
namespace {

using Path = std::filesystem::path;

// Only one chunk at a time is resident twice.
constexpr size_t kCopyChunkBytes = size_t{16} << 20;

// A newline is the only character that the kernel escapes in these paths.
std::string unescape_newlines(std::string path) {
  constexpr std::string_view kEscape = "\\012";
  for (size_t index = path.find(kEscape); index != std::string::npos; index = path.find(kEscape, index))
    path.replace(index, kEscape.size(), 1, '\n');
  return path;
}

// Both paths are canonical. In the Hub's cache, a directory holds symbolic links to its files.
bool is_in_directory(const Path& file, const Path& directory) {
  if (std::ranges::mismatch(directory, file).in1 == directory.end()) return true;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator(directory, error)) {
    if (entry.is_symlink(error) && std::filesystem::canonical(entry.path(), error) == file) return true;
  }
  return false;
}

// Writing to the pages would not do: truncation discards the private copies of a file's pages too.
void copy_to_anonymous_memory(const FileMapping& mapping) {
  for (uintptr_t address = mapping.begin; address < mapping.end; address += kCopyChunkBytes) {
    void* const original = reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
    const size_t bytes = std::min(kCopyChunkBytes, mapping.end - address);
    void* const copy = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (copy == MAP_FAILED) throw std::bad_alloc();
    madvise(copy, bytes, MADV_HUGEPAGE);
    std::memcpy(copy, original, bytes);
    if (mremap(copy, bytes, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, original) == MAP_FAILED) {
      munmap(copy, bytes);
      throw std::bad_alloc();
    }
  }
}

}  // namespace

std::vector<FileMapping> list_file_mappings() {
  std::vector<FileMapping> mappings;
  std::ifstream lines("/proc/self/maps");
  for (std::string line; std::getline(lines, line);) {
    // BEGIN-END PERMISSIONS OFFSET DEVICE INODE PATH
    const size_t path_start = line.find('/');
    if (path_start == std::string::npos) continue;
    uintptr_t begin = 0;
    uintptr_t end = 0;
    char dash = 0;
    std::string permissions;
    std::istringstream(line) >> std::hex >> begin >> dash >> end >> permissions;
    mappings.push_back({begin, end, unescape_newlines(line.substr(path_start)), permissions == "rw-p",
                        permissions.find('x') != std::string::npos});
  }
  return mappings;
}

void copy_new_file_mappings(std::span<const FileMapping> earlier, const Path& directory) {
  const Path canonical_directory = std::filesystem::canonical(directory);
  const std::vector<FileMapping> mappings = list_file_mappings();
  for (const FileMapping& mapping : mappings) {
    if (!mapping.is_copy_on_write || std::ranges::count(earlier, mapping) > 0) continue;
    const bool is_library = std::ranges::any_of(mappings, [&](const FileMapping& other) {
      return other.is_executable && other.path == mapping.path;
    });
    if (!is_library && is_in_directory(mapping.path, canonical_directory)) copy_to_anonymous_memory(mapping);
  }
}

}  // namespace qmoe

#else

namespace qmoe {

std::vector<FileMapping> list_file_mappings() { return {}; }

void copy_new_file_mappings(std::span<const FileMapping> /*earlier*/,
                            const std::filesystem::path& /*directory*/) {}

}  // namespace qmoe

#endif
