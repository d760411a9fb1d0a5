#include "ops/experts/memory/budget.h"

#include <algorithm>

#include "system/resident.h"

namespace qmoe {

Index MemoryBudget::measure_expert_capacity(Index expert_bytes) {
  const ResidentMemory resident = get_resident_memory();
  if (initial_mapped_bytes_ < 0) {
    initial_mapped_bytes_ = resident.mapped_bytes;
    table_bytes_ = get_table_bytes_();
  }
  const Index pending_table_bytes =
      std::clamp<Index>(initial_mapped_bytes_ + table_bytes_ - resident.mapped_bytes, 0, table_bytes_);
  return limit_bytes_ - kHeadroom - std::max<Index>(resident.bytes - expert_bytes, 0) - pending_table_bytes;
}

}  // namespace qmoe
