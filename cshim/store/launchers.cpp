#include "store/launchers.h"

#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <fstream>

#include "base/variables.h"
#include "store/backend.h"

namespace ddpffi {
namespace {

std::string source_of(const char* name) { return concat("the environment variable ", name); }

std::string required_variable(const char* name) {
  std::optional<std::string> value = variable(name);
  if (!value) fail(DDP_ERROR_INVALID_ARGUMENT, source_of(name), " is not set");
  return std::move(*value);
}

Setting number_variable(const char* name) {
  return parse_setting(required_variable(name), source_of(name));
}

bool launcher_serves_store() { return variable("TORCHELASTIC_USE_AGENT_STORE") == "True"; }

// A script may overwrite MASTER_PORT with a port of its own, at which no launcher listens. The
// kernel still has the variables that the process started with.
std::optional<std::string> port_of_launchers_store() {
  std::optional<std::string> port;
  bool was_launched = false;
  std::ifstream initial("/proc/self/environ");
  for (std::string entry; std::getline(initial, entry, '\0');) {
    was_launched = was_launched || entry == "TORCHELASTIC_USE_AGENT_STORE=True";
    if (entry.starts_with("MASTER_PORT=")) port = trimmed(entry.substr(entry.find('=') + 1));
  }
  return was_launched && port && !port->empty() ? port : variable("MASTER_PORT");
}

// srun's variables describe the step. Those without "STEP" may describe the whole allocation.
const char* step_or_job(const char* of_step, const char* of_job) {
  return variable(of_step) ? of_step : of_job;
}

enum class Launcher : uint8_t { kTorchrun, kOpenMpi, kPmi, kSlurm };

struct Naming {
  Launcher launcher;
  const char* rank;
  const char* size;
  const char* local_rank;
};

// Innermost first: torchrun may run under mpirun, and both may run in a Slurm job.
std::array<Naming, 4> namings() {
  return {{{Launcher::kTorchrun, "RANK", "WORLD_SIZE", "LOCAL_RANK"},
           {Launcher::kOpenMpi, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
            "OMPI_COMM_WORLD_LOCAL_RANK"},
           // With a port in place of a socket, Hydra names the rank so, and gives no size.
           {Launcher::kPmi, variable("PMI_PORT") && !variable("PMI_RANK") ? "PMI_ID" : "PMI_RANK",
            "PMI_SIZE", "MPI_LOCALRANKID"},
           {Launcher::kSlurm, "SLURM_PROCID", step_or_job("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"),
            "SLURM_LOCALID"}}};
}

// Under `srun --pty bash` only task 0 has the terminal, and the other tasks' shells exit at once.
// The variable alone does not tell: srun --pty can run a program, and a later srun inherits it.
bool is_typed_into_sruns_shell() {
  if (!variable("SLURM_PTY_PORT")) return false;
  const auto task = parse_integer(variable("SLURM_TASK_PID").value_or(""));
  std::ifstream command(concat("/proc/", task.value_or(0), "/cmdline"));
  std::string word;
  if (!std::getline(command, word, '\0') || !word.ends_with("sh")) return false;
  while (std::getline(command, word, '\0')) {
    if (!word.starts_with('-')) return false;
  }
  return true;
}

// sbatch and salloc describe the tasks that were asked for, though only srun starts them. Slurm
// gives their shells no step number, or one of a few that it reserves.
bool is_started_by_srun() {
  constexpr int64_t kFirstReservedStep = 0xfffffff0;
  if (is_typed_into_sruns_shell()) return false;
  const auto step = parse_integer(variable("SLURM_STEP_ID").value_or(""));
  return step ? *step >= 0 && *step < kFirstReservedStep
              : variable("SLURM_STEP_NUM_TASKS") || !variable("SLURM_JOB_NAME");
}

void require_started_by_srun() {
  if (is_started_by_srun() || !variable("SLURM_NTASKS")) return;
  const int64_t tasks = number_variable("SLURM_NTASKS").value;
  require(tasks <= 1, "this Slurm job has ", tasks, " tasks, but the program was started once, ",
          is_typed_into_sruns_shell() ? "in the shell of srun --pty: put srun --overlap"
                                      : "without srun: put srun",
          " or ddpffi run before the command");
}

// The variable that `field` picks, of the innermost launcher that gave this process a rank.
Setting from_launcher(const char* Naming::* field) {
  const auto all = namings();
  for (const Naming& naming : all) {
    if (!variable(naming.rank) && !variable(naming.*field)) continue;
    if (naming.launcher == Launcher::kSlurm) require_started_by_srun();
    return number_variable(naming.*field);
  }
  fail(DDP_ERROR_INVALID_ARGUMENT, source_of(all.front().*field),
       " is not set: start the program with ddpffi run, torchrun, mpirun or srun, or pass the rank "
       "and world size");
}

// As from_launcher, but -1 if no launcher gives the variable.
int64_t from_launcher_if_set(const char* Naming::* field) {
  std::optional<std::string> innermost_rank;
  for (const Naming& naming : namings()) {
    if (!innermost_rank) innermost_rank = variable(naming.rank);
    // An outer launcher that gives another rank describes an ancestor of this process.
    if (!variable(naming.*field) || variable(naming.rank) != innermost_rank) continue;
    if (naming.launcher == Launcher::kSlurm && !is_started_by_srun()) continue;
    const Setting setting = number_variable(naming.*field);
    require(setting.value >= 0, setting.source, " must be 0 or more, but is ", setting.value);
    return setting.value;
  }
  return -1;
}

// A job whose launcher gives no address for the store.
struct Job {
  std::string identity;  // The same on all its ranks, and unlike that of any other running job.
  bool on_one_host = false;
  bool is_slurm_step = false;
};

std::string joined(std::initializer_list<const char*> names) {
  std::string text;
  for (const char* name : names) {
    if (const auto value = variable(name)) text += concat(name, '=', *value, ' ');
  }
  return text;
}

// MPICH's launcher gives no job id, but each rank inherits a socket to the same process.
std::string pmi_identity() {
  std::string identity = joined({"PMI_JOBID", "PMI_KVSNAME", "PMI_PORT"});
  ucred peer{};
  socklen_t size = sizeof peer;
  const auto descriptor =
      static_cast<int>(parse_integer(variable("PMI_FD").value_or("")).value_or(-1));
  if (getsockopt(descriptor, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0) {
    identity += concat("launcher=", peer.pid);
  }
  return identity;
}

Job find_job(int64_t size) {
  const auto equals = [](const char* name, int64_t value) {
    return variable(name) && number_variable(name).value == value;
  };
  for (const Naming& naming : namings()) {
    if (!variable(naming.rank) || !equals(naming.size, size)) continue;
    if (naming.launcher == Launcher::kOpenMpi) {
      // Open MPI 4's job ids have only 16 random bits, but its server's address is unique.
      return {joined({"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PMIX_SERVER_URI2"}),
              equals("OMPI_COMM_WORLD_LOCAL_SIZE", size)};
    }
    if (naming.launcher == Launcher::kPmi && variable("MPI_LOCALNRANKS")) {
      return {pmi_identity(), equals("MPI_LOCALNRANKS", size)};
    }
    if (naming.launcher == Launcher::kSlurm) {
      return {joined({"SLURM_JOB_ID", "SLURM_STEP_ID"}),
              equals(step_or_job("SLURM_STEP_NUM_NODES", "SLURM_NNODES"), 1), true};
    }
  }
  return {};
}

// FNV-1a. It must never change, or ranks of different releases could not find each other to refuse.
uint64_t fingerprint(const std::string& text) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const unsigned char byte : text) hash = (hash ^ byte) * 0x100000001b3;
  return hash;
}

std::string host_from(const std::string& text, const char* name) {
  try {
    return bare_host(text);
  } catch (const Error& error) {
    fail(DDP_ERROR_INVALID_ARGUMENT, source_of(name), " is malformed: ", error.what());
  }
}

// "gpu03-a1" for "gpu[03-07,12]-a[1-2],login".
std::string first_slurm_host() {
  const char* name =
      step_or_job("SLURM_STEP_NODELIST", step_or_job("SLURM_JOB_NODELIST", "SLURM_NODELIST"));
  const std::string list = required_variable(name);
  std::string host;
  for (size_t at = 0; at < list.size() && list[at] != ','; ++at) {
    const size_t close = list[at] == '[' ? list.find(']', at) : std::string::npos;
    if (close == std::string::npos) {
      host += list[at];
    } else {
      host += list.substr(at + 1, list.find_first_of(",-]", at) - at - 1);
      at = close;
    }
  }
  return host_from(host, name);
}

// A port below Linux's ephemeral range, and below torchrun's 29400 and 29500. Jobs and steps with
// nearby numbers, which are the ones that run together, get different ports.
int64_t slurm_port() {
  const auto job = static_cast<uint64_t>(number_variable("SLURM_JOB_ID").value);
  const auto step =
      static_cast<uint64_t>(variable("SLURM_STEP_ID") ? number_variable("SLURM_STEP_ID").value : 0);
  return static_cast<int64_t>(15000 + (job * 101 + step) % 14000);
}

}  // namespace

