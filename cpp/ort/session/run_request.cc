#include "ort/session/run_request.h"

#include <algorithm>
#include <set>

#include "ort/node.h"

namespace qmoe {

RunRequest::RunRequest(std::span<const SequenceInput> sequence_inputs, std::span<const Index> row_top_logits)
    : sequences(sequence_inputs.begin(), sequence_inputs.end()),
      top_logits(row_top_logits.begin(), row_top_logits.end()) {
  std::set<const SequenceCache*> caches;
  for (const SequenceInput& sequence : sequences) {
    require(caches.insert(sequence.cache).second, "two sequences of the batch have the same cache");
    require(sequence.past_length >= 0 && sequence.token_count >= 1 &&
                sequence.token_count <= kMaxDimension - sequence.past_length,
            "a sequence has past_length ", sequence.past_length, " and token_count ", sequence.token_count,
            "; expected at least 1 new token and at most ", kMaxDimension, " in total");
    first_rows.push_back(token_count);
    token_count += sequence.token_count;
    max_length = std::max(max_length, sequence.past_length + sequence.token_count);
  }
  for (const Index top_k : top_logits)
    require(top_k >= 0, "top_logits holds ", top_k, "; expected 0 or more");
}

void ActiveRun::begin(std::shared_ptr<const RunRequest> request) {
  std::unique_lock lock(mutex_);
  idle_.wait(lock, [&] {
    return run_count_ == 0 || (request->sequences.empty() && request_->sequences.empty() &&
                               request->top_logits == request_->top_logits);
  });
  if (run_count_++ == 0) request_ = std::move(request);
}

void ActiveRun::end() {
  const std::scoped_lock lock(mutex_);
  if (--run_count_ == 0) idle_.notify_all();
}

void ActiveRun::check_token_shape(Index batch_size, Index length) const {
  require(batch_size * length == request_->token_count, "the inputs have ", batch_size * length,
          " tokens, and the request's sequences have ", request_->token_count);
  const auto fills_row = [&](const SequenceInput& sequence) { return sequence.token_count == length; };
  require(is_ragged(batch_size) || std::ranges::all_of(request_->sequences, fills_row),
          "each sequence must fill one row of ", length,
          " tokens, unless the graph supports ragged batches and the inputs have a single row");
}

}  // namespace qmoe
