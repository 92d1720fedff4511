#include "base/wire.h"

#include <cstring>

namespace ddpffi {

Writer& Writer::ranks(const Ranks& values) {
  number(std::ssize(values));
  for (const int64_t rank : values) number(rank);
  return *this;
}

// Every release reads the first three fields, which is how ranks of two releases refuse each other.
Writer& Writer::error(const Error& value) {
  const ErrorFields& fields = value.fields();
  number(fields.code).text(value.what()).ranks(fields.ranks);
  ranks(fields.global_ranks).text(fields.operation).number(fields.is_bystander ? 1 : 0);
  text(fields.text.words).number(std::ssize(fields.text.mentions));
  for (const auto [position, rank] : fields.text.mentions) {
    number(static_cast<int64_t>(position)).number(rank);
  }
  return *this;
}

int64_t Reader::number() {
  int64_t value = 0;
  std::memcpy(&value, take(sizeof value).data(), sizeof value);
  return value;
}

Ranks Reader::ranks() {
  Ranks values;
  for (int64_t left = number(); left > 0; --left) values.push_back(number());
  return values;
}

Error Reader::error() {
  ErrorFields fields{static_cast<DdpErrorCode>(number()), text(), ranks()};
  if (at_end()) return Error(std::move(fields));
  fields.global_ranks = ranks();
  fields.operation = text();
  fields.is_bystander = number() != 0;
  fields.text = text();
  for (int64_t left = number(); left > 0; --left) {
    fields.text.mentions.push_back({static_cast<size_t>(number()), number()});
  }
  return Error(std::move(fields));
}

std::string_view Reader::take(size_t size) {
  if (size > rest_.size()) fail(DDP_ERROR_INTERNAL, "a message from another rank is cut short");
  const std::string_view taken = rest_.substr(0, size);
  rest_.remove_prefix(size);
  return taken;
}

}  // namespace ddpffi
