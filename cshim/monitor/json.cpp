#include "monitor/json.h"

#include <cmath>

namespace ddpffi {

// Written in millionths, since the runtime's locale may write a fraction with a comma.
Json::Json(double value) : text_(std::to_string(std::llround(value * 1e6)) + "e-6") {}

Json::Json(std::string_view value) : text_("\"") {
  for (const char letter : value) {
    if (letter == '"' || letter == '\\') text_ += '\\';
    if (static_cast<unsigned char>(letter) < ' ') {
      text_ += {'\\', 'u', '0', '0', "01"[letter / 16], "0123456789abcdef"[letter % 16]};
    } else {
      text_ += letter;
    }
  }
  text_ += '"';
}

Json::Json(const std::vector<Json>& items) : text_("[") {
  for (const Json& item : items) text_.append(text_.size() > 1 ? "," : "") += item.text_;
  text_ += ']';
}

Json::Json(const std::map<std::string, Json>& fields) : text_("{") {
  for (const auto& [name, value] : fields) {
    text_.append(text_.size() > 1 ? "," : "").append(Json(name).text_).append(":") += value.text_;
  }
  text_ += '}';
}

Json Json::object(std::initializer_list<std::pair<const char*, Json>> fields) {
  Json all;
  all.text_ = "{";
  for (const auto& [name, value] : fields) {
    all.text_.append(all.text_.size() > 1 ? ",\"" : "\"").append(name).append("\":") += value.text_;
  }
  all.text_ += '}';
  return all;
}

}  // namespace ddpffi
