// com.microsoft::QMoE
#include <bit>
#include <cmath>
#include <cstring>
#include <map>

#include "ops/moe/moe.h"
#include "ort/inputs/float_rows.h"
#include "ort/kernel.h"

namespace qmoe {
namespace {

constexpr size_t kInput = 0;
constexpr size_t kRouterProbs = 1;
constexpr size_t kRouterWeights = 14;
constexpr size_t kNone = SIZE_MAX;
constexpr int64_t kFp4Block = 32;

struct Input {
  size_t index;
  const char* name;
};

struct Projection {
  const char* bits;
  Input weights;
  Input scales;
  Input bias;
  Input zero_points;
  Input global_scale;
};

// clang-format off
constexpr Projection kFc1{"fc1_expert_weight_bits", {2, "fc1_experts_weights"}, {3, "fc1_scales"},
                          {4, "fc1_experts_bias"}, {11, "fc1_zero_points"}, {15, "fc1_global_scale"}};
constexpr Projection kFc2{"fc2_expert_weight_bits", {5, "fc2_experts_weights"}, {6, "fc2_scales"},
                          {7, "fc2_experts_bias"}, {12, "fc2_zero_points"}, {16, "fc2_global_scale"}};
constexpr Projection kFc3{"fc3_expert_weight_bits", {8, "fc3_experts_weights"}, {9, "fc3_scales"},
                          {10, "fc3_experts_bias"}, {13, "fc3_zero_points"}, {kNone, "fc3_global_scale"}};
// clang-format on

const std::map<std::string, Nonlinearity>& get_nonlinearities() {
  static const std::map<std::string, Nonlinearity> by_name = {
      {"identity", Nonlinearity::identity}, {"relu", Nonlinearity::relu}, {"relu2", Nonlinearity::relu2},
      {"silu", Nonlinearity::silu},         {"gelu", Nonlinearity::gelu}, {"swiglu", Nonlinearity::silu},
      {"geglu", Nonlinearity::gelu}};
  return by_name;
}

template <class Node>
int64_t get_weight_bits(const Node& node, const Projection& projection) {
  return node.get_int(projection.bits, node.get_int("expert_weight_bits", 4));
}

// A node that is merely malformed is claimed, so that it fails at load with a clear message.
void check(const CandidateNode& node) {
  node.require_known_attributes({"accuracy_level", "activation_alpha", "activation_beta", "activation_type",
                                 "block_size", "expert_weight_bits", kFc1.bits, kFc2.bits, kFc3.bits, "k",
                                 "normalize_routing_weights", "quant_type", "swiglu_fusion", "swiglu_limit",
                                 "swiglu_limit_after_activation", "use_sparse_mixer", "weights_prepacked"});
  node.require_known_inputs({0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16});
  node.require_type(kInput, {kFloat, kHalf});
  const std::string activation = node.get_string("activation_type", "relu");
  require(get_nonlinearities().contains(activation), "its activation is ", activation);

  const std::string quant_type = node.get_string("quant_type", "int");
  const bool fp4 = quant_type == "fp4";
  require(fp4 || quant_type == "int", "its weights are ", quant_type);
  // The attribute's meaning is inverted: for MXFP4, 1 is the plain row-major layout.
  require((node.get_int("weights_prepacked", -1) == 1) == fp4, "its weights are laid out for a GPU");
  require(!fp4 || !node.has_input(kFc3.weights.index), "its MXFP4 weights have a third projection");

  for (const Projection& projection : {kFc1, kFc2, kFc3}) {
    if (!node.has_input(projection.weights.index)) continue;
    const int64_t bits = get_weight_bits(node, projection);
    require(bits == 4 || (bits == 8 && !fp4), "its weights have ", bits, " bits");
    node.require_type(projection.weights.index, {kUint8});
    fp4 ? node.require_type(projection.scales.index, {kFloat8E8M0})
        : node.require_type(projection.scales.index, {kFloat, kHalf});
    require(!node.has_input(fp4 ? projection.zero_points.index : projection.global_scale.index), "its ",
            quant_type, " weights have ", fp4 ? "zero points" : "a global scale");
    for (const Input& input : {projection.weights, projection.scales, projection.bias, projection.zero_points,
                               projection.global_scale}) {
      node.require_constant(input.index);
    }
    const Shape shape = node.shape(projection.weights.index);
    require(shape.empty() || shape.back() % (kMinGroupSize * bits / 8) == 0,
            "its sizes are not multiples of ", kMinGroupSize);
  }
}

StoredWeights read_projection(const NodeInfo& node, const Projection& projection, int64_t experts,
                              int64_t rows, int64_t k) {
  const auto constant = [&](Input input) { return node.get_constant(input.index, input.name); };
  const bool fp4 = node.get_string("quant_type", "int") == "fp4";
  const int64_t bits = get_weight_bits(node, projection);
  const Tensor codes = constant(projection.weights);
  codes.expect_shape({experts, rows, k * bits / 8});

  const Tensor scales = constant(projection.scales);
  scales.expect_rank(2, 3);
  int64_t block = node.get_int("block_size", 0);
  if (block <= 0) block = fp4 ? kFp4Block : 0;
  require(block == 0 || (block >= kMinGroupSize && std::has_single_bit(static_cast<uint64_t>(block))),
          "block_size is ", block, ", not a power of two from ", kMinGroupSize);
  const bool row_wise = scales.shape.size() == 2 && !fp4;
  if (row_wise || block == 0) block = k;
  require(k % block == 0, codes.name, " has rows of ", k, ", which block_size ", block, " does not divide");
  row_wise ? scales.expect_shape({experts, rows}) : scales.expect_shape({experts, rows, k / block});

  const Tensor zero_points = constant(projection.zero_points);
  const int64_t run = row_wise ? rows : k / block;
  if (zero_points && row_wise) zero_points.expect_shape({experts, ceil_div(run * bits, 8)});
  if (zero_points && !row_wise) zero_points.expect_shape({experts, rows, ceil_div(run * bits, 8)});
  const Tensor bias = constant(projection.bias);
  if (bias) bias.expect_shape({experts, rows});
  const Tensor global_scale = constant(projection.global_scale);
  if (fp4) global_scale.expect_shape({experts});

  return {.format = fp4         ? WeightFormat::fp4
                    : bits == 4 ? WeightFormat::int4
                                : WeightFormat::int8,
          .matrix_count = experts,
          .n = rows,
          .k = k,
          .block_size = block,
          .codes = codes.values<uint8_t>(),
          .scales = scales.as_floats(),
          .zero_points = zero_points.values<uint8_t>(),
          .zero_point_run = run,
          .matrix_scales = global_scale.as_floats(),
          .bias = bias.as_floats()};
}

WeightColumns read_up(const NodeInfo& node, int64_t experts, int64_t hidden, int64_t intermediate_size) {
  const std::string activation = node.get_string("activation_type", "relu");
  const bool needs_gate = activation == "swiglu" || activation == "geglu";
  const int64_t fusion = needs_gate ? node.get_int("swiglu_fusion", 0) : 0;
  const bool has_fc3 = static_cast<bool>(node.get_constant(kFc3.weights.index, kFc3.weights.name));
  require(fusion >= 0 && fusion <= 2, "swiglu_fusion is ", fusion);
  require(!needs_gate || (fusion == 0) == has_fc3, activation, " with swiglu_fusion=", fusion,
          has_fc3 ? " cannot take " : " needs ", kFc3.weights.name);

  const StoredWeights fc1 =
      read_projection(node, kFc1, experts, fusion > 0 ? 2 * intermediate_size : intermediate_size, hidden);
  if (fusion == 1) return {intermediate_size, {fc1, 1, 2}, RowSelection{fc1, 0, 2}};
  if (fusion == 2) return {intermediate_size, {fc1, intermediate_size, 1}, RowSelection{fc1}};
  if (!has_fc3) return {intermediate_size, {fc1}};
  const StoredWeights fc3 = read_projection(node, kFc3, experts, intermediate_size, hidden);
  require(fc3.block_size == fc1.block_size, kFc1.scales.name, " and ", kFc3.scales.name,
          " have different blocks");
  return {intermediate_size, {fc3}, RowSelection{fc1}};
}

Activation read_activation(const NodeInfo& node, bool gated) {
  const std::string name = node.get_string("activation_type", "relu");
  Activation activation{.function = get_nonlinearities().at(name), .gated = gated};
  if (name == "swiglu") {
    activation.alpha = node.get_float("activation_alpha", 1);
    activation.beta = node.get_float("activation_beta", 0);
    activation.limit = node.get_float("swiglu_limit", INFINITY);
    activation.limit_after = node.get_int("swiglu_limit_after_activation", 0) == 1;
  }
  return activation;
}

class QMoEKernel final : public Kernel {
 public:
  QMoEKernel(const NodeInfo& node, const SessionConfig& config) : experts_(config.experts) {
    const Tensor fc2 = node.get_constant(kFc2.weights.index, kFc2.weights.name);
    fc2.expect_rank(3, 3);
    require(fc2.size() > 0, fc2.name, " is empty");
    const int64_t experts = fc2.shape[0];
    const int64_t hidden = fc2.shape[1];
    const int64_t intermediate_size = fc2.shape[2] * 8 / get_weight_bits(node, kFc2);
    ExpertColumns columns;
    try {
      columns.up = read_up(node, experts, hidden, intermediate_size);
      columns.down = {hidden, {read_projection(node, kFc2, experts, hidden, intermediate_size)}};
    } catch (const std::invalid_argument& error) {
      require(false, error.what(), " (", fc2.name, " is ", format_shape(fc2.shape),
              "; weights are [experts, outputs, packed inputs])");
    }
    require(hidden % kMinGroupSize == 0, fc2.name, " has ", hidden,
            " outputs, which do not fill whole bytes of input");

    const RoutingRule routing{experts, node.get_int("k", 1),
                              node.get_int("normalize_routing_weights", 0) == 1,
                              node.get_int("use_sparse_mixer", 0) == 1};
    require(routing.k >= 1 && routing.k <= experts, "k is ", routing.k, " with ", experts, " experts");
    require(!routing.sparse_mixer || routing.k == 2, "use_sparse_mixer needs k = 2, not ", routing.k);
    // ONNX Runtime fills in the default, so a level of 0 is indistinguishable from an absent one.
    const int64_t level = node.get_int("accuracy_level", 0);
    const bool quantize = (level == 0 ? config.accuracy_level : level) == kInt8Accuracy;
    layer_ = {routing, read_activation(node, columns.up.gates.has_value()), &experts_->pool,
              &experts_->add_layer(node, columns, routing.k, quantize, config.kernels)};
  }

