// Builds the text of messages.
#pragma once

#include <cstdint>
#include <sstream>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

namespace ddpffi {

using Ranks = std::vector<int64_t>;

// Replaces each rank r with numbers[r].
inline Ranks renumber(Ranks ranks, const Ranks& numbers) {
  for (int64_t& rank : ranks) rank = numbers.at(rank);
  return ranks;
}

// A stream starts with the runtime's locale, which may group digits or have a decimal comma.
template <class Stream>
Stream in_classic_locale(Stream stream) {
  stream.imbue(std::locale::classic());
  return stream;
}

template <class... Parts>
std::string concat(const Parts&... parts) {
  auto text = in_classic_locale(std::ostringstream());
  (text << ... << parts);
  return text.str();
}

// Without the spaces and line ends around it.
std::string_view trimmed(std::string_view text);
// Changes only ASCII letters, whatever the locale.
std::string lower_case(std::string text);

// Text that keeps its ranks as numbers, so that a subgroup's message can be renumbered for its
// parent.
struct Text {
  struct Mention {
    auto fields() { return std::tie(position, rank); }

    size_t position;
    int64_t rank;
  };

  template <class... Parts>
  Text(const Parts&... parts) {
    (add(parts), ...);
  }

  void add(const Text& more);
  template <class Part>
  void add(const Part& part) {
    if constexpr (std::is_convertible_v<Part, std::string_view>) {
      words += part;
    } else {
      words += concat(part);
    }
  }

  bool empty() const { return words.empty(); }
  std::string str() const;

  // The text without the ranks' numbers, which `mentions` holds.
  std::string words;
  std::vector<Mention> mentions;
};

// "rank 1"
Text name_rank(int64_t rank);
// "rank 1 and rank 3": each in full, so that a search of the logs finds any of them.
Text name_ranks(const Ranks& ranks);
// Quoted for a message, and cut short if it is long.
std::string quote(std::string_view text);

}  // namespace ddpffi
