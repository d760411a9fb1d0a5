// What the provider needs from each operator.
#pragma once

#include <memory>
#include <mutex>
#include <optional>

#include "ops/gemm/tuning.h"
#include "ort/experts/session_experts.h"
#include "ort/node.h"
#include "ort/session/session_handle.h"

namespace qmoe {

// The accuracy_level that allows int8 activations.
constexpr int64_t kInt8Accuracy = 4;

// A session's "qmoe.*" entries.
class SessionConfig {
 public:
  explicit SessionConfig(const OrtSessionOptions* options);

  const Kernels& kernels;
  const int threads;
  const int accuracy_level;                    // for QMoE nodes that set none
  const std::optional<int> max_expert_layers;  // claim only QMoE nodes, and only this many
  const std::string placement_log_path;
  const bool has_approximate_lm_head;  // keep a 4-bit copy of the LM head, for runs with top_logits
  const std::shared_ptr<SessionExperts> experts;
  const std::shared_ptr<SessionHandle> handle;
  ActiveRun active_run;

  [[nodiscard]] std::shared_ptr<const TuningTable> tuning() const;
  void replace_tuning(std::string_view csv);

 private:
  mutable std::mutex mutex_;
  std::shared_ptr<const TuningTable> tuning_;
};

// A run's "qmoe.*" entries.
struct RunConfig {
  explicit RunConfig(const OrtRunOptions* options);

  std::shared_ptr<const RunRequest> request;
  std::optional<Index> reserve_bytes;  // the run's expected memory growth
};

class Kernel {
 public:
  virtual ~Kernel() = default;
  // Whether `pack` copies this input, so that ONNX Runtime may free it.
  [[nodiscard]] virtual bool is_packed_input(int /*input*/) const { return false; }
  // Called once, before any run, while every constant input is still allocated.
  virtual void pack(ThreadPool& /*pool*/) {}
  virtual void run(const Context& context, const KernelCall& call) const = 0;
};

struct Operator {
  const char* domain;
  const char* name;
  void (*check)(const CandidateNode& node);  // throws the reason to leave the node to ONNX Runtime
  std::unique_ptr<Kernel> (*create)(const NodeInfo& node, const SessionConfig& config);
  int version = 1;
  // For a kernel that serves one graph pattern: other nodes of the operator are skipped without a log entry.
  bool (*matches)(Ort::ConstNode node) = nullptr;
};

template <class K>
std::unique_ptr<Kernel> create_kernel(const NodeInfo& node, const SessionConfig& config) {
  return std::make_unique<K>(node, config);
}

// Each file in operators/ defines one per operator, which adds it to the registry.
struct OperatorRegistration {
  explicit OperatorRegistration(const Operator& op) noexcept;
};

std::span<const Operator> get_registered_operators();

// Wraps a kernel for ONNX Runtime, which then owns it.
OrtKernelImpl* create_kernel_adapter(const Operator& op, const OrtKernelInfo* info,
                                     const SessionConfig& config);

// No exception may cross into ONNX Runtime. A failure is also recorded in `handle`, if there is one.
template <class Body>
OrtStatus* catch_into_ort_status(const std::string& error_prefix, const Body& body,
                                 SessionHandle* handle = nullptr) noexcept {
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    if (handle != nullptr) handle->record_error(error);
    const bool is_input_error = get_error_code(error) == ErrorCode::invalid_argument;
    const std::string message = error_prefix + ": " + error.what();
    return Ort::GetApi().CreateStatus(is_input_error ? ORT_INVALID_ARGUMENT : ORT_FAIL, message.c_str());
  }
}

}  // namespace qmoe
