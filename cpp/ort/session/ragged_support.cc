// A node can mix a sequence's tokens correctly only if it reads a state or the sequence's token counts. So a
// graph supports ragged batches if only kernels that know the sequences' boundaries read those.
#include "ort/session/ragged_support.h"

#include <algorithm>

namespace qmoe {
namespace {

constexpr std::string_view kSequenceOperators[] = {
    "PlaceTokens",      "AttentionLengths", "GroupQueryAttention", "CausalConvolution",
    "LinearRecurrence", "SelectiveScan",    "IndexScores"};
constexpr size_t kLogitsPositionsInput = 2;  // of PlaceTokens, as are the two outputs
constexpr size_t kRealCountOutput = 2;
constexpr size_t kCachedCountOutput = 3;
constexpr size_t kPastKeyInput = 3;  // of GroupQueryAttention

constexpr size_t kKeysInput = 1;  // of IndexScores

// A state that a Pad node grows for one of our ScatterElements kernels. Shape and Pad accept it without rows.
struct IndexerStates {
  std::set<std::string> past_names;
  std::set<std::string> present_names;
};

IndexerStates find_indexer_states(std::span<const Ort::ConstNode> nodes,
                                  const std::set<size_t>& claimed_nodes) {
  IndexerStates states;
  for (const Ort::ConstNode& node : nodes) {
    if (node.GetOperatorType() != "Pad" || !node.GetInputs()[0].IsRequiredGraphInput()) continue;
    const auto consumers = node.GetOutputs()[0].GetConsumers();
    if (consumers.size() != 1) continue;
    const auto [scatter, input_index] = consumers[0];
    if (scatter.GetOperatorType() != "ScatterElements" || input_index != 0 ||
        !claimed_nodes.contains(scatter.GetId()))
      continue;
    states.past_names.insert(node.GetInputs()[0].GetName());
    states.present_names.insert(scatter.GetOutputs()[0].GetName());
  }
  return states;
}

// Empty if the node's result does not depend on where the sequences begin.
std::string find_sequence_input(Ort::ConstNode node, const std::set<std::string>& count_names,
                                const IndexerStates& indexer_states) {
  const std::string type = node.GetOperatorType();
  std::vector<Ort::ConstValueInfo> inputs = node.GetInputs();
  for (const Ort::ConstValueInfo& input : node.GetImplicitInputs()) inputs.push_back(input);
  std::erase_if(inputs, [](Ort::ConstValueInfo input) { return input == nullptr; });
  std::set<std::string> names;
  for (const Ort::ConstValueInfo& input : inputs) {
    if ((type == "Shape" || type == "Pad") && indexer_states.past_names.contains(input.GetName())) continue;
    if (input.IsRequiredGraphInput()) return input.GetName();
    names.insert(input.GetName());
  }
  // Length-dependent RoPE adds the two counts, which PlaceTokens gives per token in a ragged batch.
  if (type == "Add" && names == count_names) return "";
  const bool reads_count = std::ranges::any_of(names, [&](auto& name) { return count_names.contains(name); });
  return reads_count ? "the token counts" : "";
}

bool reads_foreign_cache(Ort::ConstNode attention) {
  const std::vector<Ort::ConstValueInfo> inputs = attention.GetInputs();
  return inputs.size() > kPastKeyInput && inputs[kPastKeyInput] != nullptr &&
         !inputs[kPastKeyInput].IsRequiredGraphInput();
}

}  // namespace

std::string get_ragged_unsupported_reason(Ort::ConstGraph graph, const std::set<size_t>& claimed_nodes) {
  const std::vector<Ort::ConstNode> nodes = graph.GetNodes();
  const auto preamble = std::ranges::find_if(nodes, [&](Ort::ConstNode node) {
    return node.GetOperatorType() == "PlaceTokens" && claimed_nodes.contains(node.GetId());
  });
  if (preamble == nodes.end()) return "no PlaceTokens node runs on qmoe's kernels";
  const std::vector<Ort::ConstValueInfo> inputs = preamble->GetInputs();
  if (inputs.size() <= kLogitsPositionsInput || inputs[kLogitsPositionsInput] == nullptr ||
      inputs[kLogitsPositionsInput].IsConstantInitializer())
    return "the graph has no logits_positions input";
  const std::vector<Ort::ConstValueInfo> outputs = preamble->GetOutputs();
  const std::set count_names{outputs[kRealCountOutput].GetName(), outputs[kCachedCountOutput].GetName()};
  const IndexerStates indexer_states = find_indexer_states(nodes, claimed_nodes);

  for (const Ort::ConstNode& node : nodes) {
    const std::string type = node.GetOperatorType();
    if (std::ranges::find(kSequenceOperators, type) == std::end(kSequenceOperators)) {
      const std::string input = find_sequence_input(node, count_names, indexer_states);
      if (!input.empty()) return std::string("a ").append(type).append(" node reads ").append(input);
    } else if (!claimed_nodes.contains(node.GetId())) {
      return "a " + type + " node runs on ONNX Runtime's kernels";
    } else if (type == "GroupQueryAttention" && reads_foreign_cache(node)) {
      return "the past_key of a GroupQueryAttention node is not a graph input";
    } else if (type == "IndexScores" &&
               !indexer_states.present_names.contains(node.GetInputs().at(kKeysInput).GetName())) {
      return "the keys of an IndexScores node are not a state that qmoe's kernels append to";
    }
  }
  return "";
}

}  // namespace qmoe
