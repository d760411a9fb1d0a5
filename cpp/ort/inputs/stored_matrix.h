// A quantized matrix as MatMulNBits describes it, for the operators that hold one.
#pragma once

#include "ort/node.h"

namespace qmoe {

// The input indices of the matrix. kAbsent marks an input that the operator lacks.
struct MatrixInputs {
  static constexpr size_t kAbsent = SIZE_MAX;
  size_t codes;
  size_t scales;
  size_t zero_points = kAbsent;
  size_t bias = kAbsent;
  std::string prefix = {};  // of the attributes K, N, bits and block_size
};

// Checks every size, and throws naming the one that is wrong. The N rows are those of `count` matrices.
StoredWeights read_stored_matrix(const NodeInfo& node, const MatrixInputs& inputs, Index count = 1);

}  // namespace qmoe
