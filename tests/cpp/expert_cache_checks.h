// Concurrent runs on experts that are read from a file into a cache smaller than them.
#pragma once

#include <unistd.h>

#include <cstring>
#include <fstream>
#include <list>
#include <thread>

#include "harness.h"
#include "ops/experts/background_loader.h"
#include "ops/moe/moe.h"

namespace qmoe {

// A gated layer, with gate and up rows interleaved.
inline ExpertColumns make_gated_columns(const StoredWeights& up, const StoredWeights& down) {
  return {{down.k, {up, 1, 2}, RowSelection{up, 0, 2}}, {down.n, {down}}};
}

inline MoeLayer make_in_memory_layer(ExpertCache& cache, const ExpertColumns& columns, Index k, bool quantize,
                                     const Kernels& kernels) {
  ExpertLayer& experts = cache.add({columns, [](const void*) { return FileLocation{}; }}, quantize, kernels);
  TemporaryThreadPool threads(2);
  experts.pack_all(threads);
  return {{experts.stored.count(), k, true, false}, {}, &cache, &experts};
}

// Holds the layers' codes and scales, at offsets that are not page-aligned. Other arrays stay in memory.
class TemporaryWeightFile {
 public:
  TemporaryWeightFile(const std::list<RandomWeights>& all_weights, bool uncached) {
    std::ofstream out(path, std::ios::binary);
    const auto append = [&](const void* array, Index bytes) {
      offsets_[array] = out.tellp();
      out.write(static_cast<const char*>(array), bytes);
    };
    for (const RandomWeights& weights : all_weights) {
      const StoredWeights& stored = weights.stored;
      append(stored.scales.data, stored.matrix_count * stored.n * stored.block_count() * 4);
      append(stored.codes, stored.matrix_count * stored.n * stored.k * get_bit_width(stored.format) / 8);
    }
    out.close();
    file_ = std::make_shared<File>(path, uncached);
  }
  ~TemporaryWeightFile() { std::filesystem::remove(path); }

  FileLocation operator()(const void* array) const {
    return offsets_.contains(array) ? FileLocation{file_, offsets_.at(array)} : FileLocation{};
  }

  const std::filesystem::path path =
      std::filesystem::temp_directory_path() / ("qmoe-" + std::to_string(getpid()));

 private:
  std::map<const void*, Index> offsets_;
  std::shared_ptr<const File> file_;
};

enum class CacheCase {
  any,
  long_input,     // the experts must be in order, and outnumber the reader's buffers
  runs_load_all,  // no limit and no background loader, so that a run stops the reader
};

// Layers of different sizes share a cache of any capacity, from one expert to all.
inline void check_expert_cache(const Kernels& kernels, Random& random, CacheCase kind) {
  constexpr Index kLayers = 3;
  const bool is_long = kind == CacheCase::long_input, runs_load_all = kind == CacheCase::runs_load_all;
  const Index width = is_long ? 1024 : 64, k = 2;
  const Index experts = is_long ? 40 : runs_load_all ? k : random.next_int(2, 40);
  const Index tokens = is_long ? 520 : 9;
  const bool quantize = is_long || random.next_bool();
  std::list<RandomWeights> weights;
  std::vector<ExpertColumns> columns;
  for (Index i = 0; i < kLayers; ++i) {
    const auto format = static_cast<WeightFormat>(random.next_int(0, 2));
    const StoredWeights up = weights.emplace_back(random, format, experts, 32, width, 16).stored;
    columns.push_back(
        make_gated_columns(up, weights.emplace_back(random, format, experts, width, 16, 16).stored));
  }
  const GuardedArray<float> router(experts * width, random);
  const GuardedArray<float> input(tokens * width, random);
  const GuardedArray<float> logits(tokens * experts);
  const TuningTable tuning;
  TemporaryThreadPool thread_pool(2);
  const auto scores =
      std::make_shared<DenseWeights>(StoredFloats{router.data(), 1, experts, width}, kernels, thread_pool);
  matmul({kernels, thread_pool, 2, tuning}, *scores, input.data(), tokens, logits.data());
  for (Index i = 0; i < tokens; ++i)
    logits[random.next_int(0, tokens * experts - 1)] += 100;  // causes mispredictions

  const auto run = [&](const MoeLayer& layer, Index first, Index count) {
    std::vector<float> output(count * width);
    TemporaryThreadPool threads(2);
    run_moe({kernels, threads, 2, tuning}, layer,
            {&input[first * width], &logits[first * experts], nullptr, count}, output.data());
    return output;
  };
  const TemporaryWeightFile file(weights, random.next_bool());
  const Index capacity = random.next_bool() ? 0 : random.next_int(1, kLayers * experts * width * 64);
  ExpertCache reference_cache({});
  const bool is_limited = is_long || (!runs_load_all && random.next_int(0, 3) > 0);
  ExpertCache cache(is_limited ? ExpertCacheLimits{{}, capacity} : ExpertCacheLimits{});
  std::vector<MoeLayer> layers;
  std::vector<std::vector<float>> expected;
  for (const ExpertColumns& layer : columns) {
    layers.push_back(make_in_memory_layer(reference_cache, layer, k, quantize, kernels));
    expected.push_back(run(layers.back(), 0, tokens));
    layers.back().cache = &cache;
    layers.back().experts = &cache.add({layer, std::cref(file)}, quantize, kernels);
    cache.add_predictor(*layers.back().experts, {scores, k});
  }

  const auto run_all = [&](Index first, Index count) {
    for (Index i = 0; i < kLayers; ++i)
      CHECK(std::memcmp(run(layers[i], first, count).data(), &expected[i][first * width],
                        count * width * 4) == 0);
  };
  BackgroundLoader loader(cache);
  if (!runs_load_all) loader.start();
  std::vector<std::thread> threads;
  for (Index first = 0; first < 3; ++first) {
    threads.emplace_back([&, first] {
      for (Index t = first; t < 8; ++t) run_all(t, 1 + t % 2);
    });
  }
  run_all(0, tokens);
  for (std::thread& thread : threads) thread.join();
  CHECK(cache.get_stats().bytes_read > 0);
}

}  // namespace qmoe
