// Partitions attention into tasks. The arithmetic of a query is fixed by its own position:
// its keys fall into spans of kSpanKeys, each span has a running softmax over its pages, and the spans are
// merged in order. So it does not matter whether one task takes all the spans, or each has its own.
#include "ops/attention/attention.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace qmoe {
namespace {

constexpr Index kSpanKeys = 512;
// A task's queries share each page while it is in the first-level cache, and must fit the second.
constexpr Index kMaxBlockQueries = 96;
constexpr Index kMinBlockQueries = 6;
constexpr Index kTasksPerThread = 4;
// Below this many multiplications, waking the other threads takes longer than the work.
constexpr Index kMinParallelWork = 100'000;
// A key whose bias lies this far below a query's largest gets a weight of exactly zero, and is skipped.
constexpr float kMaskingBias = 5000;

// Consecutive queries of one key/value head of one sequence, which are numbered token * group + head.
struct Block {
  Index entry;
  Index kv_head;
  Index first;
  Index count;
  Index first_span;
  Index spans;
  Index states_offset;  // of its spans' states, where each span is a task
};

// A block's queries, ready for the kernels. All pointers are into the calling thread's scratch buffers.
struct PreparedQueries {
  std::byte* queries;
  KeyRange* key_range;
  float* states;
  float* span_states;
  float* scratch;
};

class AttentionTask {
 public:
  AttentionTask(const Context& context, const Attention& attention, float* output)
      : context_(context),
        kernels_(context.kernels.attention),
        a_(attention),
        output_(output),
        group_(a_.heads / a_.kv_heads),
        format_(a_.pages.empty() ? get_page_format(CacheType::float32, a_.head_size, false)
                                 : a_.pages[0]->format()),
        is_sparse_(format_.latent && a_.bias.data != nullptr && a_.bias.head_stride == 0) {}

  void run() {
    if (a_.first_rows.empty()) clear_padding();
    const Index target_task_count = context_.threads * kTasksPerThread;
    Index queries = kMaxBlockQueries;
    partition_blocks(queries);
    const bool is_serial = work_ < kMinParallelWork || context_.threads == 1;
    const bool by_spans =
        !is_serial && !is_sparse_ && std::ssize(blocks_) < target_task_count && spans_ > std::ssize(blocks_);
    while (!is_serial && (by_spans ? spans_ : std::ssize(blocks_)) < context_.threads &&
           queries > kMinBlockQueries)
      partition_blocks(queries /= 2);

    reserve_pages(a_);
    blocks_append_ = !a_.pages.empty() &&
                     std::ranges::all_of(a_.sequences, [](Sequence s) { return s.tokens == 1; }) &&
                     std::ranges::all_of(blocks_, [&](const Block& block) { return block.count == group_; });
    if (!blocks_append_) append_to_cache(context_, a_);
    if (is_serial) {
      for (const Block& block : blocks_) attend_block(block);
      return;
    }
    if (by_spans) return run_by_spans();
    context_.pool.for_each(std::ssize(blocks_), [&](Index i) { attend_block(blocks_[i]); });
  }

 private:
  [[nodiscard]] Index get_key_begin(Sequence s, Index token) const {
    return a_.window > 0 ? std::max<Index>(0, s.past + token + 1 - a_.window) : 0;
  }
  [[nodiscard]] Index get_key_end(Sequence s, Index token) const {
    return s.past + (a_.causal ? token + 1 : s.tokens);
  }

  void clear_padding() const {
    const Index row = a_.heads * a_.head_size;
    for (Index entry = 0; entry < std::ssize(a_.sequences); ++entry) {
      float* const rows = output_ + entry * a_.length * row;
      std::fill(rows + a_.sequences[entry].tokens * row, rows + a_.length * row, 0.0F);
    }
  }

  void partition_blocks(Index max_count) {
    blocks_.clear();
    spans_ = states_ = work_ = 0;
    for (Index entry = 0; entry < std::ssize(a_.sequences); ++entry) {
      const Sequence s = a_.sequences[entry];
      // Queries that gather their keys share them only within a token.
      const Index run = is_sparse_ ? group_ : s.tokens * group_;
      for (Index head = 0; head < a_.kv_heads; ++head) {
        // The last queries have the most keys, so they go first.
        for (Index end = s.tokens * group_; end > 0;) {
          const Index remaining = (end - 1) % run + 1;
          const Index count =
              remaining > 2 * max_count ? max_count : ceil_div(remaining, ceil_div(remaining, max_count));
          const Index keys_begin = get_key_begin(s, (end - count) / group_);
          const Index keys_end = get_key_end(s, (end - 1) / group_);
          const Index spans = ceil_div(keys_end, kSpanKeys) - keys_begin / kSpanKeys;
          end -= count;
          blocks_.push_back({entry, head, end, count, keys_begin / kSpanKeys, spans, states_});
          spans_ += spans;
          states_ += spans * count;
          work_ += 2 * count * round_up(keys_end - keys_begin, kPageKeys) * format_.width;
        }
      }
    }
  }

