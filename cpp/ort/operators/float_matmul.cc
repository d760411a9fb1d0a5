// MatMul and Gemm with constant float weights. The stock kernels round one row differently from many.
#include "ops/gemm/matmul.h"
#include "ort/kernel.h"

namespace qmoe {
namespace {

enum : uint8_t { kInput, kWeights, kBias };

// The last version of both operators.
constexpr int kVersion = 13;

void check_weights(const CandidateNode& node, size_t max_rank) {
  node.require_type(kInput, {kFloat});
  node.require_constant(kWeights);
  const Shape shape = node.shape(kWeights);
  require(shape.size() >= 2 && shape.size() <= max_rank, "its weights are ", format_shape(shape));
  for (const int64_t size : shape)
    require(size >= 1 && size <= kMaxDimension, "its weights are ", format_shape(shape));
}

void check_matmul(const CandidateNode& node) { check_weights(node, 3); }

void check_gemm(const CandidateNode& node) {
  node.require_known_attributes({"alpha", "beta", "transA", "transB"});
  check_weights(node, 2);
  require(node.get_float("alpha", 1) == 1 && node.get_float("beta", 1) == 1 && node.get_int("transA", 0) == 0,
          "it scales or transposes its input");
  node.require_constant(kBias);
  const Shape columns{node.shape(kWeights)[node.get_int("transB", 0) != 0 ? 0 : 1]};
  require(!node.has_input(kBias) || node.shape(kBias) == columns, "its bias is not one row");
}

class FloatMatMulKernel final : public Kernel {
 public:
  FloatMatMulKernel(const NodeInfo& node, const SessionConfig& config)
      : kernels_(config.kernels), experts_(*config.experts), name_(node.input_name(kWeights)) {
    const Tensor weights = node.get_constant(kWeights, "B");
    const auto matrix_shape = weights.shape.last(2);
    const bool transposed = node.get_int("transB", 0) == 0;
    is_stacked_ = weights.shape.size() == 3;
    stored_ = {.values = weights.values<float>(),
               .matrix_count = is_stacked_ ? weights.shape[0] : 1,
               .n = matrix_shape[transposed ? 1 : 0],
               .k = matrix_shape[transposed ? 0 : 1],
               .transposed = transposed,
               .bias = node.get_constant(kBias, "C").values<float>()};
  }

  [[nodiscard]] bool is_packed_input(int input) const override { return input != kInput; }

  void pack(ThreadPool& pool) override {
    weights_ = std::make_shared<DenseWeights>(stored_, kernels_, pool);
    experts_.register_router_weights(name_, weights_);
  }

  void run(const Context& context, const KernelCall& call) const override {
    const Tensor input = call.get_input(kInput, "A");
    input.expect_rank(1, SIZE_MAX);
    require(input.shape.back() == stored_.k, "A has rows of ", input.shape.back(), ", and B takes ",
            stored_.k);
    Shape shape(input.shape.begin(), input.shape.end());
    shape.back() = stored_.n;
    if (is_stacked_ && shape.size() < 3) shape.insert(shape.begin(), 1);
    if (stored_.matrix_count > 1) return run_stacked(context, call, input, shape);
    matmul(context, *weights_, input.values<float>(), input.size() / stored_.k,
           static_cast<float*>(call.allocate_output(0, shape)));
  }

 private:
  // The input has rows for each matrix, or the same rows for all.
  void run_stacked(const Context& context, const KernelCall& call, const Tensor& input, Shape shape) const {
    int64_t& matrices = shape[std::max<size_t>(shape.size(), 3) - 3];
    require(matrices == 1 || matrices == stored_.matrix_count, "A is ", format_shape(input.shape),
            ", and B has ", stored_.matrix_count, " matrices");
    const Index rows = input.shape.size() > 1 ? input.shape[input.shape.size() - 2] : 1;
    const Index batch_size = matrices * rows * stored_.k;
    const Index matrix_stride = matrices > 1 ? rows * stored_.k : 0;
    matrices = stored_.matrix_count;
    auto* output = static_cast<float*>(call.allocate_output(0, shape));
    for (Index offset = 0; offset < input.size();
         offset += batch_size, output += stored_.matrix_count * rows * stored_.n) {
      matmul(context, *weights_, {input.values<float>() + offset, stored_.k, matrix_stride}, rows,
             {output, stored_.n, rows * stored_.n});
    }
  }

  const Kernels& kernels_;
  SessionExperts& experts_;
  std::string name_;
  bool is_stacked_;
  StoredFloats stored_;
  std::shared_ptr<DenseWeights> weights_;
};

const OperatorRegistration kMatMul({"", "MatMul", check_matmul, create_kernel<FloatMatMulKernel>, kVersion});
const OperatorRegistration kGemm({"", "Gemm", check_gemm, create_kernel<FloatMatMulKernel>, kVersion});

}  // namespace
}  // namespace qmoe
