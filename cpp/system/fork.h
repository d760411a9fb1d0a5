// Callbacks around fork(). A child inherits no other thread, so it must inherit no lock that one holds.
#pragma once

#include <functional>

namespace qmoe {

// Registers callbacks for its lifetime, with the ordering of pthread_atfork: `before` runs in the reverse
// order of construction. No callback may throw, or construct or destroy a ForkHandler.
class ForkHandler {
 public:
  struct Callbacks {
    std::function<void()> before = [] {};
    std::function<void()> in_parent = [] {};
    std::function<void()> in_child = [] {};
  };

  explicit ForkHandler(Callbacks callbacks);
  ForkHandler(const ForkHandler&) = delete;
  ForkHandler& operator=(const ForkHandler&) = delete;
  ~ForkHandler();

 private:
  const Callbacks callbacks_;
};

}  // namespace qmoe
