// The operators on every instruction set, without ONNX Runtime, for sanitizers and emulators.
// Usage: kernel_checks ROUNDS [emulated]. Prints the instruction sets that passed.
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <thread>

#include "attention_case.h"
#include "dense_checks.h"
#include "expert_cache_checks.h"
#include "harness.h"
#include "layer_checks.h"
#include "ops/attention/attention.h"
#include "ops/moe/moe.h"

namespace qmoe {
extern const Kernels kEmulatedAvxVnni, kEmulatedAvx512Vnni;
}
using namespace qmoe;

namespace {

struct MoeSizes {
  Index block, width, inner, experts, k, tokens;
};

// Enough results that the down projection runs in strips.
constexpr MoeSizes kStripSizes{16, 1552, 16, 5, 3, 230};

MoeSizes make_small_sizes(Random& random) {
  const Index block = Index{16} << random.next_int(0, 3);
  const Index experts = random.next_int(1, 9);
  return {block,
          block * random.next_int(1, 256 / block),
          block * random.next_int(1, 128 / block),
          experts,
          random.next_int(1, std::min<Index>(experts, 3)),
          random.next_int(1, random.next_bool() ? 8 : 70)};
}

void check_moe(const Kernels& kernels, Random& random, const MoeSizes& sizes) {
  const Index block = sizes.block, width = sizes.width, inner = sizes.inner;
  const Index experts = sizes.experts, k = sizes.k, tokens = sizes.tokens;
  const auto format = static_cast<WeightFormat>(random.next_int(0, 2));
  const bool quantize = random.next_bool();
  const RandomWeights up(random, format, experts, 2 * inner, width, block);
  const RandomWeights down(random, format, experts, width, inner, block);
  TemporaryThreadPool pool(2);
  ExpertCache cache({});
  const MoeLayer layer =
      make_in_memory_layer(cache, make_gated_columns(up.stored, down.stored), k, quantize, kernels);
  CHECK(should_use_strips({kernels, pool, 1, kEmptyTuningTable}, layer, tokens * k) ==
        (&sizes == &kStripSizes));

  const GuardedArray<float> input(tokens * width, random);
  const GuardedArray<float> logits(tokens * experts, random);
  const auto run = [&](int threads, int planned_threads, Index first, const GuardedArray<float>& output) {
    with_context(kernels, threads, planned_threads, [&](const Context& context) {
      run_moe(context, layer, {&input[first * width], &logits[first * experts], nullptr, tokens - first},
              output.data());
    });
  };
  const GuardedArray<float> single_threaded(tokens * width);
  const GuardedArray<float> multi_threaded(tokens * width);
  const GuardedArray<float> last(width);
  std::thread concurrent([&] { run(1, 1, 0, single_threaded); });
  run(3, random.next_bool() ? 1 : 96, 0, multi_threaded);
  run(2, 8, tokens - 1, last);
  concurrent.join();
  CHECK(std::memcmp(single_threaded.data(), multi_threaded.data(), single_threaded.size_bytes()) == 0);
  CHECK(std::memcmp(&single_threaded[(tokens - 1) * width], last.data(), last.size_bytes()) == 0);

  RelativeError error;
  for (Index t = 0; t < tokens; t += 1 + tokens / 4) {
    std::vector<double> expected(width);
    std::vector<double> hidden(inner);
    double total = 0;
    const std::vector<Index> order = argsort_descending(&logits[t * experts], experts);
    for (const Index e : std::span(order).first(k)) {
      for (Index i = 0; i < inner; ++i) {
        const double gate = up.dot(e, 2 * i, &input[t * width]);
        hidden[i] = gate / (1 + std::exp(-gate)) * up.dot(e, 2 * i + 1, &input[t * width]);
      }
      const double weight = std::exp(double{logits[t * experts + e]});
      for (Index i = 0; i < width; ++i) expected[i] += weight * down.dot(e, i, hidden.data());
      total += weight;
    }
    for (Index i = 0; i < width; ++i) error.add(single_threaded[t * width + i], expected[i] / total);
  }
  CHECK(error.value() < (quantize ? 4e-2 : 1e-5));
}

void check_router(const Kernels& kernels, Random& random) {
  const Index groups = random.next_int(1, 12);
  const Index size = random.next_int(2, 50);
  const Index experts = groups * size;
  const Index kept = random.next_int(1, groups);
  const GroupedRouter router{
      random.next_int(1, std::min<Index>(kept * size, 30)), true, groups, kept, 2, false, 1};
  router.check(experts);
  const GuardedArray<float> logits(experts, random);
  const GuardedArray<float> bias(experts, random);
  const GuardedArray<float> scores(experts);
  const GuardedArray<float> total(1);
  with_context(kernels, 2, 2, [&](const Context& context) {
    router.run(context, logits.data(), bias.data(), 1, experts, scores.data(), total.data());
  });

  const auto weight = [&](Index e) { return 1 / (1 + std::exp(-logits[e])); };
  std::vector<float> choice(experts);
  std::vector<float> group_scores(groups);
  for (Index e = 0; e < experts; ++e) choice[e] = weight(e) + bias[e];
  for (Index g = 0; g < groups; ++g) {
    const std::vector<Index> order = argsort_descending(&choice[g * size], size);
    group_scores[g] = choice[g * size + order[0]] + choice[g * size + order[1]];
  }
  const std::vector<Index> group_order = argsort_descending(group_scores.data(), groups);
  for (Index g = kept; g < groups; ++g) std::fill_n(&choice[group_order[g] * size], size, -INFINITY);
  const std::vector<Index> order = argsort_descending(choice.data(), experts);
  for (Index i = 0; i < experts; ++i) {
    CHECK(std::abs(scores[order[i]] - (i < router.k ? std::log(weight(order[i])) : -1e4F)) < 1e-5);
  }
}

// A sequence is fed whole and in random chunks, with its cache in tensors or in pages of each type.
void check_attention(const Kernels& kernels, Random& random) {
  const AttentionCase test(random);
  const auto run = [&](Index max_chunk_size, int threads) {
    return test.run(random, max_chunk_size, [&](const Attention& attention, float* output) {
      with_context(kernels, threads, threads,
                   [&](const Context& context) { attend(context, attention, output); });
    });
  };
  const std::vector<float> unchunked = run(0, 1);
  CHECK(test.error(unchunked) < test.tolerance());
  CHECK(run(random.next_bool() ? 4 : 70, 3) == unchunked);
}

// One token routed to one expert must produce a task for every thread, in both GEMMs.
void check_one_token_uses_every_thread(const Kernels& kernels, Random& random) {
  constexpr int kThreads = 4;
  const RandomWeights up(random, WeightFormat::int4, 1, 1024, 1024, 32);
  const RandomWeights down(random, WeightFormat::int4, 1, 1024, 512, 32);
  TemporaryThreadPool pool(1);
  ExpertCache cache({});
  const MoeLayer layer =
      make_in_memory_layer(cache, make_gated_columns(up.stored, down.stored), 1, true, kernels);
  const Index starts[] = {0, 1};
  const MoePlan plan = plan_moe({kernels, pool, kThreads, kEmptyTuningTable}, layer, starts, 1, false);
  CHECK(plan.up.size() >= kThreads && std::max(plan.down.size(), plan.strips.size()) >= kThreads);
}

// A corrupt table produces warnings, and only sizes that the kernels accept.
void fuzz_tuning_table(Random& random) {
  std::string csv =
      "isa,cores,op,bits,m_min,m,n,k,rows,columns,direct_rows,expand_kb,slices\r\n"
      "avx2,2,up,4,1,16,64,64,192,256,12,64,2\n\"avx2\";2;up;4;17;32;64;64;96;128;0;8;4\n";
  for (Index edits = random.next_int(1, 4); edits > 0; --edits) {
    const char c = random.next_bool() ? "0123456789-,\n"[random.next_int(0, 12)]
                                      : static_cast<char>(random.next_int(0, 255));
    csv.replace(random.next_int(0, std::ssize(csv) - 1), random.next_int(0, 2), random.next_int(0, 2), c);
  }
  TuningTable table;
  for (const std::string& warning : table.add(csv, "fuzz")) CHECK(warning.starts_with("tuning table fuzz"));
  const Tiling tiling =
      table.find({"avx2", 2, "up", 4, 64, 64}, random.next_int(1, 32), find_kernels("").gemm.exact[0]);
  CHECK(tiling.rows >= 1 && tiling.rows <= kMaxRows && tiling.columns <= kMaxColumns && tiling.slices >= 1);
  CHECK(tiling.expand_kb >= 1 && tiling.expand_kb << 10 <= kExpandedBytes);
}

void check_tuning_lookup() {
  TuningTable table;
  table.add(
      "isa,cores,op,bits,m_min,m,n,k,rows,columns,direct_rows,expand_kb,slices\n"
      "avx2,2,up,4,81,128,64,64,11,,,,\navx2,2,up,4,1,32,64,64,12,,,,",
      "table");
  const auto find = [](const TuningTable& in, Index cores, Index m) {
    return in.find({"avx2", cores, "up", 4, 64, 64}, m, find_kernels("").gemm.exact[0]);
  };
  const Tiling defaults = find(kEmptyTuningTable, 2, 1);
  CHECK(find(table, 2, 81).rows == 11 && find(table, 2, 128).rows == 11 && find(table, 2, 5).rows == 12);
  CHECK(find(table, 2, 80).rows == defaults.rows && find(table, 2, 129).rows == defaults.rows);
  CHECK(find(table, 4, 100).rows == defaults.rows && find(table, 2, 100).columns == defaults.columns);
}

// A stage sees all writes of the previous one, and an exception in a task ends the job.
void check_stages() {
  TemporaryThreadPool pool(4);
  for (const Index failing_index : {-1, 0, 49}) {
    std::vector<int> written(50);
    std::atomic<int> seen = 0;
    const auto write = [&](Index i) {
      if (i % 7 == 0) usleep(300);
      require(i != failing_index, "a task failed");
      written[i] = 1;
    };
    const auto read = [&](Index) { seen += std::accumulate(written.begin(), written.end(), 0); };
    try {
      pool.run_stages(Stage{50, write}, Stage{0, read}, Stage{9, read});
      CHECK(failing_index == -1 && seen == 9 * 50);
    } catch (const std::invalid_argument&) {
      CHECK(failing_index != -1 && seen == 0);
    }
  }
}

void check_halves() {
  for (uint16_t half = 0; half < 0x7c00; ++half) {
    const double value = std::ldexp(half < 1024 ? half : 1024 + half % 1024, std::max(half / 1024, 1) - 25);
    CHECK(from_half(half) == value && to_half(static_cast<float>(-value)) == (half | 0x8000));
    const float next = half == 0x7bff ? 65536 : from_half(half + 1);
    CHECK(to_half((from_half(half) + next) / 2) == half + half % 2);
  }
  CHECK(std::isnan(from_half(to_half(NAN))) && from_half(to_half(1e9F)) == INFINITY);
}

}  // namespace

