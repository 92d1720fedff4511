// A key-value store through which ranks meet. Includes no torch header.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "base/waiting.h"

namespace ddpffi {

class Store {
 public:
  virtual ~Store() = default;

  virtual void set(const std::string& key, const std::string& value) = 0;
  // Does not wait for the key, even if someone deletes it meanwhile.
  virtual std::optional<std::string> try_get(const std::string& key) = 0;
  virtual bool delete_key(const std::string& key) = 0;

  // This machine's numeric address on the route to the store's server, if it has a server. Other
  // hosts can most likely reach us there.
  virtual std::optional<std::string> local_address() = 0;
};

}  // namespace ddpffi
