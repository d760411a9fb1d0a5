// A dense layer.
#pragma once

#include "ops/gemm/weights.h"

namespace qmoe {

// One matrix, or one per head. Its columns are packed in segments, each in the narrowest format that its
// values fit, such as Q at 6 bits with K and V at 8.
class DenseWeights {
 public:
  struct Segment {
    Index first_column;
    PackedWeights weights;
  };

  DenseWeights(const StoredWeights& stored, bool quantize_activations, const Kernels& kernels,
               ThreadPool& pool);
  DenseWeights(const StoredFloats& floats, const Kernels& kernels, ThreadPool& pool);

  [[nodiscard]] const std::vector<Segment>& segments() const { return segments_; }
  [[nodiscard]] Index matrix_count() const { return segments_[0].weights.matrix_count(); }
  [[nodiscard]] Index k() const { return segments_[0].weights.k(); }
  [[nodiscard]] Index n() const { return segments_.back().first_column + segments_.back().weights.n(); }

 private:
  std::vector<Segment> segments_;
};

// The input or output rows of each matrix.
template <class T>
struct MatrixRows {
  T* first;
  Index row_stride;
  Index matrix_stride;

  [[nodiscard]] T* at(Index matrix, Index row) const {
    return first + matrix * matrix_stride + row * row_stride;
  }
};

// For each matrix, `rows` of output = input . weights + bias. A row has the same bits in any batch.
void matmul(const Context& context, const DenseWeights& weights, MatrixRows<const float> input, Index rows,
            MatrixRows<float> output);

// The same for one matrix: from [rows][k] to [rows][n].
inline void matmul(const Context& context, const DenseWeights& weights, const float* input, Index rows,
                   float* output) {
  matmul(context, weights, {input, weights.k(), 0}, rows, {output, weights.n(), 0});
}

}  // namespace qmoe
