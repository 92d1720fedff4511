// Writes JSON, for the programs that look at a job.
#pragma once

#include <map>

#include "base/text.h"

namespace ddpffi {

// A JSON value, held as its text. The default is null.
class Json {
 public:
  Json() = default;
  Json(bool value) : text_(value ? "true" : "false") {}
  Json(int64_t value) : text_(std::to_string(value)) {}
  Json(double value);
  Json(std::string_view value);
  Json(const char* value) : Json(std::string_view(value)) {}
  Json(const std::string& value) : Json(std::string_view(value)) {}
  Json(const std::vector<Json>& items);
  Json(const std::map<std::string, Json>& fields);
  Json(const Ranks& numbers) : Json(std::vector<Json>(numbers.begin(), numbers.end())) {}

  static Json object(std::initializer_list<std::pair<const char*, Json>> fields);

  const std::string& text() const { return text_; }

 private:
  std::string text_ = "null";
};

}  // namespace ddpffi
