// Numbers and strings packed into a message for another rank.
#pragma once

#include <cstring>
#include <string>
#include <string_view>

#include "base/error.h"

namespace ddpffi {

class Writer {
 public:
  Writer& number(int64_t value) {
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
    return *this;
  }
  Writer& text(std::string_view value) {
    number(std::ssize(value));
    bytes_.append(value);
    return *this;
  }
  Writer& error(const Error& value) {
    number(value.code()).text(value.what()).number(std::ssize(value.ranks()));
    for (const int64_t rank : value.ranks()) number(rank);
    return *this;
  }

  const std::string& bytes() const { return bytes_; }

 private:
  std::string bytes_;
};

class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  int64_t number() {
    int64_t value = 0;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }
  std::string text() { return std::string(take(static_cast<size_t>(number()))); }
  Error error() {
    const auto code = static_cast<DdpErrorCode>(number());
    const std::string message = text();
    Ranks ranks;
    for (int64_t left = number(); left > 0; --left) ranks.push_back(number());
    return {code, message, ranks};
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

}  // namespace ddpffi
