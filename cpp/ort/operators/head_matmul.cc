// qmoe::HeadMatMul, whose definition is in custom_ops/schemas/head_matmul.py.
#include "ops/gemm/matmul.h"
#include "ort/inputs/stored_matrix.h"
#include "ort/kernel.h"

namespace qmoe {
namespace {

enum : uint8_t { kInput, kCodes, kScales };

void check(const CandidateNode& node) {
  node.require_known_attributes({"K", "N", "accuracy_level", "bits", "block_size", "heads"});
  node.require_known_inputs({kInput, kCodes, kScales});
  node.require_type(kInput, {kFloat});
  for (const size_t input : {kCodes, kScales}) node.require_constant(input);
}

class HeadMatMulKernel final : public Kernel {
 public:
  HeadMatMulKernel(const NodeInfo& node, const SessionConfig& config)
      : kernels_(config.kernels),
        quantize_(node.get_int("accuracy_level", 0) == kInt8Accuracy),
        stored_(read_stored_matrix(node, {kCodes, kScales}, node.get_int("heads", 1))) {}

  [[nodiscard]] bool is_packed_input(int input) const override { return input != kInput; }

  void pack(ThreadPool& pool) override {
    weights_ = std::make_unique<DenseWeights>(stored_, quantize_, kernels_, pool);
  }

  void run(const Context& context, const KernelCall& call) const override {
    const Tensor input = call.get_input(kInput, "input");
    input.expect_rank(3, 3);
    const Index width = input.shape[2];
    const Index head_size = width / stored_.matrix_count;
    require(width % stored_.matrix_count == 0 && stored_.k <= head_size, "input has rows of ", width,
            ", and ", stored_.matrix_count, " heads each need ", stored_.k, " values or more");
    const int64_t shape[] = {input.shape[0], input.shape[1], stored_.matrix_count * stored_.n};
    auto* const output = static_cast<float*>(call.allocate_output(0, shape));
    if (input.size() == 0) return;
    matmul(context, *weights_, {input.values<float>(), width, head_size}, shape[0] * shape[1],
           {output, shape[2], stored_.n});
  }

 private:
  const Kernels& kernels_;
  bool quantize_;
  StoredWeights stored_;
  std::unique_ptr<DenseWeights> weights_;
};

const OperatorRegistration kRegistration({"qmoe", "HeadMatMul", check, create_kernel<HeadMatMulKernel>});

}  // namespace
}  // namespace qmoe
