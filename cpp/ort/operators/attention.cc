// com.microsoft::GroupQueryAttention
#include "ops/attention/attention.h"

#include <algorithm>
#include <cmath>

#include "ort/kernel.h"

namespace qmoe {
namespace {

enum : uint8_t {
  kQuery,
  kKey,
  kValue,
  kPastKey,
  kPastValue,
  kLengths,
  kTotalLength,
  kCos,
  kSin,
  kPositions,
  kBias,
  kSinks,
  kQueryLengths = 16,
};

void check(const CandidateNode& node) {
  node.require_known_attributes({"causal", "do_rotary", "k_quant_type", "kv_num_heads", "local_window_size",
                                 "num_heads", "qk_norm_epsilon", "qk_output", "rotary_interleaved", "scale",
                                 "sliding_window_cache", "smooth_softmax", "softcap", "v_quant_type"});
  node.require_known_inputs({kQuery, kKey, kValue, kPastKey, kPastValue, kLengths, kTotalLength, kCos, kSin,
                             kPositions, kBias, kSinks, kQueryLengths});
  for (const size_t input : {kQuery, kPastKey, kPastValue}) node.require_type(input, {kFloat});
  require(node.has_output(1) && node.has_output(2), "it does not output its cache");
  require(!node.has_output(3) && node.get_int("qk_output", 0) == 0, "it outputs its scores");
  require(node.get_int("sliding_window_cache", 0) == 0, "its cache holds only the window");
  require(node.get_int("smooth_softmax", 0) != 1 || node.has_input(kSinks), "it uses smooth_softmax");
  require(
      node.get_string("k_quant_type", "NONE") == "NONE" && node.get_string("v_quant_type", "NONE") == "NONE",
      "its cache is quantized");
  const int64_t window = node.get_int("local_window_size", -1);
  require(window == -1 || (window > 0 && node.get_int("causal", 1) == 1), "its local_window_size is ",
          window);
}

class AttentionKernel final : public Kernel {
 public:
  AttentionKernel(const NodeInfo& node, const SessionConfig& /*config*/)
      : rotate_(node.get_int("do_rotary", 0) == 1), interleaved_(node.get_int("rotary_interleaved", 0) == 1) {
    attributes_.heads = node.get_int("num_heads", 0);
    attributes_.kv_heads = node.get_int("kv_num_heads", 0);
    attributes_.scale = node.get_float("scale", 0);
    attributes_.softcap = node.get_float("softcap", 0);
    attributes_.window = std::max<Index>(0, node.get_int("local_window_size", -1));
    attributes_.causal = node.get_int("causal", 1) == 1;
    require(
        attributes_.kv_heads > 0 && attributes_.heads > 0 && attributes_.heads % attributes_.kv_heads == 0,
        "num_heads ", attributes_.heads, " is not a multiple of kv_num_heads ", attributes_.kv_heads);
  }

  void run(const Context& context, const KernelCall& call) const override {
    Attention a = attributes_;
    const Index batch = read_heads(call, a);
    const RunRequest& request = call.run().request();
    const bool is_paged = !request.sequences.empty();
    const Index total_length = is_paged ? request.max_length : read_total_length(call, a.length);
    // With query_seqlens the total is only a bound, and does not mark a first prompt.
    const bool first_prompt =
        !is_paged && a.length == total_length && !call.get_input(kQueryLengths, "query_seqlens");
    const std::vector<Sequence> sequences =
        is_paged ? read_request_sequences(call, batch, a.length)
                 : read_sequences(call, batch, a.length, total_length, first_prompt);
    a.sequences = sequences;
    a.first_rows = request.first_rows;
    const std::vector<int64_t> positions = read_positions(call, a, batch, first_prompt);
    if (rotate_) a.rotary = read_rotary(call, a, positions);

    std::vector<KvCache> transient_caches;
    const std::vector<LayerCache*> pages =
        is_paged ? bind_pages(call, a, transient_caches) : std::vector<LayerCache*>();
    a.pages = pages;
    if (!is_paged) {
      a.key_cache = bind_cache_tensor(call, call.get_input(kPastKey, "past_key"), 1, a, total_length);
      a.value_cache = bind_cache_tensor(call, call.get_input(kPastValue, "past_value"), 2, a, total_length);
    }
    a.bias = read_bias(call, a, batch);
    const Tensor sinks = call.get_input(kSinks, "head_sink");
    if (sinks) sinks.expect_shape({a.heads});
    a.sinks = sinks.values<float>();

    const int64_t shape[] = {batch, a.length, a.heads * a.head_size};
    attend(context, a, static_cast<float*>(call.allocate_output(0, shape)));
  }

