#include "ops/experts/disk/stored.h"

#include <algorithm>

namespace qmoe {
namespace {

// Longer reads are split, so that a large expert keeps several requests in flight.
constexpr Index kMaxReadBytes = Index{4} << 20;

template <class Visitor>
void for_each_matrix(ExpertColumns& experts, const Visitor& visit) {
  for (WeightColumns* columns : {&experts.up, &experts.down}) {
    visit(columns->values.weights);
    if (columns->gates) visit(columns->gates->weights);
  }
}

// Calls visit(pointer, bytes per matrix) for each non-null array. `visit` may change the pointer.
template <class Visitor>
void for_each_array(StoredWeights& weights, const Visitor& visit) {
  const Index bits = get_bit_width(weights.format);
  const Index blocks = weights.n * weights.block_count();
  visit(weights.codes, blocks * weights.block_size * bits / 8);
  visit(weights.scales.data, blocks * weights.scales.item_bytes());
  if (weights.zero_points != nullptr)
    visit(weights.zero_points, blocks / weights.zero_point_run * ceil_div(weights.zero_point_run * bits, 8));
  if (weights.matrix_scales) visit(weights.matrix_scales.data, weights.matrix_scales.item_bytes());
  if (weights.bias) visit(weights.bias.data, weights.n * weights.bias.item_bytes());
}

}  // namespace

StoredExperts::StoredExperts(const ExpertColumns& columns, const Locate& locate) : columns_(columns) {
  bool is_in_file = true;
  for_each_matrix(columns_, [&](StoredWeights& weights) {
    is_in_file = is_in_file && locate(weights.codes).file != nullptr;
    for_each_array(weights, [&](const void* array, Index bytes) {
      if (std::ranges::count(arrays_, array, &Array::original) == 0) arrays_.push_back({array, bytes, {}});
    });
  });
  if (!is_in_file) return;
  for (Array& array : arrays_) {
    if (array.expert_bytes > kCacheLine) array.location = locate(array.original);
    if (array.location.file) {
      array.buffer_offset = buffer_bytes_;
      buffer_bytes_ += round_up(array.expert_bytes, File::kAlignment) + File::kAlignment;
    } else {
      const auto* const first = static_cast<const std::byte*>(array.original);
      array.copy.assign(first, first + count() * array.expert_bytes);
    }
  }
}

Index StoredExperts::expert_bytes() const {
  Index bytes = 0;
  for (const Array& array : arrays_) bytes += array.expert_bytes;
  return bytes;
}

std::vector<ReadRequest> StoredExperts::plan_reads(Index expert, std::byte* buffer) const {
  std::vector<ReadRequest> reads;
  for (const Array& array : arrays_) {
    if (!array.location.file) continue;
    const Index start = array.location.offset + expert * array.expert_bytes;
    const Index alignment_offset = start % File::kAlignment;
    const Index bytes = alignment_offset + array.expert_bytes;
    const Index step = round_up(ceil_div(bytes, ceil_div(bytes, kMaxReadBytes)), File::kAlignment);
    for (Index done = 0; done < bytes; done += step) {
      reads.push_back({array.location.file.get(), start - alignment_offset + done,
                       std::min(step, bytes - done), buffer + array.buffer_offset + done});
    }
  }
  return reads;
}

ExpertColumns StoredExperts::expert(Index expert, const std::byte* buffer) const {
  const auto find = [&](const void* original) -> const void* {
    const Array& array = *std::ranges::find(arrays_, original, &Array::original);
    const Index expert_offset = expert * array.expert_bytes;
    if (array.location.file)
      return buffer + array.buffer_offset + (array.location.offset + expert_offset) % File::kAlignment;
    return (array.copy.empty() ? static_cast<const std::byte*>(original) : array.copy.data()) + expert_offset;
  };
  ExpertColumns single = columns_;
  for_each_matrix(single, [&](StoredWeights& weights) {
    weights.matrix_count = 1;
    for_each_array(weights,
                   [&]<class T>(const T*& array, Index) { array = static_cast<const T*>(find(array)); });
  });
  return single;
}

ExpertColumns StoredExperts::get_prototype() const {
  ExpertColumns none = columns_;
  for_each_matrix(none, [](StoredWeights& weights) { weights.matrix_count = 0; });
  return none;
}

}  // namespace qmoe
