// Runs an fp32 operator on fp32 or fp16 tensors.
#pragma once

#include <algorithm>

#include "kernels/half.h"
#include "ort/node.h"

namespace qmoe {

// A tensor's rows as floats. fp16 rows are converted, so read at most get_max_row_count() at a time.
class FloatRows {
 public:
  FloatRows(const Context& context, ElementType type, Index width)
      : context_(context), is_half_(type == kHalf), width_(width) {}

  [[nodiscard]] Index get_max_row_count() const {
    return is_half_ ? ceil_div(kMaxConvertedValues, width_) : kMaxDimension;
  }

  // Returns null if `data` is null.
  const float* read(const void* data, Index first, Index rows) {
    if (data == nullptr) return nullptr;
    if (!is_half_) return static_cast<const float*>(data) + first * width_;
    converted_.resize(rows * width_);
    convert(static_cast<const uint16_t*>(data) + first * width_, converted_.data(),
            [](uint16_t x) { return from_half(x); });
    return converted_.data();
  }

  // `fill` receives the float buffer to write to.
  template <class Fill>
  void write(void* data, Index first, Index rows, const Fill& fill) {
    if (!is_half_) return fill(static_cast<float*>(data) + first * width_);
    converted_.resize(rows * width_);
    fill(converted_.data());
    convert(converted_.data(), static_cast<uint16_t*>(data) + first * width_,
            [](float x) { return to_half(x); });
  }

 private:
  static constexpr Index kMaxConvertedValues = Index{8} << 20;

  template <class From, class To, class Convert>
  void convert(const From* from, To* to, const Convert& convert_value) {
    context_.pool.for_each_range(std::ssize(converted_), get_items_per_task(1), [&](Index begin, Index end) {
      std::transform(from + begin, from + end, to + begin, convert_value);
    });
  }

  const Context& context_;
  bool is_half_;
  Index width_;
  std::vector<float> converted_;
};

}  // namespace qmoe
