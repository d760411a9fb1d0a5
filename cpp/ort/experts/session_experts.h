// Connects a session's QMoE nodes, weight files and runs to one expert cache.
#pragma once

#include "ops/experts/background_loader.h"
#include "ort/experts/weight_files.h"

namespace qmoe {

struct ExpertOptions {
  ExpertCacheLimits limits;
  bool preload;  // pack every expert while the session is created
  bool read_ahead;
  std::filesystem::path weights_directory;
};

class SessionExperts {
 public:
  explicit SessionExperts(const ExpertOptions& options);

  // Called in this order during session creation, except that the last two may interleave.
  void scan_graph(Ort::ConstGraph graph);
  ExpertLayer& add_layer(const NodeInfo& node, const ExpertColumns& columns, Index k,
                         bool quantize_activations, const Kernels& kernels);
  void pack(ExpertLayer& layer, ThreadPool& threads);
  // Adds a prefetch predictor if the initializer `name` is a layer's router.
  void register_router_weights(const std::string& name, const std::shared_ptr<const DenseWeights>& weights);

  // `reserve` is the run's expected memory growth in bytes, if the host provides it.
  void on_run_start(std::optional<Index> reserve);
  void on_run_end();

  ExpertCache pool;

 private:
  struct RoutedLayer {
    const ExpertLayer* layer;
    Index k;
  };

  const ExpertOptions options_;
  WeightFiles files_;
  std::map<std::string, Index> table_bytes_;
  std::map<std::string, std::string> router_by_scores_;
  std::map<std::string, RoutedLayer> layer_by_router_;
  std::atomic<Index> unpacked_layer_count_ = 0;
  BackgroundLoader loader_;
  std::atomic<Index> active_run_count_ = 0;
  // The thread of that run may have held locks of ONNX Runtime, which the child can never acquire.
  bool was_forked_during_run_ = false;
  ForkHandler fork_handler_;
};

}  // namespace qmoe
