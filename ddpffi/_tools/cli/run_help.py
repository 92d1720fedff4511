"""The text that follows the options in `ddpffi run --help`."""

EPILOG = """\
giving options:
  An option may be spelled with underscores, as in --nproc_per_node, but not
  abbreviated. One that is missing is read from its variable, as in
  PET_NPROC_PER_NODE. Everything after PROGRAM goes to the program. PYTHON_EXEC
  chooses the interpreter.

ranks and their CPUs:
  --nproc-per-node is at most 1024. "cpu" means one rank for each core, and "gpu"
  or the name of another of torch's accelerators one for each device. "auto"
  counts the accelerators if torch finds any, and otherwise the cores.
  --numa-binding binds a rank to the NUMA node of its GPU, to that node's socket,
  to an exclusive share of its cores, or to cores that share a cache. Without a
  GPU for each rank, the ranks are spread evenly over the nodes.

what a rank gets:
  RANK, WORLD_SIZE, LOCAL_RANK, LOCAL_WORLD_SIZE, GROUP_RANK, GROUP_WORLD_SIZE,
  ROLE_NAME, ROLE_RANK, ROLE_WORLD_SIZE, MASTER_ADDR, MASTER_PORT and the
  TORCHELASTIC_ variables mean what they do under torchrun. A restart gets an
  empty store on a new port. A replacement keeps the old rank's variables and log
  files, and gets DDPFFI_JOIN=1 once any rank has formed a group.
  TORCHELASTIC_RESTART_COUNT counts both. TORCH_NCCL_ASYNC_ERROR_HANDLING defaults
  to 1. A host's only rank gets no OMP_NUM_THREADS, unless a CPU quota or
  --numa-binding limits it. The limit on open files is raised to the hard limit,
  up to 1048576.

several nodes:
  The port of --rdzv-endpoint defaults to 29400. Each launcher listens on that
  port until it has found out whether the endpoint leads to itself. After a
  restart, the ranks get node 0's own address. --heartbeat-timeout is at least 10,
  and time in which the whole job is suspended does not count.
  In --rdzv-conf, join_timeout and timeout set the join timeout, and is_host says
  whether this is node 0. read_timeout, or keep_alive_interval times
  keep_alive_max_attempt, can lengthen the heartbeat timeout. last_call_timeout,
  close_timeout, heartbeat_timeout, use_libuv and store_type=tcp have no effect.

with --on-failure continue or replace:
  The job ends when only processes that wait to join are left. If no rank forms a
  group, the last one to end decides its outcome. Replacements that never joined
  are not counted against a restart. A restart uses the nodes that are left, if
  those are at least MIN. There is no restart if the job has not gone on without
  a lost node, because that node's ranks may still be running. A signal to node
  0's launcher ends the job. A launcher that has lost touch with node 0 keeps
  trying while it has ranks. Once it is back, it replaces those that have failed
  meanwhile, unless another launcher has taken its node's number.

output:
  Log files go to FOLDER/<job name>_<random>/attempt_<restarts>/<local rank>/,
  as stdout.log and stderr.log, and TORCHELASTIC_ERROR_FILE is there too. Without
  --log-dir, the launcher names a temporary folder. An unfinished line is shown
  after a second or 16 MiB. If the reader of a pipe leaves, the ranks get SIGPIPE.

the end of a job:
  A rank that has lost a peer, or waited in vain for it, reports that to the
  launcher. The launcher follows those reports, and gives the rank at their end 5
  seconds to fail by itself. If that rank is stuck, the job gets the exit code of
  its victim. A report lapses after a minute, or when its rank forms a new group.
  A wait that runs out in work.wait(timeout) gives no report.
  --shutdown-timeout defaults to TORCH_ELASTIC_SHUTDOWN_TIMEOUT, if that is set.
  The children of a running rank get the same signal as the rank, and those of a
  rank that has exited get none. To leave a daemon running, detach it from its
  session and its parent, and start it without the job's DDPFFI_JOB_* variable.

differences from torchrun:
  --node-rank also counts under --rdzv-backend c10d. A node 0 that is given a
  loopback address listens only there. A range of --nnodes needs --on-failure
  continue or replace. A --monitor-interval above 0.5 counts as 0.5.
  --start-method and --exit-barrier-timeout have no effect, since each rank is a
  new process, and a node waits for the others as long as they live.
  These are refused: --rdzv-backend etcd, --duplicate-stdout-filters,
  --duplicate-stderr-filters, --print-completion, any --logs-specs but "default",
  and any --event-log-handler but "null". So are TORCHELASTIC_ENABLE_FILE_TIMER,
  TORCHELASTIC_HEALTH_CHECK_PORT, TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT and
  TORCH_DISABLE_SHARE_RDZV_TCP_STORE, unless they are empty or 0.
"""
