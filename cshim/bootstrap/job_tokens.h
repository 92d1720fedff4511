// Random names that show which job made them, for a store that two jobs may share by mistake.
#pragma once

#include "base/hash.h"
#include "base/process.h"
#include "base/text.h"

namespace ddpffi {

class JobTokens {
 public:
  // `job` is what job_identity() returns.
  explicit JobTokens(const std::string& job) : suffix_(concat('-', Hash().add(job).value())) {}

  const std::string& suffix() const { return suffix_; }
  std::string make() const { return random_token() + suffix_; }
  // The tokens of older releases have no suffix. They count as this job's, so that the ranks meet
  // and can report that their releases differ.
  bool is_foreign(std::string_view token) const {
    return token.find('-') != std::string_view::npos && !token.ends_with(suffix_);
  }

 private:
  std::string suffix_;
};

}  // namespace ddpffi