  void append_decode_token(const Block& block) const {
    if (blocks_append_) append_to_page(context_.kernels, a_, block.entry, block.kv_head, 0);
  }

  void attend_block(const Block& block) const {
    append_decode_token(block);
    const PreparedQueries prepared = prepare(block);
    const std::vector<Index> selected_keys =
        is_sparse_ ? select_unmasked_keys(block, prepared) : std::vector<Index>();
    const Index first_span = selected_keys.empty() ? block.first_span : 0;
    const Index spans = selected_keys.empty() ? block.spans : ceil_div(std::ssize(selected_keys), kSpanKeys);
    attend_span(block, prepared, first_span, selected_keys, prepared.states);
    for (Index span = 1; span < spans; ++span) {
      attend_span(block, prepared, first_span + span, selected_keys, prepared.span_states);
      merge(block, prepared.span_states, prepared.states);
    }
    finish(block, prepared.states);
  }

  // For few queries and many keys. The task that ends a block's last span merges them all.
  void run_by_spans() const {
    thread_local ScratchBuffer scratch;
    auto* const all_states = scratch.allocate<float>(states_ * format_.state_floats());
    std::vector<std::pair<Index, Index>> tasks;
    for (Index i = 0; i < std::ssize(blocks_); ++i) {
      for (Index span = 0; span < blocks_[i].spans; ++span) tasks.emplace_back(i, span);
    }
    std::vector<std::atomic<Index>> finished_counts(blocks_.size());
    context_.pool.for_each(std::ssize(tasks), [&](Index task) {
      const auto [i, span] = tasks[task];
      const Block& block = blocks_[i];
      const auto states = [&](Index index) {
        return all_states + (block.states_offset + index * block.count) * format_.state_floats();
      };
      if (span == block.spans - 1) append_decode_token(block);
      attend_span(block, prepare(block), block.first_span + span, {}, states(span));
      if (++finished_counts[i] < block.spans) return;
      for (Index other = 1; other < block.spans; ++other) merge(block, states(other), states(0));
      finish(block, states(0));
    });
  }

  [[nodiscard]] PreparedQueries prepare(const Block& block) const {
    thread_local ScratchBuffer query_scratch;
    thread_local ScratchBuffer range_scratch;
    thread_local ScratchBuffer float_scratch;
    const Index floats = block.count * format_.state_floats();
    auto* const states = float_scratch.allocate<float>(2 * floats + format_.scratch_floats());
    const PreparedQueries prepared{query_scratch.allocate<std::byte>(block.count * format_.query_bytes()),
                                   range_scratch.allocate<KeyRange>(block.count), states, states + floats,
                                   states + 2 * floats};
    const Sequence s = a_.sequences[block.entry];
    const ChannelScales& scales = get_scales(block);
    for (Index q = 0; q < block.count; ++q) {
      const Index token = (block.first + q) / group_;
      const Index head = get_query_head(block, q);
      const float* const query = a_.apply_rotary(a_.queries, block.entry, token, head, prepared.scratch);
      kernels_.prepare(format_, scale_channels(query, scales.query, prepared.scratch), a_.scale,
                       prepared.queries + q * format_.query_bytes());
      KeyRange& key_range = prepared.key_range[q] = {get_key_begin(s, token), get_key_end(s, token), nullptr};
      if (a_.bias.data == nullptr) continue;
      const Index row = a_.get_row(block.entry, token);
      key_range.bias = a_.bias.data + row / a_.length * a_.bias.entry_stride + head * a_.bias.head_stride +
                       row % a_.length * a_.bias.token_stride;
      key_range = q > 0 && key_range.bias == prepared.key_range[q - 1].bias ? prepared.key_range[q - 1]
                                                                            : trim_masked_keys(key_range);
    }
    return prepared;
  }

  static float get_mask_threshold(const KeyRange& key_range) {
    return *std::max_element(key_range.bias + key_range.begin, key_range.bias + key_range.end) - kMaskingBias;
  }

  // Without the masked keys at either end.
  static KeyRange trim_masked_keys(KeyRange key_range) {
    const float threshold = get_mask_threshold(key_range);
    while (key_range.bias[key_range.begin] < threshold) ++key_range.begin;
    while (key_range.bias[key_range.end - 1] < threshold) --key_range.end;
    return key_range;
  }

