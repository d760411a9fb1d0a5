#include "ops/moe/grouped_router.h"

#include "ops/context.h"

namespace qmoe {

void GroupedRouter::check(Index experts) const {
  require(experts <= INT32_MAX / 8, experts, " experts are too many");
  require(groups >= 1 && experts % groups == 0, experts, " experts do not make ", groups, " equal groups");
  require(kept_groups >= 1 && kept_groups <= groups, "kept_groups is ", kept_groups, " of ", groups);
  const Index size = experts / groups;
  require(k >= 1 && k <= kept_groups * size, "k is ", k, ", and the kept groups hold ", kept_groups * size);
  require(kept_groups == groups || group_top <= size, "group_top is ", group_top, " in groups of ", size);
}

}  // namespace qmoe
