// The part of a process-wide memory limit that is available to experts.
#pragma once

#include <functional>
#include <utility>

#include "kernels/basics.h"

namespace qmoe {

// Measures the resident memory of the process, so the host program's own allocations count too.
class MemoryBudget {
 public:
  using GetTableBytes = std::function<Index()>;

  // Reserved for allocations between two measurements.
  static constexpr Index kHeadroom = Index{48} << 20;

  explicit MemoryBudget(Index limit_bytes) : limit_bytes_(limit_bytes) {}

  // A mapped table, such as the embedding, becomes resident as its rows are read, so it counts in full from
  // the start. `get_bytes` is called at the first measurement, when it is known whether the tables stay
  // mapped.
  void set_mapped_table_bytes(GetTableBytes get_bytes) { get_table_bytes_ = std::move(get_bytes); }

  // The total that experts may use, given that they now use `expert_bytes`. First called before the first
  // run.
  Index measure_expert_capacity(Index expert_bytes);

 private:
  Index limit_bytes_;
  GetTableBytes get_table_bytes_ = [] { return 0; };
  Index table_bytes_ = 0;
  Index initial_mapped_bytes_ = -1;
};

}  // namespace qmoe
