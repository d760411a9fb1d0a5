#include "ops/context.h"

#include <algorithm>
#include <chrono>
#include <future>
#include <thread>
#include <vector>

namespace qmoe {

bool ParallelJob::wait_for_tasks(Index count) const {
  if (finished_ >= count) return true;
  // The wait lasts for the remainder of one small task, unless that task's thread was preempted.
  // Yielding sooner could give this processor to another process for milliseconds.
  const auto spin_deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
  while (finished_ < count) {
    if (failed_) return false;
    if (std::chrono::steady_clock::now() > spin_deadline) std::this_thread::yield();
  }
  return true;
}

void ParallelJob::record_failure() {
  if (!failed_.exchange(true)) error_ = std::current_exception();
}

void ParallelJob::rethrow_failure() const {
  if (error_) std::rethrow_exception(error_);
}

void TemporaryThreadPool::run(Index count, void* state, void (*work)(void*, size_t)) {
  std::vector<std::future<void>> workers;  // their destructors wait
  for (Index i = 1; i < std::min<Index>(count, threads_); ++i) {
    workers.push_back(std::async(std::launch::async, work, state, i));
  }
  work(state, 0);
}

}  // namespace qmoe
