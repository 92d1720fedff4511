// What launchers tell their ranks through the environment.
#pragma once

#include <string>

#include "store/tcp_store.h"

namespace ddpffi {

// A number, and where it came from, for errors.
struct Setting {
  int64_t value;
  std::string source;
};

// Refuses text that is not a whole number.
Setting parse_setting(const std::string& text, const std::string& source);

// Each fails, naming the variable, if the launcher's is missing or malformed.
Setting rank_from_environment();
Setting size_from_environment();
// Each returns -1 if no launcher gives the number, and fails if its variable is malformed.
int64_t launched_local_rank();
int64_t launched_world_size();
// What the launcher calls this job, which is the same on all its hosts: TORCHELASTIC_RUN_ID, or
// else the name that mpirun or Slurm has for it. Empty if there is none.
std::string job_identity();
// Sets the host and port, or the socket's name. Stock ranks know MASTER_ADDR and MASTER_PORT only.
TcpOptions server_from_environment(int64_t size, bool join_stock);

// Whether the launcher runs a server on `port`, so that no rank does.
bool launcher_serves_store_at(int64_t port);
// Whether that server is known to end with this job.
bool is_launchers_own_store(int64_t port);

}  // namespace ddpffi
