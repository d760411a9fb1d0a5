// com.microsoft::SkipSimplifiedLayerNormalization
#include "ort/kernel.h"

namespace qmoe {
namespace {

constexpr size_t kSumOutput = 3;

void check(const CandidateNode& node) {
  node.require_known_attributes({"epsilon"});
  node.require_known_inputs({0, 1, 2});
  node.require_type(0, {kFloat});
  require(!node.has_output(1) && !node.has_output(2), "it outputs its statistics");
}

class NormKernel final : public Kernel {
 public:
  NormKernel(const NodeInfo& node, const SessionConfig& /*config*/)
      : epsilon_(node.get_float("epsilon", 1e-12F)), outputs_sum_(node.has_output(kSumOutput)) {}

  void run(const Context& context, const KernelCall& call) const override {
    const Tensor input = call.get_input(0, "input");
    const Tensor skip = call.get_input(1, "skip");
    const Tensor gamma = call.get_input(2, "gamma");
    input.expect_rank(2, 3);
    const Index width = input.shape.back();
    gamma.expect_shape({width});
    // `skip` may be broadcast over the batch.
    const Index entry = input.shape[input.shape.size() - 2] * width;
    const bool shared = skip.size() != input.size();
    skip.expect_rank(2, 3);
    skip.expect_size(shared ? entry : input.size());
    require(skip.shape.back() == width, "skip has rows of ", skip.shape.back(), ", not ", width);

    auto* const normalized = static_cast<float*>(call.allocate_output(0, input.shape));
    auto* const sum =
        outputs_sum_ ? static_cast<float*>(call.allocate_output(kSumOutput, input.shape)) : normalized;
    const auto* const inputs = input.values<float>();
    const auto* const skips = skip.values<float>();
    const auto* const gain = gamma.values<float>();
    context.pool.for_each_range(
        width > 0 ? input.size() / width : 0, get_items_per_task(width), [&](Index begin, Index end) {
          for (Index offset = begin * width; offset < end * width; offset += width) {
            context.kernels.layers.add_and_normalize(inputs + offset,
                                                     skips + (shared ? offset % entry : offset), gain,
                                                     epsilon_, width, sum + offset, normalized + offset);
          }
        });
  }

 private:
  float epsilon_;
  bool outputs_sum_;
};

const OperatorRegistration kRegistration({"com.microsoft", "SkipSimplifiedLayerNormalization", check,
                                          create_kernel<NormKernel>});

}  // namespace
}  // namespace qmoe
