#include "ort/provider.h"

#include <algorithm>
#include <fstream>

#include "ort/session/ragged_support.h"

namespace qmoe {
namespace {

const Operator* find_operator(const std::string& domain, const std::string& name) {
  for (const Operator& op : get_registered_operators()) {
    if (name == op.name && domain == op.domain) return &op;
  }
  return nullptr;
}

// A node's name comes from the model, and must not break the log's rows.
std::string sanitize_log_field(std::string text) {
  std::ranges::replace_if(text, [](unsigned char c) { return c < ' '; }, ' ');
  return text;
}

OrtStatus* create_ort_kernel(void* config, const OrtKernelInfo* info, OrtKernelImpl** kernel) noexcept {
  std::string error_prefix = "qmoe";
  return catch_into_ort_status(error_prefix, [&] {
    const Ort::ConstKernelInfo node(info);
    error_prefix += ' ' + node.GetOperatorType() + " '" + node.GetNodeName() + "'";
    *kernel = create_kernel_adapter(*find_operator(node.GetOperatorDomain(), node.GetOperatorType()), info,
                                    *static_cast<const SessionConfig*>(config));
  });
}

}  // namespace

Provider::Provider(const OrtSessionOptions* options) : OrtEp{}, config_(options) {
  for (const Operator& op : get_registered_operators()) {
    Ort::KernelDefBuilder definition;
    definition.SetDomain(op.domain)
        .SetOperatorType(op.name)
        .SetSinceVersion(op.version, op.version)
        .SetExecutionProvider(kProviderName);
    Ort::ThrowOnError(registry_.AddKernel(definition.Build(), create_ort_kernel, &config_).release());
  }

  ort_version_supported = ORT_API_VERSION;
  GetName = [](const OrtEp*) noexcept { return kProviderName; };
  GetKernelRegistry = [](OrtEp* self, const OrtKernelRegistry** registry) noexcept -> OrtStatus* {
    *registry = static_cast<Provider*>(self)->registry_;
    return nullptr;
  };
  GetCapability = [](OrtEp* self, const OrtGraph* graph, OrtEpGraphSupportInfo* support) noexcept {
    return catch_into_ort_status("qmoe", [&] { static_cast<Provider*>(self)->claim_nodes(graph, support); });
  };
  // ONNX Runtime calls OnRunEnd if and only if OnRunStart succeeded.
  OnRunStart = [](OrtEp* self, const OrtRunOptions* options) noexcept {
    SessionConfig& config = static_cast<Provider*>(self)->config_;
    const auto begin_run = [&] {
      const RunConfig run_config(options);
      config.experts->on_run_start(run_config.reserve_bytes);
      config.active_run.begin(run_config.request);
    };
    return catch_into_ort_status("qmoe", begin_run, config.handle.get());
  };
  OnRunEnd = [](OrtEp* self, const OrtRunOptions*, bool) noexcept {
    SessionConfig& config = static_cast<Provider*>(self)->config_;
    const auto end_run = [&] {
      config.active_run.end();
      config.experts->on_run_end();
    };
    return catch_into_ort_status("qmoe", end_run, config.handle.get());
  };
  // The tuner compares tables on one session, without packing the weights again.
  SetDynamicOptions = [](OrtEp* self, const char* const* keys, const char* const* values,
                         size_t count) noexcept {
    return catch_into_ort_status("qmoe", [&] {
      for (size_t i = 0; i < count; ++i) {
        if (std::string_view(keys[i]) == "qmoe.tuning")
          static_cast<Provider*>(self)->config_.replace_tuning(values[i]);
      }
    });
  };
}

void Provider::check(const Operator& op, Ort::ConstNode node) {
  if (const std::optional<int> limit = config_.max_expert_layers) {
    require(std::string_view(op.name) == "QMoE", "only experts were asked for");
    // ONNX Runtime may query a node more than once.
    if (std::ssize(expert_nodes_) < *limit) expert_nodes_.insert(node.GetId());
    require(expert_nodes_.contains(node.GetId()), "only the first ", *limit,
            " layers' experts were asked for");
  }
  op.check(CandidateNode(node));
}

void Provider::claim_nodes(const OrtGraph* graph, OrtEpGraphSupportInfo* support) {
  config_.experts->scan_graph(Ort::ConstGraph(graph));
  std::set<size_t> claimed_nodes;
  std::ofstream log;
  if (const std::string& path = config_.placement_log_path; !path.empty()) {
    log.open(std::filesystem::path(std::u8string(path.begin(), path.end())),
             std::ios::app | std::ios::binary);
  }
  for (const Ort::ConstNode& node : Ort::ConstGraph(graph).GetNodes()) {
    const Operator* const op = find_operator(node.GetDomain(), node.GetOperatorType());
    if (op == nullptr || (op->matches != nullptr && !op->matches(node))) continue;
    std::string reason;
    try {
      const OrtKernelDef* definition = nullptr;
      Ort::ThrowOnError(Ort::GetEpApi().EpGraphSupportInfo_LookUpKernel(support, node, &definition));
      require(definition != nullptr, "it is version ", node.GetSinceVersion(),
              ", or another provider has it");
      check(*op, node);
      Ort::ThrowOnError(Ort::GetEpApi().EpGraphSupportInfo_AddSingleNode(support, node));
      claimed_nodes.insert(node.GetId());
    } catch (const std::invalid_argument& error) {
      reason = error.what();
    }
    log << node.GetId() << '\t' << op->name << '\t' << sanitize_log_field(node.GetName()) << '\t'
        << sanitize_log_field(reason) << '\n';
  }
  if (Ort::ConstGraph(graph).GetParentNode() != nullptr) return;
  const std::string reason = get_ragged_unsupported_reason(Ort::ConstGraph(graph), claimed_nodes);
  config_.active_run.set_ragged_support(reason.empty());
  config_.handle->set_ragged_unsupported_reason(reason);
}

}  // namespace qmoe
