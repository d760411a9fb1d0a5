// Failures that a host program can distinguish by code. custom_ops/native/library.py has the same values.
#pragma once

#include <cstdint>
#include <new>
#include <stdexcept>
#include <string>

namespace qmoe {

enum class ErrorCode : int32_t {  // NOLINT(performance-enum-size): the C API returns it
  ok,
  internal,
  invalid_argument,  // std::invalid_argument
  out_of_memory,     // std::bad_alloc
  weight_file,       // a weight file changed after loading, or cannot be read
  unsupported,
  forked,  // the session was created by the parent of this process
};

// The message reaches the user as it is, so it states the cause and the remedy.
class Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}

  [[nodiscard]] ErrorCode code() const { return code_; }

 private:
  ErrorCode code_;
};

inline ErrorCode get_error_code(const std::exception& error) {
  if (const auto* const coded = dynamic_cast<const Error*>(&error)) return coded->code();
  if (dynamic_cast<const std::invalid_argument*>(&error) != nullptr) return ErrorCode::invalid_argument;
  if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr) return ErrorCode::out_of_memory;
  return ErrorCode::internal;
}

}  // namespace qmoe
