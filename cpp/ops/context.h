// What an operator needs from its host: kernels, threads and tuning.
#pragma once

#include <algorithm>
#include <atomic>
#include <exception>
#include <functional>
#include <stdexcept>
#include <string>

#include "kernels/kernels.h"
#include "system/system.h"

namespace qmoe {

class TuningTable;

// Throws std::invalid_argument unless `condition` holds. `parts` are concatenated only on failure.
template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (condition) return;
  std::string message;
  const auto append = [&]<class Part>(const Part& part) {
    if constexpr (std::is_arithmetic_v<Part>) {
      message += std::to_string(part);
    } else {
      message += part;
    }
  };
  (append(parts), ...);
  throw std::invalid_argument(message);
}

// Tasks that may run in parallel: task(0) ... task(count - 1).
template <class Task>
struct Stage {
  Index count;
  Task task;
};

template <class Task>
Stage(Index, Task) -> Stage<Task>;

// A stage that covers [0, count) with task(begin, end), `chunk` items at a time.
template <class Task>
auto make_range_stage(Index count, Index chunk, Task task) {
  return Stage{ceil_div(count, chunk), [=](Index i) { task(i * chunk, std::min(count, (i + 1) * chunk)); }};
}

// The progress of a parallel job, whose tasks are indexed across all of its stages.
class ParallelJob {
 public:
  Index claim_task() { return next_++; }
  void finish_task() { ++finished_; }
  // Returns false if a task has failed. Tasks are claimed in order, so the first `count` have all started.
  [[nodiscard]] bool wait_for_tasks(Index count) const;
  void record_failure();
  void rethrow_failure() const;

 private:
  alignas(kCacheLine) std::atomic<Index> next_ = 0;
  alignas(kCacheLine) std::atomic<Index> finished_ = 0;
  std::atomic<bool> failed_ = false;
  std::exception_ptr error_;
};

class ThreadPool {
 public:
  virtual ~ThreadPool() = default;

  // Runs task(0) ... task(count - 1), starting them in that order. Tasks must not nest.
  template <class Task>
  void for_each(Index count, const Task& task) {
    run_stages(Stage<const Task&>{count, task});
  }

  // Each stage starts when the one before it has ended. The threads are started and joined only once.
  template <class... Tasks>
  void run_stages(const Stage<Tasks>&... stages) {
    const Index max_task_count = std::max({stages.count...});
    if (max_task_count <= 1) return ((stages.count == 1 ? stages.task(0) : void()), ...);
    const Index total_task_count = (stages.count + ...);
    ParallelJob job;
    auto work = [&] {
      Index first = 0;
      Index task_index = job.claim_task();
      const auto run_stage = [&](const auto& stage) {
        const Index end = first + stage.count;
        if (first > 0 && task_index < end && !job.wait_for_tasks(first)) return false;
        for (; task_index < end; task_index = job.claim_task()) {
          stage.task(task_index - first);
          if (end < total_task_count) job.finish_task();
        }
        first = end;
        return true;
      };
      try {
        static_cast<void>((run_stage(stages) && ...));
      } catch (...) {
        job.record_failure();
      }
    };
    run(max_task_count, &work,
        [](void* state, size_t /*call*/) { (*static_cast<decltype(work)*>(state))(); });
    job.rethrow_failure();
  }

  template <class Task>
  void for_each_range(Index count, Index chunk, const Task& task) {
    run_stages(make_range_stage(count, chunk, std::cref(task)));
  }

 private:
  // Calls `work` on up to `count` threads and waits for them. A single call can complete the job.
  virtual void run(Index count, void* state, void (*work)(void*, size_t)) = 0;
};

// Starts threads for each job: for packing, which happens before a session's thread pool is available.
class TemporaryThreadPool final : public ThreadPool {
 public:
  explicit TemporaryThreadPool(int threads) : threads_(threads) {}

 private:
  void run(Index count, void* state, void (*work)(void*, size_t)) override;
  int threads_;
};

struct Context {
  const Kernels& kernels;
  ThreadPool& pool;
  int threads;  // sets the task granularity; results never depend on it
  const TuningTable& tuning;
};

// Items per task, when each touches `values` floats: enough to amortize waking a thread.
constexpr Index get_items_per_task(Index values) { return ceil_div(8192, values > 0 ? values : 1); }

// Memory that a thread reuses between calls, because page faults cost more than a small GEMM.
class ScratchBuffer {
 public:
  // Invalidates the previous allocation.
  template <class T>
  T* allocate(Index count) {
    const auto bytes = static_cast<size_t>(count) * sizeof(T);
    if (!pages_ || bytes > bytes_) {
      pages_.reset();
      pages_ = allocate_pages(bytes);
      bytes_ = bytes;
    }
    return reinterpret_cast<T*>(pages_.get());
  }

 private:
  Pages pages_;
  size_t bytes_ = 0;
};

}  // namespace qmoe
