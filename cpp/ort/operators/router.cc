// qmoe::GroupedTopK
#include "ops/moe/routing.h"
#include "ort/kernel.h"

namespace qmoe {
namespace {

void check(const CandidateNode& node) {
  node.require_known_attributes({"group_top", "groups", "k", "kept_groups", "normalize", "scale", "scoring"});
  node.require_known_inputs({0, 1});
  node.require_type(0, {kFloat});
  node.require_type(1, {kFloat});
  require(node.has_output(0) && node.has_output(1), "it lacks an output");
  const std::string scoring = node.get_string("scoring", "");
  require(scoring == "softmax" || scoring == "sigmoid", "its scoring is '", scoring, "'");
  const int64_t top = node.get_int("group_top", 0);
  require(top == 1 || top == 2, "it scores groups by their top ", top);
}

class GroupedTopKKernel final : public Kernel {
 public:
  GroupedTopKKernel(const NodeInfo& node, const SessionConfig& /*config*/)
      : router_{.k = node.get_int("k", 0),
                .sigmoid = node.get_string("scoring", "") == "sigmoid",
                .groups = node.get_int("groups", 1),
                .kept_groups = node.get_int("kept_groups", 1),
                .group_top = node.get_int("group_top", 1),
                .normalize = node.get_int("normalize", 1) != 0,
                .scale = node.get_float("scale", 1)} {}

  void run(const Context& context, const KernelCall& call) const override {
    const Tensor logits = call.get_input(0, "logits");
    const Tensor bias = call.get_input(1, "bias");
    logits.expect_rank(2, 3);
    const int64_t experts = logits.shape.back();
    bias.expect_shape({experts});
    router_.check(experts);
    const int64_t tokens = logits.size() / experts;
    const int64_t scores[] = {tokens, experts};
    Shape totals(logits.shape.begin(), logits.shape.end());
    totals.back() = 1;
    router_.run(context, logits.values<float>(), bias.values<float>(), tokens, experts,
                static_cast<float*>(call.allocate_output(0, scores)),
                static_cast<float*>(call.allocate_output(1, totals)));
  }

 private:
  GroupedRouter router_;
};

const OperatorRegistration kRegistration({"qmoe", "GroupedTopK", check, create_kernel<GroupedTopKKernel>});

}  // namespace
}  // namespace qmoe
