// A custom-op library for ONNX Runtime's CUDA provider. Once it is registered, a GroupedTopK node no longer
// falls back to its function's body, so register it only together with that provider.
#include <array>
#include <limits>
#include <string>
#include <vector>

#include "c_api/export.h"
#include "cuda/launch.h"
#include "ort/kernel.h"

namespace qmoe::cuda {
namespace {

std::vector<int64_t> get_shape(Ort::ConstValue value) { return value.GetTensorTypeAndShapeInfo().GetShape(); }

int64_t get_element_count(Ort::ConstValue value) {
  return static_cast<int64_t>(value.GetTensorTypeAndShapeInfo().GetElementCount());
}

class Router {
 public:
  static constexpr const char* kName = "GroupedTopK";
  static constexpr std::array kInputs{kFloat, kFloat};
  static constexpr std::array kOutputs{kFloat, kFloat};

  explicit Router(Ort::ConstKernelInfo node)
      : router_{.k = node.GetAttribute<int64_t>("k"),
                .sigmoid = node.GetAttribute<std::string>("scoring") == "sigmoid",
                .groups = node.GetAttribute<int64_t>("groups"),
                .kept_groups = node.GetAttribute<int64_t>("kept_groups"),
                .group_top = node.GetAttribute<int64_t>("group_top"),
                .normalize = node.GetAttribute<int64_t>("normalize") != 0,
                .scale = node.GetAttribute<float>("scale")} {
    require(router_.sigmoid || node.GetAttribute<std::string>("scoring") == "softmax", "unknown scoring");
    require(router_.group_top == 1 || router_.group_top == 2, "group_top must be 1 or 2");
  }

  void run(const Ort::KernelContext& context) const {
    const Ort::ConstValue logits = context.GetInput(0);
    const Ort::ConstValue bias = context.GetInput(1);
    const std::vector<int64_t> shape = get_shape(logits);
    require(shape.size() == 2 && shape[1] == get_element_count(bias),
            "logits must be [tokens, experts], like the bias");
    router_.check(shape[1]);
    launch(RouterArguments{.router = router_,
                           .experts = static_cast<int>(shape[1]),
                           .logits = logits.GetTensorData<float>(),
                           .bias = bias.GetTensorData<float>(),
                           .scores = context.GetOutput(0, shape).GetTensorMutableData<float>(),
                           .totals = context.GetOutput(1, {shape[0], 1}).GetTensorMutableData<float>()},
           shape[0], context.GetGPUComputeStream());
  }

 private:
  GroupedRouter router_;
};

class ResidualNorm {
 public:
  static constexpr const char* kName = "ResidualNorm";
  static constexpr std::array kInputs{kFloat, kHalf, kFloat};
  static constexpr std::array kOutputs{kHalf, kFloat, kFloat};

  explicit ResidualNorm(Ort::ConstKernelInfo node)
      : factor_(node.GetAttribute<float>("factor")), epsilon_(node.GetAttribute<float>("epsilon")) {}

  void run(const Ort::KernelContext& context) const {
    const Ort::ConstValue residual = context.GetInput(0);
    const Ort::ConstValue branch = context.GetInput(1);
    const Ort::ConstValue gain = context.GetInput(2);
    const std::vector<int64_t> shape = get_shape(residual);
    const int64_t width = get_element_count(gain);
    require(shape == get_shape(branch), "the residual and the branch differ in shape");
    require(!shape.empty() && shape.back() == width, "the gain does not fit the rows");
    require(width > 0 && width <= std::numeric_limits<int>::max() / 2, "the rows are empty or too long");
    launch(NormArguments{.width = static_cast<int>(width),
                         .factor = factor_,
                         .epsilon = epsilon_,
                         .residual = residual.GetTensorData<float>(),
                         .branch = branch.GetTensorRawData(),
                         .gain = gain.GetTensorData<float>(),
                         .fp16_output = context.GetOutput(0, shape).GetTensorMutableRawData(),
                         .fp32_output = context.GetOutput(1, shape).GetTensorMutableData<float>(),
                         .sum = context.GetOutput(2, shape).GetTensorMutableData<float>()},
           get_element_count(residual) / width, context.GetGPUComputeStream());
  }

 private:
  float factor_;
  float epsilon_;
};

template <class Kernel>
struct Instance : Kernel {
  using Kernel::Kernel;
  OrtStatus* ComputeV2(OrtKernelContext* context) const {
    return catch_into_ort_status(Kernel::kName, [&] { this->run(Ort::KernelContext(context)); });
  }
};

template <class Kernel>
struct Operator : Ort::CustomOpBase<Operator<Kernel>, Instance<Kernel>, /*WithStatus=*/true> {
  OrtStatus* CreateKernelV2(const OrtApi& /*api*/, const OrtKernelInfo* node, void** kernel) const {
    return catch_into_ort_status(Kernel::kName,
                                 [&] { *kernel = new Instance<Kernel>(Ort::ConstKernelInfo(node)); });
  }
  const char* GetName() const { return Kernel::kName; }
  const char* GetExecutionProviderType() const { return "CUDAExecutionProvider"; }
  size_t GetInputTypeCount() const { return Kernel::kInputs.size(); }
  size_t GetOutputTypeCount() const { return Kernel::kOutputs.size(); }
  ONNXTensorElementDataType GetInputType(size_t index) const { return Kernel::kInputs.at(index); }
  ONNXTensorElementDataType GetOutputType(size_t index) const { return Kernel::kOutputs.at(index); }
};

// Sessions keep pointers to the domain and its operators, so these live as long as the process.
OrtCustomOpDomain* domain() {
  static const Operator<Router> router;
  static const Operator<ResidualNorm> residual_norm;
  static OrtCustomOpDomain* const instance = [] {
    Ort::CustomOpDomain created("qmoe");
    created.Add(&router);
    created.Add(&residual_norm);
    return created.release();
  }();
  return instance;
}

}  // namespace
}  // namespace qmoe::cuda

QMOE_EXPORT OrtStatus* ORT_API_CALL RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* base) {
  const OrtApi* const api = base->GetApi(ORT_API_VERSION);
  if (api == nullptr) return base->GetApi(1)->CreateStatus(ORT_FAIL, "qmoe needs a newer ONNX Runtime");
  Ort::InitApi(api);
  return qmoe::catch_into_ort_status("qmoe",
                                     [&] { Ort::UnownedSessionOptions(options).Add(qmoe::cuda::domain()); });
}
