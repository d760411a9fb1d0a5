#include "ops/gemm/weights.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "kernels/half.h"
#include "ops/gemm/packing/interleave.h"

namespace qmoe {
namespace {

// Added to the codes of a 4-bit matrix that shares a GEMM with an 8-bit one.
constexpr int kInt4ToInt8Offset = get_zero_level(WeightFormat::int8) - get_zero_level(WeightFormat::int4);

// Packed fp4 levels are twice the values.
constexpr float kFp4Factor = 0.5F;

// The powers of two that fp16 holds, as stored MXFP4 exponents, and each one's packed scale.
constexpr int kMinFp4Exponent = 128 - 24;
constexpr int kMaxFp4Exponent = 128 + 15;
constexpr std::array<uint16_t, 256> kFp4Halves = [] {
  std::array<uint16_t, 256> halves{};
  for (int exponent = kMinFp4Exponent; exponent <= kMaxFp4Exponent; ++exponent) {
    const int biased = exponent - 128 + 15;
    halves[exponent] = biased > 0 ? biased << 10 : 1 << (exponent - kMinFp4Exponent);
  }
  return halves;
}();

int get_code(const uint8_t* codes, Index i, int bits) {
  return bits == 8 ? codes[i] : codes[i / 2] >> (i % 2 * 4) & 15;
}

template <class T>
void store_at(std::byte* array, Index i, T value) {
  std::memcpy(array + i * sizeof value, &value, sizeof value);
}

template <WeightFormat format, const auto& fields>
void scatter_bit_fields(const uint8_t* codes, std::vector<uint8_t>& packed) {
  constexpr Index kUnitBytes = Index{get_unit_word_count(format)} * 4;
  constexpr uint32_t kLevelOffset =
      (get_zero_level(WeightFormat::int8) - get_zero_level(format)) * kByteBroadcast;
  uint8_t* const destination = packed.data();
  for (Index offset = 0, end = std::ssize(packed); offset < end;
       offset += kUnitBytes, codes += kUnitBytes * 8 / get_bit_width(format)) {
    uint32_t unit[get_unit_word_count(format)] = {};
#pragma GCC unroll 16
    for (const BitField& field : fields) {
      uint32_t residual = 0;
      std::memcpy(&residual, codes + Index{field.operand} * 4, 4);
      residual -= kLevelOffset;
#pragma GCC unroll 16
      for (const BitField& other : fields)
        residual ^= other.operand == field.operand ? unit[other.word] >> other.shift : 0;
      unit[field.word] |= (residual & field.mask * kByteBroadcast) << field.shift;
    }
    for (Index w = 0; w < get_unit_word_count(format); ++w)
      std::memcpy(destination + offset + w * 4, &unit[w], 4);
  }
}

// Fills `packed` from 8-bit codes whose levels fit `format`.
const uint8_t* narrow_codes(const uint8_t* codes, WeightFormat format, std::vector<uint8_t>& packed) {
  if (format == WeightFormat::int5) scatter_bit_fields<WeightFormat::int5, kInt5Fields>(codes, packed);
  if (format == WeightFormat::int6) scatter_bit_fields<WeightFormat::int6, kInt6Fields>(codes, packed);
  for (Index i = 0; format == WeightFormat::int4 && i < std::ssize(packed); ++i)
    packed[i] = (codes[2 * i] - kInt4ToInt8Offset) | (codes[2 * i + 1] - kInt4ToInt8Offset) << 4;
  return packed.data();
}

// One row of one stored matrix.
class StoredRow {
 public:
  StoredRow(const RowSelection& selection, Index matrix, Index column)
      : weights_(selection.weights),
        row_(matrix * weights_.n + selection.first + column * selection.step),
        first_block_(row_ * weights_.block_count()),
        factor_((weights_.matrix_scales ? weights_.matrix_scales[matrix] : 1.0F) *
                (weights_.format == WeightFormat::fp4 ? kFp4Factor : 1.0F)) {}

  [[nodiscard]] float bias() const { return weights_.bias ? weights_.bias[row_] : 0; }
  [[nodiscard]] float scale(Index block) const { return weights_.scales[first_block_ + block] * factor_; }