Setting parse_setting(const std::string& text, const std::string& source) {
  const std::optional<int64_t> number = parse_integer(text);
  if (!number) {
    fail(DDP_ERROR_INVALID_ARGUMENT, source, " must be a whole number, but is ", quote(text));
  }
  return {*number, source};
}

Setting rank_from_environment() { return from_launcher(&Naming::rank); }

Setting size_from_environment() { return from_launcher(&Naming::size); }

int64_t launched_local_rank() { return from_launcher_if_set(&Naming::local_rank); }

int64_t launched_world_size() { return from_launcher_if_set(&Naming::size); }

std::string job_identity() {
  // "none" is what torchrun gives when it is told no name.
  std::string run_id = variable("TORCHELASTIC_RUN_ID").value_or("none");
  if (run_id != "none") return run_id;
  // A launcher with as many ranks as the innermost has started all of them. Any other may have been
  // run once for each host, and then only Slurm's allocation is common to all.
  std::optional<std::string> size;
  std::string name;
  for (const Naming& naming : namings()) {
    if (!size) size = variable(naming.size);
    if (!name.empty() || !variable(naming.rank) || variable(naming.size) != size) continue;
    if (naming.launcher == Launcher::kOpenMpi) {
      name = joined({"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"});
    } else if (naming.launcher == Launcher::kPmi) {
      // The launcher's pid differs from host to host.
      const bool on_one_host = size && variable("MPI_LOCALNRANKS") == size;
      name = on_one_host ? pmi_identity() : joined({"PMI_JOBID", "PMI_KVSNAME"});
    } else if (naming.launcher == Launcher::kSlurm && is_started_by_srun()) {
      name = joined({"SLURM_JOB_ID", "SLURM_STEP_ID"});
    }
  }
  if (name.empty()) name = joined({"SLURM_JOB_ID"});
  return name.substr(0, name.find_last_not_of(' ') + 1);
}

