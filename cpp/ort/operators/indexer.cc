// A sparse-attention indexer: qmoe::IndexScores, and the ScatterElements that appends to its keys.
//
// If the keys' tensor has no rows, the keys are in the caches of the request's sequences, under its name.
#include <algorithm>

#include "ops/layers/index_scores.h"
#include "ort/kernel.h"

namespace qmoe {
namespace {

enum : uint8_t { kQueries, kKeys, kWeights };
enum : uint8_t { kData, kIndices, kUpdates };

constexpr int kScatterVersion = 18;

// `keys` has rank 3. `new_rows` has a row per token if the keys are cached; otherwise it may have one per
// group.
bool are_keys_cached(const KernelCall& call, const Tensor& keys, const Tensor& new_rows) {
  const Index sequence_count = std::ssize(call.run().request().sequences);
  if (sequence_count == 0) return false;
  if (keys.shape[0] == 0) {
    call.run().check_token_shape(new_rows.shape[0], new_rows.shape[1]);
    return true;
  }
  require(new_rows.shape[0] == sequence_count, "the indexer's keys are ", format_shape(keys.shape),
          "; expected no rows in a ragged batch");
  return false;
}

class IndexScoresKernel final : public Kernel {
 public:
  static void check(const CandidateNode& node) {
    node.require_known_attributes({"scale"});
    node.require_known_inputs({kQueries, kKeys, kWeights});
    for (const size_t input : {kQueries, kKeys, kWeights}) node.require_type(input, {kFloat});
  }

  IndexScoresKernel(const NodeInfo& node, const SessionConfig& /*config*/)
      : scale_(node.get_float("scale", 1)), keys_name_(node.input_name(kKeys)) {}

  void run(const Context& context, const KernelCall& call) const override {
    const Tensor queries = call.get_input(kQueries, "queries");
    const Tensor keys = call.get_input(kKeys, "keys");
    const Tensor weights = call.get_input(kWeights, "weights");
    queries.expect_rank(4, 4);
    keys.expect_rank(3, 3);
    require(queries.size() > 0, "queries is empty");
    const bool is_cached = are_keys_cached(call, keys, queries);
    const std::vector<const IndexerKeyCache*> token_caches =
        is_cached ? get_token_caches(call, queries.shape[3]) : std::vector<const IndexerKeyCache*>();
    const IndexScores index{.batch_size = queries.shape[0],
                            .token_count = queries.shape[1],
                            .head_count = queries.shape[2],
                            .key_size = queries.shape[3],
                            .key_count = keys.shape[1],
                            .queries = queries.values<float>(),
                            .keys = keys.values<float>(),
                            .weights = weights.values<float>(),
                            .scale = scale_,
                            .token_caches = token_caches};
    keys.expect_shape({is_cached ? 0 : index.batch_size, index.key_count, index.key_size});
    if (weights) weights.expect_shape({index.batch_size, index.token_count, 1, index.head_count});
    const int64_t shape[] = {index.batch_size, index.token_count, 1, index.key_count};
    compute_index_scores(context, index, static_cast<float*>(call.allocate_output(0, shape)));
  }

 private:
  [[nodiscard]] std::vector<const IndexerKeyCache*> get_token_caches(const KernelCall& call,
                                                                     Index key_size) const {
    std::vector<const IndexerKeyCache*> token_caches;
    for (const SequenceInput& sequence : call.run().request().sequences) {
      const IndexerKeyCache& cache = sequence.cache->get_indexer_keys(keys_name_);
      const Index length = sequence.past_length + sequence.token_count;
      require(cache.length() == length && cache.key_size() == key_size, "the indexer cache holds ",
              cache.length(), " keys of size ", cache.key_size(), ", expected ", length, " of size ",
              key_size);
      token_caches.insert(token_caches.end(), sequence.token_count, &cache);
    }
    return token_caches;
  }

  float scale_;
  std::string keys_name_;
};

class AppendKeysKernel final : public Kernel {
 public:
  static bool matches(Ort::ConstNode node) {
    const auto consumers = node.GetOutputs().at(0).GetConsumers();
    return !consumers.empty() && std::ranges::all_of(consumers, [](const auto& consumer) {
      return consumer.node.GetOperatorType() == "IndexScores" && consumer.index == kKeys;
    });
  }

  static void check(const CandidateNode& node) {
    node.require_known_attributes({"axis", "reduction"});
    node.require_type(kData, {kFloat});
    node.require_type(kIndices, {kInt64});
    require(node.get_int("axis", 0) == 1 && node.get_string("reduction", "none") == "none",
            "its axis is not 1, or it has a reduction");
  }

  AppendKeysKernel(const NodeInfo& node, const SessionConfig& /*config*/) : keys_name_(node.output_name(0)) {}

  void run(const Context& /*context*/, const KernelCall& call) const override {
    const Tensor data = call.get_input(kData, "data");
    const Tensor indices = call.get_input(kIndices, "indices");
    const Tensor updates = call.get_input(kUpdates, "updates");
    data.expect_rank(3, 3);
    updates.expect_rank(3, 3);
    indices.expect_shape({updates.shape[0], updates.shape[1], updates.shape[2]});
    auto* const output = static_cast<float*>(call.allocate_output(0, data.shape));
    if (are_keys_cached(call, data, updates)) return append_to_caches(call, indices, updates);

    const Index length = data.shape[1];
    require(updates.shape[0] <= data.shape[0] && updates.shape[2] <= data.shape[2], "updates is ",
            format_shape(updates.shape), ", which exceeds data's ", format_shape(data.shape));
    if (output != data.data) std::copy_n(data.values<float>(), data.size(), output);
    const auto* index = indices.values<int64_t>();
    const auto* update = updates.values<float>();
    for (Index row = 0; row < updates.shape[0] * updates.shape[1]; ++row) {
      float* const keys = output + row / updates.shape[1] * length * data.shape[2];
      for (Index column = 0; column < updates.shape[2]; ++column, ++index) {
        require(*index >= -length && *index < length, "indices holds ", *index, " for an axis of ", length);
        keys[(*index < 0 ? *index + length : *index) * data.shape[2] + column] = *update++;
      }
    }
  }

 private:
  void append_to_caches(const KernelCall& call, const Tensor& indices, const Tensor& updates) const {
    const Index key_size = updates.shape[2];
    const auto* index = indices.values<int64_t>();
    const auto* keys = updates.values<float>();
    for (const SequenceInput& sequence : call.run().request().sequences) {
      for (Index position = sequence.past_length; position < sequence.past_length + sequence.token_count;
           ++position) {
        require(std::count(index, index + key_size, position) == key_size,
                "a cached indexer key must be stored at its token's position, ", position);
        index += key_size;
      }
      sequence.cache->get_indexer_keys(keys_name_)
          .append_keys(sequence.past_length, keys, sequence.token_count, key_size);
      keys += sequence.token_count * key_size;
    }
  }

  std::string keys_name_;
};

const OperatorRegistration kIndexScores({"qmoe", "IndexScores", IndexScoresKernel::check,
                                         create_kernel<IndexScoresKernel>});
const OperatorRegistration kAppendKeys({"", "ScatterElements", AppendKeysKernel::check,
                                        create_kernel<AppendKeysKernel>, kScatterVersion,
                                        AppendKeysKernel::matches});

}  // namespace
}  // namespace qmoe