  // Writes each group's scale into a panel.
  void copy_scales(const PanelLayout& layout, std::byte* destination) const {
    const auto copy_each = [&](const auto& get_scale) {
      const Index repeats = weights_.block_size / layout.group;
      const Index groups = layout.groups;
      const Index stride = layout.group_bytes;
      for (Index r = 0; r < repeats; ++r) {
        for (Index g = r, block = 0; g < groups; g += repeats, ++block)
          store_at(destination + g * stride, 0, get_scale(block));
      }
    };
    const TypedFloatView& scales = weights_.scales;
    if (!layout.half_scales) {
      copy_each([&](Index block) { return scale(block); });
    } else if (scales.type == TypedFloatView::Type::float16 && factor_ == 1) {
      copy_each(
          [halves = static_cast<const uint16_t*>(scales.data) + first_block_](Index b) { return halves[b]; });
    } else if (scales.type == TypedFloatView::Type::power_of_two && factor_ == kFp4Factor) {
      copy_each([exponents = static_cast<const uint8_t*>(scales.data) + first_block_](Index b) {
        return kFp4Halves[exponents[b]];
      });
    } else {
      copy_each([&](Index block) { return to_half(scale(block)); });
    }
  }

  [[nodiscard]] int get_zero_shift(Index block) const {
    if (weights_.zero_points == nullptr) return 0;
    const int bits = get_bit_width(weights_.format);
    const Index run = weights_.zero_point_run;
    const Index offset = first_block_ + block;
    const uint8_t* const points = weights_.zero_points + offset / run * ceil_div(run * bits, 8);
    return get_zero_level(weights_.format) - get_code(points, offset % run, bits);
  }

  // The row's codes in `format`. `converted` holds them if the stored format differs.
  const uint8_t* codes(WeightFormat format, std::vector<uint8_t>& converted) const {
    const uint8_t* const stored =
        weights_.codes + first_block_ * weights_.block_size * get_bit_width(weights_.format) / 8;
    if (format == weights_.format) return stored;
    converted.resize(weights_.k * get_bit_width(format) / 8);
    if (weights_.format == WeightFormat::int8) return narrow_codes(stored, format, converted);
    for (Index i = 0; i < std::ssize(converted); ++i)
      converted[i] = get_code(stored, i, 4) + kInt4ToInt8Offset;
    return converted.data();
  }

