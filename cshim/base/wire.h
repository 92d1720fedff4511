// Numbers and strings packed into a message for another rank.
#pragma once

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
  Writer& ranks(const Ranks& values);
  // The last thing in its message.
  Writer& error(const Error& value);

  const std::string& bytes() const { return bytes_; }

 private:
  std::string bytes_;
};

class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  int64_t number();
  std::string text() { return std::string(take(static_cast<size_t>(number()))); }
  Ranks ranks();
  Error error();

  bool at_end() const { return rest_.empty(); }

 private:
  std::string_view take(size_t size);

  std::string_view rest_;
};

}  // namespace ddpffi