  [[nodiscard]] bool is_packed_input(int input) const override {
    return input != kInput && input != kRouterProbs && input != kRouterWeights;
  }

  void pack(ThreadPool& pool) override { experts_->pack(*layer_.experts, pool); }

  void run(const Context& context, const KernelCall& call) const override {
    const Index hidden = layer_.down().n();
    const Index experts = layer_.routing.experts;
    const Tensor input = call.get_input(kInput, "input");
    input.expect_rank(2, 3);
    require(input.shape.back() == hidden, "input has rows of ", input.shape.back(), ", and the experts take ",
            hidden);
    const Index tokens = input.size() / hidden;
    const Tensor logits = call.get_input(kRouterProbs, "router_probs");
    const Tensor router_weights = call.get_input(kRouterWeights, "router_weights");
    logits.expect_shape({tokens, experts});
    if (router_weights) router_weights.expect_shape({tokens, experts});
    void* const output = call.allocate_output(0, input.shape);

    // Calibrating the KV cache must not read any expert from the disk.
    if (const auto& sequences = call.run().request().sequences;
        !sequences.empty() && sequences[0].cache->kv_cache().is_calibrating()) {
      std::memset(output, 0, input.size() * (input.type == kFloat ? 4 : 2));
      return;
    }

    FloatRows input_rows(context, input.type, hidden);
    FloatRows logit_rows(context, logits.type, experts);
    FloatRows router_weight_rows(context, router_weights.type, experts);
    FloatRows output_rows(context, input.type, hidden);
    for (Index first = 0; first < tokens; first += input_rows.get_max_row_count()) {
      const Index count = std::min(input_rows.get_max_row_count(), tokens - first);
      const MoeInput part{input_rows.read(input.data, first, count),
                          logit_rows.read(logits.data, first, count),
                          router_weight_rows.read(router_weights.data, first, count), count};
      output_rows.write(output, first, count, [&](float* result) { run_moe(context, layer_, part, result); });
    }
  }

 private:
  std::shared_ptr<SessionExperts> experts_;
  MoeLayer layer_{};
};

const OperatorRegistration kRegistration({"com.microsoft", "QMoE", check, create_kernel<QMoEKernel>});

}  // namespace
}  // namespace qmoe
