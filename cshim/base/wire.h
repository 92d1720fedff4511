// Turns messages for other ranks into bytes and back.
//
// A message is a struct with one list of its fields, which serves both directions:
//
//   struct Vote {
//     auto fields() { return std::tie(round, ranks); }
//     int64_t round = 0;
//     Ranks ranks;
//   };
//
// A field is an integer, enum, duration or time point (8 bytes), a string, vector, set, map or
// optional (a count, then the items), or another such struct (its fields, with nothing around
// them).
#pragma once

#include <algorithm>
#include <chrono>

#include "base/error.h"

namespace ddpffi {

class Writer {
 public:
  template <class T>
  void write(const T& value) {
    if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
      const auto number = static_cast<int64_t>(value);
      bytes_.append(reinterpret_cast<const char*>(&number), sizeof number);
    } else if constexpr (std::is_same_v<T, std::string>) {
      write(value.size());
      bytes_ += value;
    } else if constexpr (requires { value.time_since_epoch(); }) {
      write(value.time_since_epoch());
    } else if constexpr (requires { value.count(); }) {
      write(value.count());
    } else if constexpr (requires { value.has_value(); }) {
      write(value.has_value());
      if (value) write(*value);
    } else if constexpr (requires { value.begin(); }) {
      write(value.size());
      for (const auto& item : value) write(item);
    } else if constexpr (requires { typename T::first_type; }) {
      write(value.first);
      write(value.second);
    } else {
      // The cast lets a struct have a single fields(). Nothing is modified through it.
      std::apply([&](auto&... field) { (write(field), ...); }, const_cast<T&>(value).fields());
    }
  }

  const std::string& bytes() const { return bytes_; }

 private:
  std::string bytes_;
};

// Throws DDP_ERROR_INTERNAL if the bytes end too soon.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  template <class T>
  T read() {
    T value{};
    if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
      int64_t number = 0;
      take(sizeof number).copy(reinterpret_cast<char*>(&number), sizeof number);
      value = static_cast<T>(number);
    } else if constexpr (std::is_same_v<T, std::string>) {
      value = take(read<size_t>());
    } else if constexpr (requires { value.time_since_epoch(); }) {
      value = T(read<typename T::duration>());
    } else if constexpr (requires { value.count(); }) {
      // Nine years are as good as forever, and leave room for arithmetic in nanoseconds.
      constexpr auto kLongest = std::chrono::duration_cast<T>(std::chrono::years(9));
      value = std::clamp(T(read<int64_t>()), -kLongest, kLongest);
    } else if constexpr (requires { value.has_value(); }) {
      if (read<bool>()) value = read<typename T::value_type>();
    } else if constexpr (requires { value.begin(); }) {
      for (auto left = read<int64_t>(); left > 0; --left) {
        if constexpr (requires { typename T::mapped_type; }) {
          value.insert({read<typename T::key_type>(), read<typename T::mapped_type>()});
        } else {
          value.insert(value.end(), read<typename T::value_type>());
        }
      }
    } else {
      std::apply([&]<class... F>(F&... field) { ((field = read<F>()), ...); }, value.fields());
    }
    return value;
  }

  bool at_end() const { return rest_.empty(); }

 private:
  std::string_view take(size_t size) {
    if (size > rest_.size()) fail(DDP_ERROR_INTERNAL, "a message from another rank is cut short");
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  std::string_view rest_;
};

template <class T>
std::string encode(const T& message) {
  Writer out;
  out.write(message);
  return out.bytes();
}

// Ignores any bytes that follow the message.
template <class T>
T decode(std::string_view bytes) {
  return Reader(bytes).read<T>();
}

// For messages that were encoded one by one and concatenated.
template <class T>
std::vector<T> decode_all(std::string_view bytes) {
  std::vector<T> messages;
  for (Reader in(bytes); !in.at_end();) messages.push_back(in.read<T>());
  return messages;
}

// An Error in a message. Its layout is fixed, because ranks of different releases read it from the
// store when they refuse each other.
class PackedError {
 public:
  PackedError() = default;
  explicit PackedError(const Error& error)
      : error_(error.fields()), code_(error.code()), message_(error.what()) {}

  // A code that this release does not know becomes DDP_ERROR_INTERNAL.
  Error unpack() const {
    ErrorFields checked = error_;
    const bool is_known = code_ > DDP_OK && code_ <= DDP_ERROR_INTERNAL;
    checked.code = is_known ? static_cast<DdpErrorCode>(code_) : DDP_ERROR_INTERNAL;
    const auto is_negative = [](int64_t rank) { return rank < 0; };
    const auto is_outside = [&](const Text::Mention& mention) {
      return mention.position > checked.text.words.size();
    };
    if (std::ranges::any_of(checked.ranks, is_negative) ||
        std::ranges::any_of(checked.text.mentions, is_outside)) {
      fail(DDP_ERROR_INTERNAL, "an error from another rank is malformed");
    }
    return Error(std::move(checked));
  }
  auto fields() {
    return std::tie(code_, message_, error_.ranks, error_.global_ranks, error_.operation,
                    error_.is_bystander, error_.text.words, error_.text.mentions);
  }

 private:
  ErrorFields error_{DDP_ERROR_INTERNAL, {}};
  int64_t code_ = DDP_ERROR_INTERNAL;
  std::string message_;
};

}  // namespace ddpffi
