#include "abi/boundary.h"

using namespace ddpffi;
using namespace ddpffi::abi;

namespace {

template <class Result, class Read>
Result read_error(const DdpError* handle, Result if_not_live, const Read& read) noexcept {
  try {
    return read(*lookup(handle));
  } catch (...) {
    return if_not_live;
  }
}

}  // namespace

DdpError* Error_New(int32_t code, const char* message) {
  return guard([&] {
    const bool known = code > DDP_OK && code <= DDP_ERROR_INTERNAL;
    throw Error(known ? static_cast<DdpErrorCode>(code) : DDP_ERROR_CALLBACK,
                message != nullptr ? message : "a callback failed");
  });
}

int32_t Error_code(const DdpError* error) {
  if (error == nullptr) return DDP_OK;
  return read_error(error, DDP_ERROR_INVALID_ARGUMENT, [](const Error& e) { return e.code(); });
}

const char* Error_message(const DdpError* error) {
  if (error == nullptr) return "no error";
  return read_error(error, "not a live error handle", [](const Error& e) { return e.what(); });
}

int64_t Error_rank_count(const DdpError* error) {
  return read_error<int64_t>(error, 0, [](const Error& e) { return std::ssize(e.ranks()); });
}

int64_t Error_rank(const DdpError* error, int64_t index) {
  return read_error<int64_t>(
      error, -1, [&](const Error& e) { return e.ranks().at(static_cast<size_t>(index)); });
}

int32_t Error_errno(const DdpError* error) {
  return read_error(error, 0, [](const Error& e) { return e.fields().error_number; });
}

const char* Error_operation(const DdpError* error) {
  return read_error(error, "", [](const Error& e) { return e.fields().operation.c_str(); });
}

int32_t Error_is_bystander(const DdpError* error) {
  return read_error(error, 0, [](const Error& e) { return e.fields().is_bystander ? 1 : 0; });
}

void Error_Free(DdpError* error) {
  if (error == nullptr) return;
  try {
    take(error);
  } catch (...) {  // NOLINT(bugprone-empty-catch): there is no way left to report it
  }
}
