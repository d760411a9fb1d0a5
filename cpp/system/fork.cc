#include "system/fork.h"

#include <mutex>
#include <new>
#include <utility>
#include <vector>

#if !defined(_WIN32)
#include <pthread.h>
#endif

namespace qmoe {
namespace {

struct Registry {
  std::mutex mutex;  // held across fork()
  std::vector<const ForkHandler::Callbacks*> entries;
};

// Never destroyed, because a session may outlive this library's static objects.
Registry& get_registry() {
  static auto* const registry = new Registry;
  return *registry;
}

#if !defined(_WIN32)

void run_before_fork() {
  Registry& registry = get_registry();
  registry.mutex.lock();
  for (auto entry = registry.entries.rbegin(); entry != registry.entries.rend(); ++entry) (*entry)->before();
}

template <auto callback>
void run_after_fork() {
  Registry& registry = get_registry();
  for (const ForkHandler::Callbacks* entry : registry.entries) (entry->*callback)();
  registry.mutex.unlock();
}

#endif

}  // namespace

ForkHandler::ForkHandler(Callbacks callbacks) : callbacks_(std::move(callbacks)) {
  Registry& registry = get_registry();
#if !defined(_WIN32)
  static const int error = pthread_atfork(run_before_fork, run_after_fork<&Callbacks::in_parent>,
                                          run_after_fork<&Callbacks::in_child>);
  if (error != 0) throw std::bad_alloc();
#endif
  const std::scoped_lock lock(registry.mutex);
  registry.entries.push_back(&callbacks_);
}

ForkHandler::~ForkHandler() {
  Registry& registry = get_registry();
  const std::scoped_lock lock(registry.mutex);
  std::erase(registry.entries, &callbacks_);
}

}  // namespace qmoe
