#include "ort/experts/weight_files.h"

#include <algorithm>
#include <cstring>

namespace qmoe {

Index WeightFiles::record_location(Ort::ConstGraph graph, Ort::ConstValueInfo value) {
  if (value == nullptr || !value.IsConstantInitializer()) return 0;
  Ort::ExternalInitializerInfo info{nullptr};
  if (!value.GetExternalInitializerInfo(info).IsOK() || info == nullptr) return 0;
  const auto directory =
      directory_.empty() ? std::filesystem::path(graph.GetModelPath()).parent_path() : directory_;
  const auto bytes = static_cast<Index>(info.GetByteSize());
  extents_[value.GetName()] = {directory / info.GetFilePath(), info.GetFileOffset(), bytes};
  return bytes;
}

// ONNX Runtime memory-maps external tensors, so the address and the file offset are equal modulo the page
// size. The first bytes must match too.
FileLocation WeightFiles::locate(const std::string& name, const void* data) {
  const auto match = extents_.find(name);
  if (match == extents_.end()) return {};
  const auto& [path, offset, bytes] = match->second;
  const Index page_offset = offset % File::kAlignment;
  if (static_cast<Index>(reinterpret_cast<uintptr_t>(data) % File::kAlignment) != page_offset) return {};
  if (!std::filesystem::is_regular_file(path)) return {};

  if (!files_.contains(path)) files_[path] = std::make_shared<File>(path, uncached_);
  const Index sample = std::min(bytes, 2 * File::kAlignment - page_offset);
  const Pages pages = allocate_pages(2 * File::kAlignment);
  files_[path]->read(offset - page_offset, page_offset + sample, pages.get());
  if (std::memcmp(pages.get() + page_offset, data, sample) != 0) return {};
  return {files_[path], offset};
}

bool WeightFiles::is_any_mapped() const {
  return std::ranges::any_of(files_, [](const auto& entry) { return entry.second->is_mapped(); });
}

void WeightFiles::check_mappings() const {
  for (const auto& [path, file] : files_) file->check_mappings();
}

}  // namespace qmoe