 private:
  // Returns the batch size.
  static Index read_heads(const KernelCall& call, Attention& a) {
    const Tensor query = call.get_input(kQuery, "query");
    const Tensor key = call.get_input(kKey, "key");
    const Tensor value = call.get_input(kValue, "value");
    query.expect_rank(3, 3);
    const Index batch = query.shape[0];
    const Index width = query.shape[2];
    const bool packed = !key && !value;
    const Index heads = a.heads + (packed ? 2 * a.kv_heads : 0);
    require(width > 0 && width % heads == 0, "query has rows of ", width, ", which ", heads,
            " heads do not divide");
    a.length = query.shape[1];
    a.head_size = width / heads;
    require(batch > 0 && a.length > 0, "query has no tokens");
    if (a.scale == 0) a.scale = 1 / std::sqrt(static_cast<float>(a.head_size));

    const Index kv_width = a.kv_heads * a.head_size;
    a.queries = {query.values<float>(), width};
    if (packed) {
      a.keys = {a.queries.data + a.heads * a.head_size, width};
      a.values = {a.keys.data + kv_width, width};
    } else {
      key.expect_rank(3, 3);
      a.already_cached = key.shape[1] == 0;
      for (const Tensor& new_rows : {key, value})
        new_rows.expect_shape({batch, a.already_cached ? 0 : a.length, kv_width});
      a.keys = {key.values<float>(), kv_width};
      a.values = {value.values<float>(), kv_width};
    }
    return batch;
  }

  static Index read_total_length(const KernelCall& call, Index length) {
    const Tensor total = call.get_input(kTotalLength, "total_sequence_length");
    total.expect_size(1);
    const Index total_length = total.values<int32_t>()[0];
    require(total_length >= length && total_length <= kMaxDimension, "total_sequence_length is ",
            total_length, " with ", length, " new tokens");
    return total_length;
  }

  static std::vector<Sequence> read_request_sequences(const KernelCall& call, Index batch, Index length) {
    call.run().check_token_shape(batch, length);
    std::vector<Sequence> sequences;
    for (const SequenceInput& sequence : call.run().request().sequences)
      sequences.push_back({sequence.past_length, sequence.token_count});
    return sequences;
  }

  static std::vector<Sequence> read_sequences(const KernelCall& call, Index batch, Index length,
                                              Index total_length, bool first_prompt) {
    const Tensor lengths = call.get_input(kLengths, "seqlens_k");
    const Tensor query_lengths = call.get_input(kQueryLengths, "query_seqlens");
    lengths.expect_size(batch);
    if (query_lengths) query_lengths.expect_size(batch);
    // As in the stock kernel: the padding of such a batch would be unspecified.
    require(query_lengths || first_prompt || length == 1 || batch == 1,
            "a batch with a past takes one new token at a time, unless query_seqlens is given");

    std::vector<Sequence> sequences;
    for (Index b = 0; b < batch; ++b) {
      const Index total = Index{lengths.values<int32_t>()[b]} + 1;
      require(total >= 1 && total <= total_length, "seqlens_k[", b, "] is ", total - 1,
              " with total_sequence_length ", total_length);
      const Index tokens = query_lengths ? query_lengths.values<int32_t>()[b] : first_prompt ? total : length;
      require(tokens >= 0 && tokens <= std::min(length, total), "row ", b, " has ", tokens,
              " new tokens, of ", total, " in all");
      sequences.push_back({total - tokens, tokens});
    }
    return sequences;
  }

  // Per the schema, a first prompt counts up from position_ids[0] and ignores the other values.
  static std::vector<int64_t> read_positions(const KernelCall& call, const Attention& a, Index batch,
                                             bool first_prompt) {
    const Tensor position_ids = call.get_input(kPositions, "position_ids");
    if (position_ids) position_ids.expect_shape({batch, a.length});
    const auto* const ids = position_ids.values<int64_t>();
    std::vector<int64_t> positions(batch * a.length);
    for (Index b = 0; b < std::ssize(a.sequences); ++b) {
      const Index first = position_ids ? std::min(ids[0], kMaxDimension) : a.sequences[b].past;
      for (Index t = 0; t < a.sequences[b].tokens; ++t) {
        positions[a.get_row(b, t)] = position_ids && !first_prompt ? ids[a.get_row(b, t)] : first + t;
      }
    }
    return positions;
  }

