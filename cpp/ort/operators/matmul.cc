// com.microsoft::MatMulNBits
#include "ops/gemm/matmul.h"

#include "ops/gemm/head/approximate_lm_head.h"
#include "ort/inputs/stored_matrix.h"
#include "ort/kernel.h"

namespace qmoe {
namespace {

enum : uint8_t { kInput, kCodes, kScales, kZeroPoints, kGroupIndex, kBias };

void check(const CandidateNode& node) {
  node.require_known_attributes({"K", "N", "accuracy_level", "bits", "block_size", "weight_prepacked"});
  node.require_known_inputs({kInput, kCodes, kScales, kZeroPoints, kBias});
  node.require_type(kInput, {kFloat});
  node.require_type(kZeroPoints, {kUint8});
  for (const size_t input : {kCodes, kScales, kZeroPoints, kBias}) node.require_constant(input);
  const int64_t bits = node.get_int("bits", 4);
  require(bits == 4 || bits == 8, "its weights have ", bits, " bits");
  require(node.get_int("weight_prepacked", 0) == 0, "its weights are laid out for a GPU");
  require(node.get_int("K", 0) % kMinGroupSize == 0, "K is not a multiple of ", kMinGroupSize);
  for (const int64_t size : node.shape(kCodes)) require(size != 0, "its weights are empty");
}

class MatMulKernel final : public Kernel {
 public:
  MatMulKernel(const NodeInfo& node, const SessionConfig& config)
      : kernels_(config.kernels),
        quantize_(node.get_int("accuracy_level", 0) == kInt8Accuracy),
        uses_approximate_head_(config.has_approximate_lm_head && node.output_name(0) == "logits"),
        stored_(read_stored_matrix(node, {kCodes, kScales, kZeroPoints, kBias})) {}

  [[nodiscard]] bool is_packed_input(int input) const override { return input != kInput; }

  void pack(ThreadPool& pool) override {
    weights_ = std::make_unique<DenseWeights>(stored_, quantize_, kernels_, pool);
    if (uses_approximate_head_ && ApproximateLmHead::is_supported(stored_, *weights_))
      head_ = std::make_unique<ApproximateLmHead>(stored_, *weights_, kernels_, pool);
  }

  void run(const Context& context, const KernelCall& call) const override {
    const Tensor input = call.get_input(kInput, "A");
    input.expect_rank(1, SIZE_MAX);
    require(input.shape.back() == stored_.k, "A has rows of ", input.shape.back(), ", and K is ", stored_.k);
    Shape shape(input.shape.begin(), input.shape.end());
    shape.back() = stored_.n;
    const Index rows = input.size() / stored_.k;
    auto* const output = static_cast<float*>(call.allocate_output(0, shape));
    if (const std::vector<Index>& top_logits = call.run().request().top_logits;
        head_ && !top_logits.empty()) {
      require(top_logits.size() == 1 || std::ssize(top_logits) == rows, "top_logits has ", top_logits.size(),
              " values for ", rows, " logits rows");
      const std::vector<Index> top_k = top_logits.size() == 1 ? std::vector(rows, top_logits[0]) : top_logits;
      head_->multiply(context, input.values<float>(), top_k, output);
    } else {
      matmul(context, *weights_, input.values<float>(), rows, output);
    }
  }

 private:
  const Kernels& kernels_;
  bool quantize_;
  bool uses_approximate_head_;
  StoredWeights stored_;
  std::unique_ptr<DenseWeights> weights_;
  std::unique_ptr<ApproximateLmHead> head_;
};

const OperatorRegistration kRegistration({"com.microsoft", "MatMulNBits", check,
                                          create_kernel<MatMulKernel>});

}  // namespace
}  // namespace qmoe
