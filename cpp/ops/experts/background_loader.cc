#include "ops/experts/background_loader.h"

#include <chrono>

namespace qmoe {
namespace {

// Longer than the interval between two decode steps.
constexpr std::chrono::milliseconds kIdleTime{20};

// A run that starts during a step waits until this many bytes are loaded.
constexpr Index kStepBytes = Index{16} << 20;

}  // namespace

// This handler is younger than the cache's, so the thread is joined before the cache is locked.
BackgroundLoader::BackgroundLoader(ExpertCache& cache) : cache_(cache) {
  fork_handler_.emplace(ForkHandler::Callbacks{.before = [this] { pause_for_fork(); },
                                               .in_parent = [this] { resume_after_fork(true); },
                                               .in_child = [this] { resume_after_fork(false); }});
}

BackgroundLoader::~BackgroundLoader() {
  fork_handler_.reset();
  stop();
}

void BackgroundLoader::start() {
  const std::scoped_lock lock(mutex_);
  is_started_ = true;
  if (!is_stopping_ && !thread_.joinable()) thread_ = std::thread([this] { load_experts(); });
}

void BackgroundLoader::stop() {
  {
    const std::scoped_lock lock(mutex_);
    is_stopping_ = true;
  }
  stop_requested_.notify_all();
  if (thread_.joinable()) thread_.join();
}

void BackgroundLoader::pause_for_fork() {
  stop();
  mutex_.lock();
}

void BackgroundLoader::resume_after_fork(bool is_parent) {
  is_stopping_ = false;
  const bool restarts = is_parent && is_started_;
  mutex_.unlock();
  try {
    if (restarts) start();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // Runs still load the experts that they need.
  }
}

void BackgroundLoader::load_experts() {
  TemporaryThreadPool this_thread(1);
  try {
    while (wait_until_idle() && cache_.load_missing(this_thread, kStepBytes)) {
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // A run that needs the expert reports the error.
  }
}

bool BackgroundLoader::wait_until_idle() {
  std::unique_lock lock(mutex_);
  while (!is_stopping_ &&
         (started_run_count_ != observed_run_count_ || ended_run_count_ != observed_run_count_)) {
    observed_run_count_ = started_run_count_;
    stop_requested_.wait_for(lock, kIdleTime, [&] { return is_stopping_; });
  }
  return !is_stopping_;
}

}  // namespace qmoe
