// Weight matrices in the file layout, and in the packed layout that the kernels read.
#pragma once

#include <optional>
#include <vector>

#include "ops/context.h"

namespace qmoe {

// A read-only array in one of the encodings of scales and biases.
struct TypedFloatView {
  enum class Type : uint8_t { float32, float16, power_of_two };
  const void* data = nullptr;
  Type type = Type::float32;

  float operator[](Index i) const;
  explicit operator bool() const { return data != nullptr; }
  [[nodiscard]] Index item_bytes() const { return type == Type::float32 ? 4 : type == Type::float16 ? 2 : 1; }
};

// `matrix_count` matrices of `n` x `k` codes. The caller has validated every array's size.
struct StoredWeights {
  WeightFormat format = WeightFormat::int4;
  Index matrix_count = 1;
  Index n = 0;
  Index k = 0;
  Index block_size = 0;  // codes per scale; a row's codes are padded to whole blocks
  const uint8_t* codes = nullptr;
  TypedFloatView scales = {};            // [matrix_count][n][block_count]
  const uint8_t* zero_points = nullptr;  // packed like codes, each run padded to a byte
  Index zero_point_run = 0;              // block_count, or `n` for row-wise zero points
  TypedFloatView matrix_scales = {};     // [matrix_count]
  TypedFloatView bias = {};              // [matrix_count][n]

  [[nodiscard]] Index block_count() const { return ceil_div(k, block_size); }
};

// Rows first, first + step, ... of each matrix.
struct RowSelection {
  StoredWeights weights;
  Index first = 0;
  Index step = 1;
};

// The output columns of one GEMM. With `gates`, each of the `count` columns also has a gate column.
struct WeightColumns {
  Index count = 0;
  RowSelection values;
  std::optional<RowSelection> gates = {};
  std::optional<WeightFormat> narrowed = {};  // a narrower format that these 8-bit codes are known to fit
};

// `matrix_count` float matrices of `n` x `k`.
struct StoredFloats {
  const float* values = nullptr;
  Index matrix_count = 1;
  Index n = 0;
  Index k = 0;
  bool transposed = false;      // each matrix is stored as [k][n]
  const float* bias = nullptr;  // [n], for a single matrix
};

// The bytes of packed weights that this process's GEMMs have read. A GEMM counts each once, whatever its m.
Index get_weight_bytes_read();

class PackedWeights {
 public:
  // k, the block size and a gated column count must be multiples of kMinGroupSize.
  PackedWeights(const WeightColumns& columns, bool quantize_activations, const Kernels& kernels,
                ThreadPool& pool);
  // Only chooses the layout. The caller provides the memory, and packs each panel when its codes are
  // available.
  PackedWeights(const WeightColumns& columns, bool quantize_activations, const Kernels& kernels);
  // Packs to a 16-bit format if that is lossless.
  PackedWeights(const StoredFloats& floats, const Kernels& kernels, ThreadPool& pool);

  // `memory` has `matrix_bytes()` for each matrix, and outlives this.
  void set_memory(std::byte* memory) { first_panel_ = memory; }
  void allocate();
  [[nodiscard]] Index matrix_bytes() const { return panels_ * panel_bytes(); }

  // Packs panel `source` of `columns` into panel `target`. Panel indices continue across matrices.
  void pack_panel(const WeightColumns& columns, Index source, Index target);
  // One huge page per task: threads that fault on the same one would each zero a page.
  [[nodiscard]] Index panels_per_task() const { return ceil_div(Index{2} << 20, panel_bytes()); }

  [[nodiscard]] Index matrix_count() const { return matrix_count_; }
  [[nodiscard]] Index n() const { return n_; }
  [[nodiscard]] Index k() const { return k_; }
  [[nodiscard]] Index panel_columns() const { return panel_columns_; }
  [[nodiscard]] int bits() const { return get_bit_width(format_); }
  [[nodiscard]] const GemmMicrokernel& microkernel() const { return *microkernel_; }
  [[nodiscard]] const PanelLayout& layout() const { return layout_; }

  // `column` is the first of a panel.
  [[nodiscard]] const std::byte* panel(Index matrix, Index column) const {
    return first_panel_ + (matrix * panels_ + column / panel_columns_) * panel_bytes();
  }
  // Padded to whole panels; null if there is none.
  [[nodiscard]] const float* bias(Index matrix) const {
    return bias_.empty() ? nullptr : bias_.data() + matrix * panels_ * panel_columns_;
  }

  // Adds one pass over `columns` columns to get_weight_bytes_read().
  void count_read(Index columns) const;

  // The encoding of activations depends on the weights' format and group size.
  [[nodiscard]] Index row_bytes(Index values) const { return microkernel_->row_bytes(values, layout_.group); }
  void prepare(const float* values, Index count, std::byte* row) const {
    microkernel_->prepare(values, count, layout_.group, row);
  }

 private:
  [[nodiscard]] Index panel_bytes() const { return layout_.groups * layout_.group_bytes; }
  void pack_panel(const StoredFloats& floats, Index index);

  WeightFormat format_;
  const GemmMicrokernel* microkernel_;
  Index matrix_count_;
  Index n_;
  Index k_;
  Index lanes_;
  Index panel_columns_;
  Index panels_;
  PanelLayout layout_{};
  Pages pages_;  // empty if the memory is the caller's
  std::byte* first_panel_ = nullptr;
  std::vector<float> bias_;
};

}  // namespace qmoe
