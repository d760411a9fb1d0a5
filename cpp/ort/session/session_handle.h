// What a host can query of the session whose entry `qmoe.session_handle` names this object.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "ops/context.h"
#include "system/error.h"

namespace qmoe {

class SessionExperts;

class SessionHandle {
 public:
  // The session owns its experts: a handle that outlives it must not keep their memory.
  void set_experts(const std::shared_ptr<SessionExperts>& experts) {
    const std::scoped_lock lock(mutex_);
    experts_ = experts;
  }
  [[nodiscard]] std::shared_ptr<SessionExperts> get_experts() const {
    const std::scoped_lock lock(mutex_);
    std::shared_ptr<SessionExperts> experts = experts_.lock();
    require(experts != nullptr, "the handle has no open session on qmoe's provider");
    return experts;
  }

  // An empty reason means that ragged batches are supported.
  void set_ragged_unsupported_reason(std::string reason) {
    const std::scoped_lock lock(mutex_);
    ragged_unsupported_reason_ = std::move(reason);
  }
  [[nodiscard]] std::string get_ragged_unsupported_reason() const {
    const std::scoped_lock lock(mutex_);
    return ragged_unsupported_reason_;
  }

  // ONNX Runtime passes on only the text of a kernel's failure, so the code is kept here.
  void record_error(const std::exception& error) {
    const std::scoped_lock lock(mutex_);
    error_.emplace(get_error_code(error), error.what());
  }
  std::optional<Error> take_error() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(error_, std::nullopt);
  }

 private:
  mutable std::mutex mutex_;
  std::weak_ptr<SessionExperts> experts_;
  std::string ragged_unsupported_reason_ = "the session does not use qmoe's provider";
  std::optional<Error> error_;
};

}  // namespace qmoe
