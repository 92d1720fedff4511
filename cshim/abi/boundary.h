// What every entry point does: arguments in, errors out.
#pragma once

#include <span>
#include <string_view>

#include "abi/handles.h"
#include "loader/torch_plugin.h"

namespace ddpffi::abi {

// The exception being handled, as a handle.
DdpError* export_current_error() noexcept;

// Runs the body of an entry point, and returns what it throws.
template <class Body>
DdpError* guard(const Body& body) noexcept {
  try {
    body();
    return nullptr;
  } catch (...) {
    return export_current_error();
  }
}

// A pointer argument that must be there. Take results this way before doing any work.
template <class T>
T& required(T* pointer, const char* name) {
  require(pointer != nullptr, name, " is NULL");
  return *pointer;
}

// An entry point with one result. Its pointer is checked before `body` does any work.
template <class T, class Body>
DdpError* returning(T* result, const char* name, const Body& body) noexcept {
  return guard([&] {
    T& checked = required(result, name);
    checked = body();
  });
}

inline std::string text(const char* pointer, const char* name) { return &required(pointer, name); }

inline constexpr int64_t kMaxListItems = int64_t{1} << 30;

template <class T>
std::span<T> list(T* items, int64_t count, const char* name) {
  require(count >= 0 && count <= kMaxListItems, "the count of ", name, " must be 0 to ",
          kMaxListItems, ", but is ", count);
  require(items != nullptr || count == 0, name, " is NULL");
  return {items, static_cast<size_t>(count)};
}

void copy_options(void* known, size_t known_size, const void* given);

// The caller's options at this library's size: what a shorter struct lacks is zero.
template <class Options>
Options read_options(const Options* given) {
  Options options{};
  if (given != nullptr) copy_options(&options, sizeof options, given);
  return options;
}

// An error handle for the length of a callback; NULL for no error.
class LentError {
 public:
  explicit LentError(const Error* error)
      : handle_(error ? new_handle<DdpError>(std::make_shared<Error>(*error)) : nullptr) {}
  LentError(const LentError&) = delete;
  LentError& operator=(const LentError&) = delete;
  ~LentError() { Error_Free(handle_); }

  const DdpError* get() const { return handle_; }

 private:
  DdpError* handle_;
};

}  // namespace ddpffi::abi