int main(int count, char** arguments) {
  CHECK(count >= 2);
  alarm(1200);  // a hang fails
  std::vector<const Kernels*> instruction_sets = get_available_kernels();
#if defined(QMOE_EMULATE)
  if (count > 2) instruction_sets = {&kEmulatedAvxVnni, &kEmulatedAvx512Vnni};
#endif
  check_halves();
  check_stages();
  check_tuning_lookup();
  for (const Kernels* kernels : instruction_sets) {
    Random random(1);
    for (const WeightFormat format :
         {WeightFormat::int4, WeightFormat::int5, WeightFormat::int6, WeightFormat::int8, WeightFormat::fp4})
      check_extremes(*kernels, format);
    check_one_token_uses_every_thread(*kernels, random);
    check_expert_cache(*kernels, random, CacheCase::runs_load_all);
    for (int round = 0; round < std::atoi(arguments[1]); ++round) {
      check_moe(*kernels, random, make_small_sizes(random));
      if (round % 50 == 1) check_moe(*kernels, random, kStripSizes);
      if (round % 5 == 0)
        check_expert_cache(*kernels, random, round % 50 == 5 ? CacheCase::long_input : CacheCase::any);
      check_dense(*kernels, random);
      check_float_weights(*kernels, random);
      if (round % 10 == 0) check_approximate_lm_head(*kernels, random);
      check_router(*kernels, random);
      check_attention(*kernels, random);
      with_context(*kernels, 2, 2, [&](const Context& context) { check_layers(context, random); });
      for (int i = 0; i < 10; ++i) fuzz_tuning_table(random);
    }
    std::printf("%s\n", kernels->name);
  }
}
