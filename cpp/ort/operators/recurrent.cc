// qmoe::CausalConvolution, qmoe::LinearRecurrence and qmoe::SelectiveScan
#include "ops/layers/recurrent.h"

#include "ort/kernel.h"

namespace qmoe {
namespace {

// The leading inputs of all three operators.
enum : uint8_t { kPast, kPositions, kRealCount, kFirstOperatorInput };

void check_state_and_floats(const CandidateNode& node, size_t max_input_count) {
  node.require_type(kPast, {kFloat});
  for (size_t input = kFirstOperatorInput; input < max_input_count; ++input)
    node.require_type(input, {kFloat});
  require(!node.has_input(max_input_count), "it has too many inputs");
  require(node.has_output(0) && node.has_output(1) && !node.has_output(2), "it does not have two outputs");
}

Index read_size(const NodeInfo& node, const char* name) {
  const Index size = node.get_int(name, 0);
  require(size >= 1 && size <= kMaxDimension, name, " is ", size);
  return size;
}

struct BatchBinding : RecurrentBatch {
  Index batch_size;  // of the tensors with a row per token
  Index length;
  std::vector<RecurrentState::Update> updates;  // keeps the cached states alive during the call
};

// An input with a row for each token. With the attribute NAME_offset, only some of its columns are read.
class TokenInput {
 public:
  TokenInput(const NodeInfo& node, size_t input, const char* name, Index count)
      : input_(input),
        name_(name),
        count_(count),
        offset_(node.get_int((name + std::string("_offset")).c_str(), -1)) {}

  [[nodiscard]] bool is_present(const KernelCall& call) const {
    return static_cast<bool>(call.get_input(input_, name_));
  }

  [[nodiscard]] TokenRows read(const KernelCall& call, const BatchBinding& batch) const {
    const Tensor tensor = call.get_input(input_, name_);
    tensor.expect_rank(3, 3);
    const Index width = offset_ < 0 ? count_ : std::max(tensor.shape[2], offset_ + count_);
    tensor.expect_shape({batch.batch_size, batch.length, width});
    return {tensor.values<float>() + std::max<Index>(offset_, 0), width};
  }

 private:
  size_t input_;
  const char* name_;
  Index count_;
  Index offset_;
};

// From the run's request if it has sequences, otherwise from `real_count`. The states are left unset.
void read_sequences(const KernelCall& call, BatchBinding& batch) {
  const RunRequest& request = call.run().request();
  if (!request.sequences.empty()) {
    call.run().check_token_shape(batch.batch_size, batch.length);
    for (size_t i = 0; i < request.sequences.size(); ++i)
      batch.sequences.push_back({request.first_rows[i], request.sequences[i].token_count, 0, {}, {}});
    return;
  }
  const Tensor real_count = call.get_input(kRealCount, "real_count");
  real_count.expect_shape({batch.batch_size, 1});
  for (Index row = 0; row < batch.batch_size; ++row) {
    const Index token_count = real_count.values<int64_t>()[row];
    require(token_count >= 0 && token_count <= batch.length, "real_count[", row, "] is ", token_count,
            " with ", batch.length, " tokens");
    batch.sequences.push_back({row * batch.length, token_count, batch.length - token_count, {}, {}});
  }
}

// `state_shape` is that of one sequence. If `past` has no rows, the states are in the sequences' caches.
template <class... Sizes>
BatchBinding bind_batch(const KernelCall& call, const Kernel* layer_key, Index output_width,
                        Sizes... state_shape) {
  const Tensor past = call.get_input(kPast, "past");
  const Tensor positions = call.get_input(kPositions, "positions");
  positions.expect_rank(2, 2);
  require(positions.size() > 0, "positions has no tokens");
  BatchBinding batch{{}, positions.shape[0], positions.shape[1], {}};
  read_sequences(call, batch);

  const std::vector<SequenceInput>& inputs = call.run().request().sequences;
  const bool is_cached = !inputs.empty() && !past.shape.empty() && past.shape[0] == 0;
  past.expect_shape({is_cached ? 0 : std::ssize(batch.sequences), state_shape...});
  const int64_t output_shape[] = {batch.batch_size, batch.length, output_width};
  batch.output = static_cast<float*>(call.allocate_output(0, output_shape));
  auto* const present = static_cast<float*>(call.allocate_output(1, past.shape));
  const Index state_size = (state_shape * ...);
  for (Index i = 0; i < std::ssize(batch.sequences); ++i) {
    RecurrentBatch::Sequence& sequence = batch.sequences[i];
    if (is_cached) {
      const auto& [cache, past_length, token_count, keep_snapshot] = inputs[i];
      RecurrentState& state = cache->get_recurrent_state(layer_key, state_size);
      batch.updates.push_back(state.prepare_update(past_length, token_count, keep_snapshot));
      sequence.past = batch.updates.back().past.get();
      sequence.present = batch.updates.back().present;
    } else {
      const bool restarts = positions.values<int64_t>()[sequence.first_row] == 0;
      sequence.past = restarts ? nullptr : past.values<float>() + i * state_size;
      sequence.present = present + i * state_size;
    }
  }
  return batch;
}

class ConvolutionKernel final : public Kernel {
 public:
  enum : uint8_t { kX = kFirstOperatorInput, kWeights, kBias, kInputCount };

