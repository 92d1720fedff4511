#include "base/text.h"

#include <algorithm>
#include <locale>

namespace ddpffi {

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

std::string lower_case(std::string text) {
  for (char& letter : text) letter = std::tolower(letter, std::locale::classic());
  return text;
}

void Text::add(const Text& more) {
  for (const auto [position, rank] : more.mentions) {
    mentions.push_back({words.size() + position, rank});
  }
  words += more.words;
}

std::string Text::str() const {
  std::string text;
  size_t done = 0;
  for (const auto [position, rank] : mentions) {
    text.append(words, done, position - done) += std::to_string(rank);
    done = position;
  }
  return text.append(words, done);
}

Text name_rank(int64_t rank) {
  Text text("rank ");
  text.mentions.push_back({text.words.size(), rank});
  return text;
}

Text name_ranks(const Ranks& ranks) {
  constexpr size_t kMaxNamed = 16;
  const size_t named = std::min(ranks.size(), kMaxNamed);
  Text text;
  for (size_t i = 0; i < named; ++i) {
    text.add(Text(i == 0 ? "" : i + 1 == ranks.size() ? " and " : ", ", name_rank(ranks[i])));
  }
  if (named < ranks.size()) text.add(Text(" and ", ranks.size() - named, " more"));
  return text;
}

std::string quote(std::string_view text) {
  constexpr size_t kMaxShown = 200;
  std::string shown(text.substr(0, kMaxShown));
  std::ranges::replace_if(shown, [](unsigned char byte) { return byte < ' '; }, '?');
  return concat('"', shown, text.size() > kMaxShown ? "...\"" : "\"");
}

}  // namespace ddpffi
