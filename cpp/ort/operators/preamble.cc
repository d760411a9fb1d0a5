// qmoe::PlaceTokens and qmoe::AttentionLengths
#include <algorithm>
#include <numeric>

#include "ort/kernel.h"

namespace qmoe {
namespace {

constexpr const char* kInvalidInputMessage =
    "attention_mask must hold a 0 or 1 for every cached and new token of every row, and input_ids must lie "
    "in the vocabulary";
constexpr const char* kInvalidCacheMessage =
    "the cache must be as long as attention_mask less the new tokens, or have room for them too";

void require_output_count(const CandidateNode& node, size_t count) {
  for (size_t output = 0; output <= count; ++output)
    require(node.has_output(output) == (output < count), "it does not have ", count, " outputs");
}

template <class T = int64_t>
T* allocate_typed_output(const KernelCall& call, size_t index, std::initializer_list<int64_t> shape) {
  return static_cast<T*>(call.allocate_output(index, shape));
}

class PlaceTokensKernel final : public Kernel {
 public:
  enum : uint8_t { kInputIds, kMask, kLogitsPositions };
  enum : uint8_t { kIds, kPositions, kRealCount, kCachedCount, kTotal, kSlots, kOutputCount };

  static void check(const CandidateNode& node) {
    node.require_known_attributes({"vocab_size"});
    node.require_known_inputs({kInputIds, kMask, kLogitsPositions});
    require_output_count(node, kOutputCount);
  }

  PlaceTokensKernel(const NodeInfo& node, const SessionConfig& /*config*/)
      : vocab_size_(node.get_int("vocab_size", 0)) {}

  void run(const Context& /*context*/, const KernelCall& call) const override {
    const Tensor input_ids = call.get_input(kInputIds, "input_ids");
    const Tensor mask = call.get_input(kMask, "attention_mask");
    input_ids.expect_rank(2, 2);
    if (call.run().is_ragged(input_ids.shape[0])) return run_ragged(call, input_ids);
    mask.expect_rank(2, 2);
    const Index batch = input_ids.shape[0];
    const Index token_count = input_ids.shape[1];
    const Index total = mask.shape[1];
    require(batch > 0 && token_count > 0, "input_ids has no tokens");
    require(mask.shape[0] == batch, "the batch is ", batch, " in input_ids and ", mask.shape[0],
            " in attention_mask");
    require(total >= token_count, kInvalidInputMessage);
    const std::vector<Index> logits_positions =
        read_logits_positions(call.get_input(kLogitsPositions, "logits_positions"), token_count);

    auto* const ids = allocate_typed_output(call, kIds, {batch, token_count});
    auto* const positions = allocate_typed_output(call, kPositions, {batch, token_count});
    auto* const real_count = allocate_typed_output(call, kRealCount, {batch, 1});
    auto* const cached_count = allocate_typed_output(call, kCachedCount, {batch, 1});
    auto* const logits_slots = allocate_typed_output(call, kSlots, {batch, std::ssize(logits_positions), 1});
    *allocate_typed_output(call, kTotal, {}) = total;
    std::vector<Index> slots(token_count);
    for (Index b = 0; b < batch; ++b) {
      const std::span flags(mask.values<int64_t>() + b * total, total);
      cached_count[b] = count_ones(flags.first(total - token_count));
      real_count[b] = count_ones(flags.last(token_count));
      Index next_real = 0;
      Index next_padding = real_count[b];
      for (Index t = 0; t < token_count; ++t) {
        const bool is_real = flags[total - token_count + t] == 1;
        const int64_t id = is_real ? input_ids.values<int64_t>()[b * token_count + t] : 0;
        require(id >= 0 && id < vocab_size_, kInvalidInputMessage);
        slots[t] = is_real ? next_real++ : next_padding++;
        ids[b * token_count + slots[t]] = id;
        positions[b * token_count + t] = cached_count[b] + t;
      }
      std::ranges::transform(logits_positions, logits_slots + b * std::ssize(logits_positions),
                             [&](Index t) { return slots[t]; });
    }
  }

