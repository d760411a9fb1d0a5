// How a C function reports a failure. custom_ops/native/library.py declares the same struct.
#pragma once

#include <string_view>

#include "c_api/export.h"
#include "system/error.h"

namespace qmoe {

// The caller allocates it, zeroed, and passes it as the last argument.
struct Status {
  ErrorCode code;
  char message[2048];  // UTF-8, null-terminated

  void set(ErrorCode error_code, std::string_view error_message) {
    code = error_code;
    message[error_message.copy(message, sizeof message - 1)] = '\0';
  }
};

// Returns the result of `body`, or a zero value if it throws.
template <class Body>
auto catch_into(Status* status, const Body& body) noexcept -> decltype(body()) {
  try {
    return body();
  } catch (const std::exception& error) {
    status->set(get_error_code(error), error.what());
    return decltype(body())();
  }
}

}  // namespace qmoe