 private:
  const StoredWeights& weights_;
  Index row_;
  Index first_block_;
  float factor_;
};

// The fast path for MXFP4 without a global scale, which depends only on the range of the exponents.
bool do_fp4_scales_fit_fp16(const StoredWeights& weights) {
  const auto* const exponents = static_cast<const uint8_t*>(weights.scales.data);
  uint8_t min_exponent = kMinFp4Exponent;
  uint8_t max_exponent = kMaxFp4Exponent;
  for (Index i = 0, count = weights.n * weights.block_count(); i < count; ++i) {
    min_exponent = std::min(min_exponent, exponents[i]);
    max_exponent = std::max(max_exponent, exponents[i]);
  }
  return min_exponent == kMinFp4Exponent && max_exponent == kMaxFp4Exponent;
}

// Scales are packed as fp16 whenever that is lossless, which saves bandwidth.
bool do_scales_fit_fp16(const RowSelection& selection, Index columns) {
  const StoredWeights& weights = selection.weights;
  if (weights.scales.type == TypedFloatView::Type::float16 && !weights.matrix_scales) return true;
  if (weights.format == WeightFormat::fp4 && weights.scales.type == TypedFloatView::Type::power_of_two &&
      weights.matrix_count == 1 && (!weights.matrix_scales || weights.matrix_scales[0] == 1))
    return do_fp4_scales_fit_fp16(weights);
  const Index blocks = weights.block_count();
  for (Index matrix = 0; matrix < weights.matrix_count; ++matrix) {
    for (Index column = 0; column < columns; ++column) {
      const StoredRow row(selection, matrix, column);
      for (Index block = 0; block < blocks; ++block) {
        if (from_half(to_half(row.scale(block))) != row.scale(block)) return false;
      }
    }
  }
  return true;
}

const RowSelection& get_gates_or_values(const WeightColumns& columns) {
  return columns.gates ? *columns.gates : columns.values;
}

WeightFormat get_common_format(const WeightColumns& columns) {
  if (columns.narrowed) return *columns.narrowed;
  const WeightFormat format = columns.values.weights.format;
  return format == get_gates_or_values(columns).weights.format ? format : WeightFormat::int8;
}

PanelLayout choose_layout(const WeightColumns& columns, int bits, const GemmMicrokernel& microkernel,
                          Index panel_columns) {
  const StoredWeights& values = columns.values.weights;
  Index group = microkernel.max_group;
  while (values.k % group != 0 || values.block_size % group != 0) group /= 2;
  require(group >= kMinGroupSize, "rows and blocks must be multiples of ", kMinGroupSize, " values long");

  const bool half = do_scales_fit_fp16(columns.values, columns.count) &&
                    (!columns.gates || do_scales_fit_fp16(*columns.gates, columns.count));
  const bool zero_points =
      values.zero_points != nullptr || get_gates_or_values(columns).weights.zero_points != nullptr;
  const Index column_bytes = (half ? 2 : 4) + (zero_points ? 2 : 0) + group * bits / 8;
  return {group, values.k / group, column_bytes * panel_columns, half, zero_points};
}

std::atomic<Index> bytes_read = 0;

}  // namespace

Index get_weight_bytes_read() { return bytes_read; }

void PackedWeights::count_read(Index columns) const {
  bytes_read += ceil_div(columns, panel_columns_) * panel_bytes();
}

float TypedFloatView::operator[](Index i) const {
  if (type == Type::float32) return static_cast<const float*>(data)[i];
  if (type == Type::float16) return from_half(static_cast<const uint16_t*>(data)[i]);
  const uint32_t exponent = static_cast<const uint8_t*>(data)[i];
  return exponent == 255 ? NAN : exponent == 0 ? 0x1p-127F : std::bit_cast<float>(exponent << 23);
}

PackedWeights::PackedWeights(const WeightColumns& columns, bool quantize_activations, const Kernels& kernels)
    : format_(get_common_format(columns)),
      microkernel_(
          &(quantize_activations ? kernels.gemm.quantized : kernels.gemm.exact)[static_cast<int>(format_)]),
      matrix_count_(columns.values.weights.matrix_count),
      n_(columns.count * (columns.gates ? 2 : 1)),
      k_(columns.values.weights.k),
      lanes_(kernels.lanes),
      panel_columns_(kernels.panel_columns),
      panels_(ceil_div(n_, panel_columns_)),
      layout_(choose_layout(columns, bits(), *microkernel_, panel_columns_)) {
  if (columns.values.weights.bias || get_gates_or_values(columns).weights.bias)
    bias_.resize(matrix_count_ * panels_ * panel_columns_);
}

PackedWeights::PackedWeights(const WeightColumns& columns, bool quantize_activations, const Kernels& kernels,
                             ThreadPool& pool)
    : PackedWeights(columns, quantize_activations, kernels) {
  allocate();
  pool.for_each_range(matrix_count_ * panels_, panels_per_task(), [&](Index begin, Index end) {
    for (Index i = begin; i < end; ++i) pack_panel(columns, i, i);
  });
}

void PackedWeights::allocate() {
  pages_ = allocate_shared_pages(matrix_count_ * matrix_bytes());
  set_memory(pages_.get());
}

void PackedWeights::pack_panel(const WeightColumns& columns, Index source, Index target) {
  const Index width = panel_columns_;
  const Index used_columns = std::min(width, n_ - target % panels_ * width);
  std::byte* const panel = first_panel_ + target * panel_bytes();
  if (used_columns < width)
    std::fill_n(panel, panel_bytes(), std::byte{});  // columns past the last have zero scales

  const Index words = layout_.group * bits() / 32;
  const WordLayout word_layout{.groups = layout_.groups,
                               .words = words,
                               .group_bytes = layout_.group_bytes,
                               .row_bytes = width * 4,
                               .bits = bits(),
                               .k_per_lane = microkernel_->k_per_lane,
                               .flipped = format_ == WeightFormat::fp4};
  std::byte* const first_word = panel + layout_.group_bytes - words * width * 4;
  const Index scale_bytes = layout_.half_scales ? 2 : 4;
  const Index groups_per_block = columns.values.weights.block_size / layout_.group;
  std::array<std::vector<uint8_t>, kInterleavedRows> converted;

  for (Index first = 0; first < used_columns; first += kInterleavedRows) {
    std::array<const uint8_t*, kInterleavedRows> codes{};
    for (Index lane = first; lane < std::min(used_columns, first + kInterleavedRows); ++lane) {
      const Index column = source % panels_ * width + lane;
      const bool gate = column / lanes_ % 2 == 0;
      const StoredRow row(gate ? get_gates_or_values(columns) : columns.values, source / panels_,
                          columns.gates ? column / (2 * lanes_) * lanes_ + column % lanes_ : column);
      if (!bias_.empty()) bias_[target * width + lane] = row.bias();
      row.copy_scales(layout_, panel + lane * scale_bytes);
      for (Index g = 0; layout_.zero_points && g < layout_.groups; ++g) {
        store_at(panel + g * layout_.group_bytes + width * scale_bytes, lane,
                 to_half(static_cast<float>(row.get_zero_shift(g / groups_per_block))));
      }
      codes[lane - first] = row.codes(format_, converted[lane - first]);
    }
    std::ranges::replace(codes, nullptr, +codes[0]);
    interleave(codes, word_layout, first_word + first * 4);
  }
}

}  // namespace qmoe
