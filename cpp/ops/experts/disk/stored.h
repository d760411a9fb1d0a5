// A layer's experts as the model stores them: in its weight file, or in the host's memory.
#pragma once

#include <functional>
#include <memory>

#include "ops/gemm/weights.h"
#include "system/file.h"

namespace qmoe {

// The n of `up` equals the k of `down`, or twice that if gated.
struct ExpertColumns {
  WeightColumns up;
  WeightColumns down;
};

// The start of an array. `file` is null if the array exists only in memory.
struct FileLocation {
  std::shared_ptr<const File> file;
  Index offset = 0;
};

// One disk read, aligned as File::read requires.
struct ReadRequest {
  const File* file;
  Index offset;
  Index bytes;
  std::byte* destination;
};

class StoredExperts {
 public:
  using Locate = std::function<FileLocation(const void* array)>;

  // If the codes are in a file, this copies the few arrays that are not, and never reads the host's arrays
  // again.
  StoredExperts(const ExpertColumns& columns, const Locate& locate);

  [[nodiscard]] Index count() const { return columns_.down.values.weights.matrix_count; }
  [[nodiscard]] bool is_in_file() const { return buffer_bytes_ > 0; }
  // The buffer size that one expert's reads need, and the expert's size in the file.
  [[nodiscard]] Index buffer_bytes() const { return buffer_bytes_; }
  [[nodiscard]] Index expert_bytes() const;

  [[nodiscard]] std::vector<ReadRequest> plan_reads(Index expert, std::byte* buffer) const;
  // One expert, once its reads have filled `buffer`.
  [[nodiscard]] ExpertColumns expert(Index expert, const std::byte* buffer) const;
  // The dimensions and formats, with a `matrix_count` of 0.
  [[nodiscard]] ExpertColumns get_prototype() const;

 private:
  struct Array {
    const void* original;
    Index expert_bytes;
    FileLocation location;
    Index buffer_offset = 0;
    std::vector<std::byte> copy = {};
  };

  ExpertColumns columns_;
  std::vector<Array> arrays_;
  Index buffer_bytes_ = 0;
};

}  // namespace qmoe
