// The execution provider of one session.
#pragma once

#include <set>

#include "ort/kernel.h"

namespace qmoe {

constexpr const char* kProviderName = "QmoeExecutionProvider";

class Provider : public OrtEp {
 public:
  explicit Provider(const OrtSessionOptions* options);

 private:
  void claim_nodes(const OrtGraph* graph, OrtEpGraphSupportInfo* support);
  void check(const Operator& op, Ort::ConstNode node);

  SessionConfig config_;
  Ort::KernelRegistry registry_;
  std::set<size_t> expert_nodes_;
};

}  // namespace qmoe
