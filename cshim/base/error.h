// The one exception type that the library throws. abi/ turns it into a DdpError.
#pragma once

#include <cstdint>
#include <exception>
#include <memory>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "ddpffi.h"

namespace ddpffi {

using Ranks = std::vector<int64_t>;

class Error : public std::runtime_error {
 public:
  Error(DdpErrorCode code, const std::string& message, Ranks ranks = {});
  // No moves, which would leave `ranks_` null.
  Error(const Error&) = default;
  Error& operator=(const Error&) = default;

  DdpErrorCode code() const { return code_; }
  const Ranks& ranks() const { return *ranks_; }

 private:
  DdpErrorCode code_;
  // Shared, so that copying the exception cannot throw.
  std::shared_ptr<const Ranks> ranks_;
};

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(DdpErrorCode code, const Parts&... parts) {
  throw Error(code, concat(parts...));
}

// Refuses bad input. The parts are evaluated on success too, so keep them cheap.
template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) [[unlikely]] {
    fail(DDP_ERROR_INVALID_ARGUMENT, parts...);
  }
}

// Throws DDP_ERROR_SYSTEM: "cannot <action>: <errno's text>".
[[noreturn]] void fail_errno(const std::string& action);

// The exception being handled, whatever its type, without torch's C++ stack trace.
Error current_error();

// "rank 1", "rank 1 and rank 3": each in full, so that a search of the logs finds any of them.
std::string name_ranks(const Ranks& ranks);

}  // namespace ddpffi
