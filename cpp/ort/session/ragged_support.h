// Decides whether a graph can run several sequences in one row of tokens.
#pragma once

#include <set>

#include "ort/node.h"

namespace qmoe {

// Empty if it can. `claimed_nodes` holds the ids of the nodes that run on our kernels.
std::string get_ragged_unsupported_reason(Ort::ConstGraph graph, const std::set<size_t>& claimed_nodes);

}  // namespace qmoe