  [[nodiscard]] Rotary read_rotary(const KernelCall& call, const Attention& a,
                                   const std::vector<int64_t>& positions) const {
    const Tensor cos = call.get_input(kCos, "cos_cache");
    const Tensor sin = call.get_input(kSin, "sin_cache");
    cos.expect_rank(2, 2);
    sin.expect_shape({cos.shape[0], cos.shape[1]});
    require(2 * cos.shape[1] <= a.head_size, "cos_cache rotates ", 2 * cos.shape[1], " values of a head of ",
            a.head_size);
    for (const int64_t position : positions) {
      require(position >= 0 && position < cos.shape[0], "position ", position, " is outside cos_cache's ",
              cos.shape[0]);
    }
    return {cos.shape[1], interleaved_, cos.values<float>(), sin.values<float>(), positions.data()};
  }

  static Bias read_bias(const KernelCall& call, const Attention& a, Index batch) {
    const Tensor bias = call.get_input(kBias, "attention_bias");
    if (!bias) return {};
    bias.expect_rank(4, 4);
    const Index entries = bias.shape[0] == 1 ? 1 : batch;
    const Index heads = bias.shape[1] == 1 ? 1 : a.heads;
    const Index keys = bias.shape[3];
    bias.expect_shape({entries, heads, a.length, keys});
    for (const Sequence& s : a.sequences)
      require(s.past + s.tokens <= keys, "attention_bias covers ", keys, " keys, not ", s.past + s.tokens);
    const Index head = a.length * keys;
    return {bias.values<float>(), entries > 1 ? heads * head : 0, heads > 1 ? head : 0, keys};
  }

  // A node without a past keeps nothing between runs, so its pages go to `transient_caches`, in float32.
  [[nodiscard]] std::vector<LayerCache*> bind_pages(const KernelCall& call, const Attention& a,
                                                    std::vector<KvCache>& transient_caches) const {
    const Tensor past = call.get_input(kPastKey, "past_key");
    require(!a.already_cached, "a node that reads another node's cache cannot use a paged cache");
    require(!past || past.size() == 0, "past_key is ", format_shape(past.shape),
            "; expected no rows, since the request's sequences hold the cache");
    const int64_t empty_shape[] = {0, a.kv_heads, 0, a.head_size};
    for (const size_t output : {1, 2}) (void)call.allocate_output(output, past ? past.shape : empty_shape);
    const std::vector<SequenceInput>& sequences = call.run().request().sequences;
    if (!past) transient_caches.assign(sequences.size(), KvCache(CacheType::float32));
    const bool latent = past && a.keys.data == a.values.data && !rotate_;
    std::vector<LayerCache*> pages;
    for (size_t i = 0; i < sequences.size(); ++i) {
      KvCache* const cache = past ? &sequences[i].cache->kv_cache() : &transient_caches[i];
      pages.push_back(&cache->layer(calibration_, a.kv_heads, a.head_size, latent, a.window));
    }
    return pages;
  }

  static CacheTensor bind_cache_tensor(const KernelCall& call, const Tensor& past, size_t output,
                                       const Attention& a, Index total_length) {
    const Index batch = std::ssize(a.sequences);
    Index past_capacity = 0;
    if (past) {
      past.expect_rank(4, 4);
      past_capacity = past.shape[2];
      past.expect_shape({batch, a.kv_heads, past_capacity, a.head_size});
    }
    for (const Sequence& s : a.sequences)
      require(a.get_cached_length(s) <= past_capacity, past.name, " holds ", past_capacity, " tokens, not ",
              a.get_cached_length(s));
    const int64_t shape[] = {batch, a.kv_heads, std::max(past_capacity, total_length), a.head_size};
    const CacheTensor cache{past.values<float>(), past_capacity,
                            static_cast<float*>(call.allocate_output(output, shape)), shape[2]};
    require(cache.past != cache.present || past_capacity == cache.capacity, past.name,
            " is its own present, and is full");
    return cache;
  }

  Attention attributes_{};
  bool rotate_;
  bool interleaved_;
  mutable LayerCalibration calibration_;  // written only by the calibration pass, which precedes all others
};

const OperatorRegistration kRegistration({"com.microsoft", "GroupQueryAttention", check,
                                          create_kernel<AttentionKernel>});

}  // namespace
}  // namespace qmoe
