#include "ort/inputs/stored_matrix.h"

#include <bit>

namespace qmoe {

StoredWeights read_stored_matrix(const NodeInfo& node, const MatrixInputs& inputs, Index count) {
  const auto attribute = [&](const char* name, int64_t default_value) {
    return node.get_int((inputs.prefix + name).c_str(), default_value);
  };
  const int64_t bits = attribute("bits", 4);
  require(bits == 4 || bits == 8, "bits is ", bits);
  StoredWeights stored{.format = bits == 4 ? WeightFormat::int4 : WeightFormat::int8,
                       .n = attribute("N", 0),
                       .k = attribute("K", 0),
                       .block_size = attribute("block_size", 0)};
  for (const Index size : {stored.n, stored.k, stored.block_size}) {
    require(size >= 1 && size <= kMaxDimension, "N, K and block_size must be from 1 to ", kMaxDimension);
  }
  require(stored.block_size >= kMinGroupSize && std::has_single_bit(static_cast<uint64_t>(stored.block_size)),
          "block_size is ", stored.block_size, ", not a power of two from ", kMinGroupSize);

  const Index blocks = stored.block_count();
  const Tensor codes = node.get_constant(inputs.codes, "B");
  const Tensor scales = node.get_constant(inputs.scales, "scales");
  const Tensor zero_points = node.get_constant(inputs.zero_points, "zero_points");
  const Tensor bias = node.get_constant(inputs.bias, "bias");
  codes.expect_shape({stored.n, blocks, stored.block_size * bits / 8});
  scales.shape.size() == 1 ? scales.expect_size(stored.n * blocks) : scales.expect_shape({stored.n, blocks});
  if (zero_points) zero_points.expect_size(stored.n * ceil_div(blocks * bits, 8));
  if (bias) bias.expect_shape({stored.n});

  stored.codes = codes.values<uint8_t>();
  stored.scales = scales.as_floats();
  stored.zero_points = zero_points.values<uint8_t>();
  stored.zero_point_run = blocks;
  stored.bias = bias.as_floats();

  require(stored.k % kMinGroupSize == 0, "K is not a multiple of ", kMinGroupSize);
  require(count >= 1 && stored.n % count == 0, "N is ", stored.n, ", which ", count, " heads cannot share");
  stored.matrix_count = count;
  stored.n /= count;
  return stored;
}

}  // namespace qmoe