TcpOptions server_from_environment(int64_t size, bool join_stock) {
  const bool has_host = variable("MASTER_ADDR").has_value();
  const bool has_port = variable("MASTER_PORT").has_value();
  const bool must_be_named = join_stock || launcher_serves_store() || (has_host && has_port);
  const Job job = must_be_named ? Job() : find_job(size);

  TcpOptions server;
  if (!has_port && job.on_one_host && !job.identity.empty()) {
    server.socket_name = concat("ddpffi-", geteuid(), '-', std::hex, fingerprint(job.identity));
    return server;
  }
  if (!has_host && job.on_one_host) {
    server.host = "127.0.0.1";
  } else if (!has_host && job.is_slurm_step) {
    server.host = first_slurm_host();
  } else {
    server.host = host_from(required_variable("MASTER_ADDR"), "MASTER_ADDR");
  }
  server.port =
      !has_port && job.is_slurm_step ? slurm_port() : number_variable("MASTER_PORT").value;
  // With one rank, nobody needs to be told which port was taken.
  require(server.port >= (size == 1 ? 0 : 1) && server.port <= 65535, source_of("MASTER_PORT"),
          " must be 1 to 65535, but is ", server.port);
  return server;
}

bool launcher_serves_store_at(int64_t port) {
  const std::optional<std::string> launchers_port = port_of_launchers_store();
  return launcher_serves_store() && (!launchers_port || parse_integer(*launchers_port) == port);
}

bool is_launchers_own_store(int64_t port) {
  // Someone who points ranks at a store of their own sets only the first of these.
  return launcher_serves_store() && variable("TORCHELASTIC_RUN_ID") &&
         parse_integer(port_of_launchers_store().value_or("")) == port;
}

}  // namespace ddpffi