  static void check(const CandidateNode& node) {
    node.require_known_attributes({"channels", "silu", "width", "x_offset"});
    check_state_and_floats(node, kInputCount);
  }

  ConvolutionKernel(const NodeInfo& node, const SessionConfig& /*config*/)
      : width_(read_size(node, "width")),
        channels_(read_size(node, "channels")),
        silu_(node.get_int("silu", 0) != 0),
        x_(node, kX, "x", channels_) {}

  void run(const Context& context, const KernelCall& call) const override {
    const Tensor weights = call.get_input(kWeights, "weights");
    const Tensor bias = call.get_input(kBias, "bias");
    weights.expect_shape({width_, channels_});
    if (bias) bias.expect_shape({channels_});
    const BatchBinding batch = bind_batch(call, this, channels_, width_ - 1, channels_);
    const Convolution layer{
        width_, channels_, x_.read(call, batch), weights.values<float>(), bias.values<float>(), silu_};
    run_layer(context, layer, batch);
  }

 private:
  Index width_, channels_;
  bool silu_;
  TokenInput x_;
};

class LinearRecurrenceKernel final : public Kernel {
 public:
  enum : uint8_t { kQuery = kFirstOperatorInput, kKey, kValue, kDecay, kBeta, kInputCount };

  static void check(const CandidateNode& node) {
    node.require_known_attributes({"beta_offset", "decay_by_key", "decay_offset", "heads", "key_heads",
                                   "key_offset", "key_size", "query_offset", "scale", "value_offset",
                                   "value_size"});
    check_state_and_floats(node, kInputCount);
  }

  LinearRecurrenceKernel(const NodeInfo& node, const SessionConfig& /*config*/)
      : heads_(read_size(node, "heads")),
        key_heads_(read_size(node, "key_heads")),
        key_size_(read_size(node, "key_size")),
        value_size_(read_size(node, "value_size")),
        decay_by_key_(node.get_int("decay_by_key", 0) != 0),
        scale_(node.get_float("scale", 1)),
        query_(node, kQuery, "query", key_heads_ * key_size_),
        key_(node, kKey, "key", key_heads_ * key_size_),
        value_(node, kValue, "value", heads_ * value_size_),
        decay_(node, kDecay, "decay", decay_by_key_ ? heads_ * key_size_ : heads_),
        beta_(node, kBeta, "beta", heads_) {
    require(heads_ % key_heads_ == 0, "heads ", heads_, " is not a multiple of key_heads ", key_heads_);
  }

  void run(const Context& context, const KernelCall& call) const override {
    const BatchBinding batch = bind_batch(call, this, heads_ * value_size_, heads_, key_size_, value_size_);
    const LinearRecurrence layer{.heads = heads_,
                                 .key_heads = key_heads_,
                                 .key_size = key_size_,
                                 .value_size = value_size_,
                                 .query = query_.read(call, batch),
                                 .key = key_.read(call, batch),
                                 .value = value_.read(call, batch),
                                 .decay = decay_.read(call, batch),
                                 .beta = beta_.is_present(call) ? beta_.read(call, batch) : TokenRows{},
                                 .decay_by_key = decay_by_key_,
                                 .scale = scale_};
    run_layer(context, layer, batch);
  }

 private:
  Index heads_, key_heads_, key_size_, value_size_;
  bool decay_by_key_;
  float scale_;
  TokenInput query_, key_, value_, decay_, beta_;
};

class SelectiveScanKernel final : public Kernel {
 public:
  enum : uint8_t { kX = kFirstOperatorInput, kStep, kB, kC, kRates, kInputCount };

  static void check(const CandidateNode& node) {
    node.require_known_attributes({"b_offset", "c_offset", "channels", "size", "step_offset", "x_offset"});
    check_state_and_floats(node, kInputCount);
  }

  SelectiveScanKernel(const NodeInfo& node, const SessionConfig& /*config*/)
      : size_(read_size(node, "size")),
        channels_(read_size(node, "channels")),
        x_(node, kX, "x", channels_),
        step_(node, kStep, "step", channels_),
        b_(node, kB, "b", size_),
        c_(node, kC, "c", size_) {}

  void run(const Context& context, const KernelCall& call) const override {
    const Tensor rates = call.get_input(kRates, "rates");
    rates.expect_shape({size_, channels_});
    const BatchBinding batch = bind_batch(call, this, channels_, size_, channels_);
    const SelectiveScan layer{.size = size_,
                              .channels = channels_,
                              .x = x_.read(call, batch),
                              .step = step_.read(call, batch),
                              .b = b_.read(call, batch),
                              .c = c_.read(call, batch),
                              .rates = rates.values<float>()};
    run_layer(context, layer, batch);
  }

 private:
  Index size_, channels_;
  TokenInput x_, step_, b_, c_;
};

const OperatorRegistration kConvolution({"qmoe", "CausalConvolution", ConvolutionKernel::check,
                                         create_kernel<ConvolutionKernel>});
const OperatorRegistration kLinear({"qmoe", "LinearRecurrence", LinearRecurrenceKernel::check,
                                    create_kernel<LinearRecurrenceKernel>});
const OperatorRegistration kSelective({"qmoe", "SelectiveScan", SelectiveScanKernel::check,
                                       create_kernel<SelectiveScanKernel>});

}  // namespace
}  // namespace qmoe
