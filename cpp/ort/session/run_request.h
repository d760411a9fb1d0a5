// The arguments of a run that are not tensors. The run entry `qmoe.request_handle` names one.
#pragma once

#include <condition_variable>
#include <mutex>
#include <span>
#include <vector>

#include "ops/sequence_cache.h"

namespace qmoe {

// custom_ops/native/session.py declares the same struct.
struct SequenceInput {
  SequenceCache* cache;
  Index past_length;
  Index token_count;
  bool keep_snapshot;  // see RecurrentState::prepare_update
};

struct RunRequest {
  RunRequest(std::span<const SequenceInput> sequence_inputs, std::span<const Index> row_top_logits);

  // The sequences' tokens lie back to back in every tensor with a row per token. Without sequences, the
  // graph's own inputs describe the batch and hold its state.
  std::vector<SequenceInput> sequences;
  std::vector<Index> first_rows;  // per sequence
  Index token_count = 0;
  Index max_length = 0;  // the largest past_length + token_count
  // Per logits row, or one value for all rows: only that many of the largest logits must be exact; 0 for all.
  std::vector<Index> top_logits;
};

// The request of a session's runs in progress. ONNX Runtime gives kernels no access to a run's options, so
// runs overlap only if they need the same request, and it has no sequences.
class ActiveRun {
 public:
  // Blocks while incompatible runs are in progress.
  void begin(std::shared_ptr<const RunRequest> request);
  void end();
  void set_ragged_support(bool is_supported) { supports_ragged_ = is_supported; }

  // These are valid between `begin` and `end`.
  [[nodiscard]] const RunRequest& request() const { return *request_; }
  // Whether a tensor with this batch size holds the request's sequences in a single row.
  [[nodiscard]] bool is_ragged(Index batch_size) const {
    return supports_ragged_ && batch_size == 1 && !request_->sequences.empty();
  }
  // Throws unless a [batch_size, length] tensor is ragged or has a row per sequence, with no padding.
  void check_token_shape(Index batch_size, Index length) const;

 private:
  std::mutex mutex_;
  std::condition_variable idle_;
  Index run_count_ = 0;
  std::shared_ptr<const RunRequest> request_;
  bool supports_ragged_ = false;
};

}  // namespace qmoe