 private:
  // The request describes the sequences, so the mask is not read. The two counts are given per token.
  void run_ragged(const KernelCall& call, const Tensor& input_ids) const {
    const RunRequest& request = call.run().request();
    const Index token_count = input_ids.shape[1];
    call.run().check_token_shape(1, token_count);
    const std::span ids(input_ids.values<int64_t>(), token_count);
    for (const int64_t id : ids)
      require(id >= 0 && id < vocab_size_, "input_ids holds ", id, ", outside the vocabulary of ",
              vocab_size_);
    const std::vector<Index> logits_positions =
        read_logits_positions(call.get_input(kLogitsPositions, "logits_positions"), token_count);

    std::ranges::copy(ids, allocate_typed_output(call, kIds, {1, token_count}));
    std::ranges::copy(logits_positions,
                      allocate_typed_output(call, kSlots, {1, std::ssize(logits_positions), 1}));
    *allocate_typed_output(call, kTotal, {}) = request.max_length;
    auto* positions = allocate_typed_output(call, kPositions, {1, token_count});
    auto* real_counts = allocate_typed_output(call, kRealCount, {1, token_count});
    auto* cached_counts = allocate_typed_output(call, kCachedCount, {1, token_count});
    for (const SequenceInput& sequence : request.sequences) {
      std::iota(positions, positions + sequence.token_count, sequence.past_length);
      positions += sequence.token_count;
      real_counts = std::fill_n(real_counts, sequence.token_count, sequence.token_count);
      cached_counts = std::fill_n(cached_counts, sequence.token_count, sequence.past_length);
    }
  }

  static Index count_ones(std::span<const int64_t> flags) {
    uint64_t sum = 0;
    uint64_t bits = 0;
    for (const int64_t flag : flags) {
      sum += flag;
      bits |= flag;
    }
    require(bits <= 1, kInvalidInputMessage);
    return static_cast<Index>(sum);
  }

  // An empty tensor selects all tokens, and a negative position counts from the end.
  static std::vector<Index> read_logits_positions(const Tensor& positions, Index token_count) {
    positions.expect_rank(1, 1);
    std::vector<Index> columns(positions.size() > 0 ? positions.size() : token_count);
    for (Index i = 0; i < std::ssize(columns); ++i) {
      const Index column = positions.size() > 0 ? positions.values<int64_t>()[i] : i;
      require(column >= -token_count && column < token_count, "logits_positions holds ", column,
              ", which is out of data bounds with ", token_count, " new tokens");
      columns[i] = column < 0 ? column + token_count : column;
    }
    return columns;
  }

  int64_t vocab_size_;
};

class AttentionLengthsKernel final : public Kernel {
 public:
  enum : uint8_t { kPositions, kRealCount, kCachedCount, kTotal, kPastKey };

  static void check(const CandidateNode& node) {
    node.require_known_attributes({});
    node.require_known_inputs({kPositions, kRealCount, kCachedCount, kTotal, kPastKey});
    require_output_count(node, 2);
  }

  AttentionLengthsKernel(const NodeInfo& /*node*/, const SessionConfig& /*config*/) {}

  void run(const Context& /*context*/, const KernelCall& call) const override {
    const Tensor positions = call.get_input(kPositions, "positions");
    const Tensor real_count = call.get_input(kRealCount, "real_count");
    const Tensor cached_count = call.get_input(kCachedCount, "cached_count");
    const Tensor total_tensor = call.get_input(kTotal, "total");
    const Tensor past_key = call.get_input(kPastKey, "past_key");
    positions.expect_rank(2, 2);
    const Index batch = positions.shape[0];
    const Index token_count = positions.shape[1];
    if (call.run().is_ragged(batch)) {
      // Attention takes each sequence's length from the request, so these only bound the lengths.
      const auto max_length = static_cast<int32_t>(call.run().request().max_length);
      *allocate_typed_output<int32_t>(call, 0, {1}) = max_length - 1;
      *allocate_typed_output<int32_t>(call, 1, {}) = max_length;
      return;
    }
    real_count.expect_shape({batch, 1});
    cached_count.expect_shape({batch, 1});
    total_tensor.expect_size(1);
    const Index total = total_tensor.values<int64_t>()[0];
    require(total >= token_count && total <= kMaxDimension, "total is ", total, " with ", token_count,
            " new tokens");
    if (past_key) past_key.expect_rank(4, 4);
    const Index capacity = past_key ? past_key.shape[2] : 0;
    require(capacity == total - token_count || capacity >= total, kInvalidCacheMessage);

    auto* const last = allocate_typed_output<int32_t>(call, 0, {batch});
    *allocate_typed_output<int32_t>(call, 1, {}) = static_cast<int32_t>(total);
    for (Index b = 0; b < batch; ++b) {
      const Index cached = cached_count.values<int64_t>()[b];
      const Index added = past_key ? token_count : real_count.values<int64_t>()[b];
      require(cached >= 0 && added >= 0 && added <= total - cached, "row ", b, " has more tokens than total");
      last[b] = static_cast<int32_t>(std::max<Index>(cached + added, 1) - 1);
    }
  }
};

const OperatorRegistration kPlace({"qmoe", "PlaceTokens", PlaceTokensKernel::check,
                                   create_kernel<PlaceTokensKernel>});
const OperatorRegistration kLengths({"qmoe", "AttentionLengths", AttentionLengthsKernel::check,
                                     create_kernel<AttentionLengthsKernel>});

}  // namespace
}  // namespace qmoe
