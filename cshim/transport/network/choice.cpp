#include "transport/network/choice.h"

#include <unistd.h>

#include "base/variables.h"
#include "control/agreement.h"
#include "loader/plugin.h"
#include "loader/torch_plugin.h"

namespace ddpffi {
namespace {

const GlooEngine& load_system_gloo(const char* user) {
  // The two Gloos define the same symbols, so the system's would call into torch's.
  if (is_torch_loaded()) {
    fail(DDP_ERROR_UNSUPPORTED,
         "the system's Gloo cannot be loaded after torch: unset DDPFFI_GLOO to use torch's");
  }
  const std::string path = own_plugin_path("gloo");
  if (access(path.c_str(), F_OK) != 0) {
    fail(DDP_ERROR_UNSUPPORTED, user, " needs Gloo, but there is no ", path,
         ": install libgloo-dev and then build ddpffi again, or use torch's Gloo, for which a "
         "Python program needs `pip install torch`, and any other the library that "
         "`ddpffi config --library` names");
  }
  return *static_cast<const GlooEngine*>(
      start_plugin("Gloo", path, "and needs the libgloo that it was built with"));
}

const GlooEngine& choose_gloo(const char* user) {
  const std::string wanted = lower_case(variable("DDPFFI_GLOO").value_or(""));
  require(wanted.empty() || wanted == "torch" || wanted == "system",
          "DDPFFI_GLOO must be torch or system, but is ", quote(wanted));
  if (wanted == "torch" || (wanted.empty() && (find_torch_plugin() || is_torch_loaded()))) {
    return load_torch_plugin(user).gloo;
  }
  return load_system_gloo(user);
}

}  // namespace

std::atomic<const GlooEngine*> chosen_gloo{nullptr};

// It needs no lock: threads that race here make the same choice.
const GlooEngine& gloo_engine(const char* user) {
  if (chosen_gloo == nullptr) chosen_gloo = &choose_gloo(user);
  return *chosen_gloo;
}

void require_same_gloo(const Team& team, WaitContext& waiter) {
  const std::vector<std::string> names = team.all_gather(gloo_engine().name(), waiter);
  if (std::ranges::count(names, names[0]) == team.size()) return;
  ErrorFields error =
      disagreement_error("the ranks' Gloos cannot talk to each other", "loaded", names).fields();
  error.text.add(". Give all ranks torch, or else the same libgloo and DDPFFI_GLOO=system");
  throw Error(std::move(error));
}

}  // namespace ddpffi
