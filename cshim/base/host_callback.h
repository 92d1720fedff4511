// A function of the host's, with the user data that must be released after its last call.
#pragma once

#include "ddpffi.h"

namespace ddpffi {

template <class Function>
class HostCallback {
 public:
  HostCallback(Function function, void* user_data, DdpRelease release)
      : function_(function), user_data_(user_data), release_(release) {}
  HostCallback(const HostCallback&) = delete;
  HostCallback& operator=(const HostCallback&) = delete;
  ~HostCallback() {
    if (release_ != nullptr) release_(user_data_);
  }

  explicit operator bool() const { return function_ != nullptr; }

  template <class... Arguments>
  auto operator()(Arguments... arguments) const {
    return function_(user_data_, arguments...);
  }

 private:
  Function function_;
  void* user_data_;
  DdpRelease release_;
};

}  // namespace ddpffi
