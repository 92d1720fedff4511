#include "base/error.h"

#include <algorithm>
#include <cerrno>
#include <new>
#include <system_error>

namespace ddpffi {

Error::Error(DdpErrorCode code, const std::string& message, Ranks ranks)
    : std::runtime_error(message), code_(code) {
  std::sort(ranks.begin(), ranks.end());
  ranks_ = std::make_shared<const Ranks>(std::move(ranks));
}

void fail_errno(const std::string& action) {
  fail(DDP_ERROR_SYSTEM, "cannot ", action, ": ", std::generic_category().message(errno));
}

Error current_error() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return {DDP_ERROR_SYSTEM, "out of memory"};
  } catch (const std::system_error& error) {
    return {DDP_ERROR_SYSTEM, error.what()};
  } catch (const std::exception& error) {
    const std::string text = error.what();
    return {DDP_ERROR_INTERNAL, text.substr(0, text.find("\nException raised from"))};
  } catch (...) {
    return {DDP_ERROR_INTERNAL, "an exception of unknown type"};
  }
}

std::string name_ranks(const Ranks& ranks) {
  constexpr size_t kMostNamed = 16;
  const size_t named = std::min(ranks.size(), kMostNamed);
  std::string text;
  for (size_t i = 0; i < named; ++i) {
    if (i > 0) text += i + 1 == ranks.size() ? " and " : ", ";
    text += concat("rank ", ranks[i]);
  }
  if (named < ranks.size()) text += concat(" and ", ranks.size() - named, " more");
  return text;
}

}  // namespace ddpffi
