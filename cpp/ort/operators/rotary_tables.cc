// qmoe::RotaryTables
#include <algorithm>
#include <cmath>

#include "ort/kernel.h"

namespace qmoe {
namespace {

enum : uint8_t { kPositions, kTotal, kRates };

void check(const CandidateNode& node) {
  node.require_known_attributes({"scale"});
  node.require_known_inputs({kPositions, kTotal, kRates});
  node.require_type(kRates, {kFloat});
  require(node.has_output(0) && node.has_output(1), "it lacks an output");
}

// Writes only the rows in `positions`, so a step's cost is independent of the context length.
class RotaryTablesKernel final : public Kernel {
 public:
  RotaryTablesKernel(const NodeInfo& node, const SessionConfig& /*config*/)
      : scale_(node.get_float("scale", 1)) {}

  void run(const Context& context, const KernelCall& call) const override {
    const Tensor total = call.get_input(kTotal, "total");
    const Tensor rates = call.get_input(kRates, "rates");
    total.expect_size(1);
    rates.expect_rank(1, 1);
    const int64_t shape[] = {total.values<int64_t>()[0], rates.size()};
    require(shape[0] >= 0 && shape[0] <= kMaxDimension, "total is ", shape[0]);
    const std::vector<int64_t> rows =
        get_distinct_positions(call.get_input(kPositions, "positions"), shape[0]);

    const Index pairs = shape[1];
    const auto* const rate = rates.values<float>();
    auto* const cos = static_cast<float*>(call.allocate_output(0, shape));
    auto* const sin = static_cast<float*>(call.allocate_output(1, shape));
    context.pool.for_each_range(std::ssize(rows), get_items_per_task(pairs), [&](Index begin, Index end) {
      for (const int64_t row : std::span(rows).subspan(begin, end - begin)) {
        for (Index pair = 0; pair < pairs; ++pair) {
          const float angle = static_cast<float>(row) * rate[pair];
          cos[row * pairs + pair] = std::cos(angle) * scale_;
          sin[row * pairs + pair] = std::sin(angle) * scale_;
        }
      }
    });
  }

 private:
  static std::vector<int64_t> get_distinct_positions(const Tensor& positions, int64_t total) {
    positions.expect_rank(2, 2);
    std::vector<int64_t> rows(positions.values<int64_t>(), positions.values<int64_t>() + positions.size());
    std::ranges::sort(rows);
    rows.erase(std::ranges::unique(rows).begin(), rows.end());
    require(rows.empty() || (rows.front() >= 0 && rows.back() < total), "a position is outside 0 to ",
            total - 1);
    return rows;
  }

  float scale_;
};

const OperatorRegistration kRegistration({"qmoe", "RotaryTables", check, create_kernel<RotaryTablesKernel>});

}  // namespace
}  // namespace qmoe