  // Sparse attention: the positions that a token's bias does not mask; empty if it masks none. The block's
  // key ranges then index the selected keys.
  [[nodiscard]] std::vector<Index> select_unmasked_keys(const Block& block,
                                                        const PreparedQueries& prepared) const {
    thread_local ScratchBuffer scratch;
    const KeyRange key_range = prepared.key_range[0];
    const float threshold = get_mask_threshold(key_range);
    auto* const bias = scratch.allocate<float>(key_range.end);
    std::vector<Index> selected_keys;
    for (Index position = key_range.begin; position < key_range.end; ++position) {
      if (key_range.bias[position] < threshold) continue;
      bias[selected_keys.size()] = key_range.bias[position];
      selected_keys.push_back(position);
    }
    if (std::ssize(selected_keys) == key_range.end - key_range.begin) return {};
    std::fill_n(prepared.key_range, block.count, KeyRange{0, std::ssize(selected_keys), bias});
    return selected_keys;
  }

  void attend_span(const Block& block, const PreparedQueries& prepared, Index span,
                   std::span<const Index> selected_keys, float* states) const {
    kernels_.reset(format_, states, block.count);
    const std::span<const KeyRange> key_range(prepared.key_range, block.count);
    const Index end = std::ranges::max(key_range, {}, &KeyRange::end).end;
    const Index begin = std::max(span * kSpanKeys, std::ranges::min(key_range, {}, &KeyRange::begin).begin);
    for (Index first = begin / kPageKeys * kPageKeys; first < std::min(end, (span + 1) * kSpanKeys);
         first += kPageKeys) {
      const Index count = std::min(kPageKeys, end - first);
      const Page page =
          selected_keys.empty() ? get_page(block, first) : gather(block, selected_keys.subspan(first, count));
      const Page next =
          selected_keys.empty() && first + kPageKeys < end ? get_page(block, first + kPageKeys) : page;
      kernels_.attend(format_, {page, next, first, count, block.count, prepared.queries, prepared.key_range,
                                a_.softcap, states, prepared.scratch});
    }
  }

  [[nodiscard]] Page get_page(const Block& block, Index first) const {
    if (!a_.pages.empty()) {
      const std::byte* const page = a_.pages[block.entry]->page(first / kPageKeys, block.kv_head);
      return {page, page + format_.values_offset};
    }
    const auto rows = [&](const CacheTensor& cache) {
      const Index row = (block.entry * a_.kv_heads + block.kv_head) * cache.capacity + first;
      return reinterpret_cast<const std::byte*>(cache.present + row * a_.head_size);
    };
    return {rows(a_.key_cache), rows(a_.value_cache)};
  }

  [[nodiscard]] Page gather(const Block& block, std::span<const Index> positions) const {
    thread_local ScratchBuffer scratch;
    auto* const page = scratch.allocate<std::byte>(format_.bytes);
    // Unused slots repeat the last key, so that they hold finite values.
    for (Index slot = 0; slot < kPageKeys; ++slot) {
      const Index position = positions[std::min(slot, std::ssize(positions) - 1)];
      copy_token(format_, get_page(block, position).keys, position % kPageKeys, page, slot);
    }
    return {page, page};
  }

  void merge(const Block& block, const float* other, float* states) const {
    for (Index offset = 0; offset < block.count * format_.state_floats(); offset += format_.state_floats())
      kernels_.merge(format_, other + offset, states + offset);
  }

  void finish(const Block& block, float* states) const {
    for (Index q = 0; q < block.count; ++q) {
      const Index head = get_query_head(block, q);
      const Index row = a_.get_row(block.entry, (block.first + q) / group_);
      float* const output = output_ + (row * a_.heads + head) * a_.head_size;
      kernels_.finish(format_, states + q * format_.state_floats(),
                      a_.sinks != nullptr ? a_.sinks[head] : -INFINITY, output);
      scale_channels(output, get_scales(block).output, output);
    }
  }

  [[nodiscard]] const ChannelScales& get_scales(const Block& block) const {
    return a_.pages.empty() ? kNoScales : a_.pages[block.entry]->get_scales(block.kv_head);
  }

  [[nodiscard]] Index get_query_head(const Block& block, Index query) const {
    return block.kv_head * group_ + (block.first + query) % group_;
  }

  const Context& context_;
  const AttentionKernels& kernels_;
  const Attention& a_;
  float* output_;
  Index group_;
  PageFormat format_;
  bool is_sparse_;
  // In decode, the one task that reads a head's last page writes to it first, while it is in its core's
  // cache.
  bool blocks_append_ = false;
  std::vector<Block> blocks_;
  Index spans_ = 0;
  Index states_ = 0;
  Index work_ = 0;
};

}  // namespace

void attend(const Context& context, const Attention& attention, float* output) {
  if (!attention.pages.empty() && attention.pages[0]->calibration().is_recording()) {
    attention.pages[0]->calibration().record_tokens(attention);
    std::fill_n(output, attention.length * attention.heads * attention.head_size, 0.0F);
    return;
  }
  AttentionTask(context, attention, output).run();
}

}  // namespace qmoe
