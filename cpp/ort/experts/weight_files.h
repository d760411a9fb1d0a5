// The file locations of a session's weights. ONNX Runtime exposes them on the graph, but not to kernels.
#pragma once

#include <map>

#include "ops/experts/disk/stored.h"
#include "ort/node.h"

namespace qmoe {

class WeightFiles {
 public:
  // Files are in `directory`, or in the model's directory if that is empty.
  WeightFiles(std::filesystem::path directory, bool uncached)
      : directory_(std::move(directory)), uncached_(uncached) {}

  // Returns the initializer's size in bytes; 0 if it is not external.
  Index record_location(Ort::ConstGraph graph, Ort::ConstValueInfo value);
  // An empty location if `data` is not the file's tensor: a host may override any initializer.
  FileLocation locate(const std::string& name, const void* data);
  [[nodiscard]] bool is_any_mapped() const;
  // Throws if a file that is still mapped was modified.
  void check_mappings() const;

 private:
  struct Extent {
    std::filesystem::path path;
    Index offset;
    Index bytes;
  };

  std::filesystem::path directory_;
  bool uncached_;
  std::map<std::string, Extent> extents_;
  std::map<std::filesystem::path, std::shared_ptr<const File>> files_;
};

}  // namespace qmoe
