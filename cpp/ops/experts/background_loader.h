// Loads the experts that no token has needed yet, on a background thread, while the session is idle.
#pragma once

#include "ops/experts/expert_cache.h"

namespace qmoe {

class BackgroundLoader {
 public:
  explicit BackgroundLoader(ExpertCache& cache);
  BackgroundLoader(const BackgroundLoader&) = delete;
  BackgroundLoader& operator=(const BackgroundLoader&) = delete;
  ~BackgroundLoader();

  // Idempotent. A forked child has no background thread until it calls this.
  void start();
  // A run needs every core, so loading pauses between these two calls.
  void on_run_start() { ++started_run_count_; }
  void on_run_end() { ++ended_run_count_; }

 private:
  void load_experts();
  // Returns false if the thread must stop.
  bool wait_until_idle();
  void stop();
  void pause_for_fork();
  void resume_after_fork(bool is_parent);

  ExpertCache& cache_;
  std::atomic<Index> started_run_count_ = 0;
  std::atomic<Index> ended_run_count_ = 0;
  std::mutex mutex_;  // guards the next three members, and `thread_` unless `is_stopping_`
  Index observed_run_count_ = 0;
  bool is_started_ = false;
  bool is_stopping_ = false;
  std::condition_variable stop_requested_;
  std::thread thread_;
  std::optional<ForkHandler> fork_handler_;
};

}  // namespace qmoe
