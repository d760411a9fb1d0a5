// The process's file mappings. ONNX Runtime maps each external tensor that no kernel packs, such as the
// embedding. A mapping shows later writes to its file, and raises SIGBUS once the file is truncated.
//
// Only Linux lists mappings. Elsewhere the list is empty.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <vector>

namespace qmoe {

struct FileMapping {
  uintptr_t begin;
  uintptr_t end;
  std::filesystem::path path;
  bool is_copy_on_write;  // private and writable, as ONNX Runtime maps tensors
  bool is_executable;

  bool operator==(const FileMapping&) const = default;
};

std::vector<FileMapping> list_file_mappings();

// Replaces each copy-on-write mapping of a data file in `directory`, except for those in `earlier`, with
// anonymous memory of the same address and contents. No other thread may unmap one meanwhile. Throws
// std::bad_alloc.
void copy_new_file_mappings(std::span<const FileMapping> earlier, const std::filesystem::path& directory);

}  // namespace qmoe
