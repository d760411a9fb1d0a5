#include "ort/experts/session_experts.h"

#include "system/error.h"

namespace qmoe {
namespace {

constexpr size_t kRouterProbs = 1;

// The most nodes between a router's MatMul and the experts: a bias, a softmax, a top-k and so on.
constexpr int kMaxRouterDepth = 16;

// The name of the weights of the nearest MatMul or Gemm upstream of `scores`; empty if there is none.
std::string find_router(Ort::ConstValueInfo scores) {
  for (int step = 0; step < kMaxRouterDepth && scores != nullptr; ++step) {
    const OrtNode* producer = nullptr;
    if (!Ort::Status(Ort::GetApi().ValueInfo_GetValueProducer(scores, &producer, nullptr)).IsOK()) break;
    if (producer == nullptr) break;
    const Ort::ConstNode node(producer);
    const std::vector<Ort::ConstValueInfo> inputs = node.GetInputs();
    if (inputs.empty()) break;
    const std::string type = node.GetOperatorType();
    if (type == "MatMul" || type == "Gemm") return inputs.at(1).GetName();
    scores = inputs[0];
  }
  return "";
}

}  // namespace

SessionExperts::SessionExperts(const ExpertOptions& options)
    : pool(options.limits),
      options_(options),
      files_(options.weights_directory, options.limits.any()),
      loader_(pool),
      fork_handler_({.in_child = [this] { was_forked_during_run_ = active_run_count_ > 0; }}) {
  require(!options.preload || !options.limits.any(),
          "qmoe.preload cannot be combined with a limit on memory");
}

void SessionExperts::scan_graph(Ort::ConstGraph graph) {
  for (const Ort::ConstNode& node : graph.GetNodes()) {
    const std::string type = node.GetOperatorType();
    if (type != "QMoE" && !type.starts_with("Gather")) continue;
    const std::vector<Ort::ConstValueInfo> inputs = node.GetInputs();
    for (const Ort::ConstValueInfo& input : inputs) {
      const Index bytes = files_.record_location(graph, input);
      if (type != "QMoE" && bytes > 0) table_bytes_[input.GetName()] = bytes;
    }
    if (type == "QMoE" && options_.read_ahead && inputs.size() > kRouterProbs &&
        inputs[kRouterProbs] != nullptr)
      router_by_scores_[inputs[kRouterProbs].GetName()] = find_router(inputs[kRouterProbs]);
  }
  Index total = 0;
  for (const auto& [name, bytes] : table_bytes_) total += bytes;
  pool.set_mapped_table_bytes([this, total] { return files_.is_any_mapped() ? total : 0; });
}

ExpertLayer& SessionExperts::add_layer(const NodeInfo& node, const ExpertColumns& columns, Index k,
                                       bool quantize_activations, const Kernels& kernels) {
  const StoredExperts stored(
      columns, [&](const void* array) { return files_.locate(node.find_constant_name(array), array); });
  ExpertLayer& layer = pool.add(stored, quantize_activations, kernels);
  layer_by_router_[router_by_scores_[node.input_name(kRouterProbs)]] = {&layer, k};
  ++unpacked_layer_count_;
  return layer;
}

void SessionExperts::pack(ExpertLayer& layer, ThreadPool& threads) {
  if (!layer.stored.is_in_file()) layer.pack_all(threads);
  if (--unpacked_layer_count_ > 0) return;
  if (options_.preload) {
    pool.load_all(threads);
  } else if (!options_.limits.any()) {
    loader_.start();
  }
}

void SessionExperts::register_router_weights(const std::string& name,
                                             const std::shared_ptr<const DenseWeights>& weights) {
  const auto match = layer_by_router_.find(name);
  if (match == layer_by_router_.end()) return;
  const auto [layer, k] = match->second;
  if (weights->matrix_count() == 1 && weights->n() == layer->stored.count())
    pool.add_predictor(*layer, {weights, k});
}

void SessionExperts::on_run_start(std::optional<Index> reserve) {
  if (was_forked_during_run_) {
    throw Error(
        ErrorCode::forked,
        "The process forked while another thread was running the model. Load the model after the fork.");
  }
  files_.check_mappings();
  if (reserve) {
    pool.reserve(*reserve);
  } else {
    pool.enforce_budget();
  }
  loader_.on_run_start();
  ++active_run_count_;
}

// Under a memory limit, only the first run shows how much the rest of the process needs.
void SessionExperts::on_run_end() {
  --active_run_count_;
  loader_.on_run_end();
  files_.check_mappings();
  if (options_.limits.any()) loader_.start();
}

}  // namespace qmoe
