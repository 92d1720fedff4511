// The one exception type that the library throws. abi/ turns it into a DdpError.
#pragma once

#include <memory>
#include <optional>
#include <stdexcept>

#include "base/text.h"
#include "ddpffi.h"

namespace ddpffi {

// Code must test these fields, and never the message that is made from them.
struct ErrorFields {
  DdpErrorCode code;
  Text text;
  // The ranks at fault, numbered within the group, and within the whole job if that differs.
  Ranks ranks{};
  Ranks global_ranks{};
  // The first call that failed with this error, if any did.
  std::string operation{};
  int error_number = 0;
  // Another rank caused the failure.
  bool is_bystander = code == DDP_ERROR_PEER_LOST;
};

class Error : public std::runtime_error {
 public:
  explicit Error(ErrorFields fields);
  Error(DdpErrorCode code, Text text, Ranks ranks = {})
      : Error(ErrorFields{code, std::move(text), std::move(ranks)}) {}
  // There is no move, since it would leave `fields_` null.
  Error(const Error&) = default;
  Error& operator=(const Error&) = default;

  const ErrorFields& fields() const { return *fields_; }
  DdpErrorCode code() const { return fields_->code; }
  const Text& text() const { return fields_->text; }
  const Ranks& ranks() const { return fields_->ranks; }

  // Returns a copy with this operation, unless the error already has one.
  Error during(std::string_view operation) const;
  Error as_bystander(bool is_bystander = true) const;
  // Each rank r becomes numbers[r].
  Error renumbered(const Ranks& numbers) const;

 private:
  // Shared, so that copying the exception cannot throw.
  std::shared_ptr<const ErrorFields> fields_;
};

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(DdpErrorCode code, const Parts&... parts) {
  throw Error(code, Text(parts...));
}

// Throws DDP_ERROR_INVALID_ARGUMENT. The parts are evaluated on success too, so keep them cheap.
template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) [[unlikely]] {
    fail(DDP_ERROR_INVALID_ARGUMENT, parts...);
  }
}

// DDP_ERROR_SYSTEM, with an errno.
Error system_error(int error_number, Text text);
// "Connection refused"
std::string describe_errno(int error_number);
// Throws "cannot <action>: <errno's text>".
[[noreturn]] void fail_errno(const std::string& action);

// The exception being handled, whatever its type, without torch's C++ stack trace.
Error current_error();

// Calls `body`, and returns what it has thrown, if anything.
template <class Body>
std::optional<Error> catch_error(const Body& body) {
  try {
    body();
    return std::nullopt;
  } catch (...) {
    return current_error();
  }
}

}  // namespace ddpffi
