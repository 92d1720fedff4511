/* ddpffi: PyTorch's distributed layer behind a flat C ABI. C99; needs no torch header.
 *
 * Loading. The library finds what it needs by itself, so dlopen() needs no RTLD_GLOBAL. It links no
 * torch. The first call that needs torch tensors, Gloo or CUDA loads the torch plug-in,
 * libddpffi-torch.so, from the library's own folder.
 *
 * Words. A host is a machine. The runtime is the program or interpreter that calls this library.
 *
 * Threads. Any handle works from any thread. Collectives on one group run in the order in which
 * they were called, and every rank must call them in the same order. A handle inherited through
 * fork() is an error to use, except to ask a group for its ranks, its size or its backend.
 *
 * Errors. A fallible call returns NULL, or an error that the caller frees with Error_Free. Results
 * come last, through pointers, and are written only on success.
 *
 * Handles are opaque and checked: a NULL, freed or wrong-kind one is an error. They may be freed in
 * any order, because a child keeps what it needs of its parent.
 *
 * Option structs start with their size: zero one, set `struct_size` to its sizeof, then set what
 * you need. Zero means the default, and a NULL pointer means all defaults. A struct longer than the
 * library knows is accepted if the extra bytes are zero, and otherwise gives DDP_ERROR_UNSUPPORTED.
 * A shorter one gets the defaults for the rest. Sizes are multiples of 8.
 *
 * Callbacks come with user data and a release function, which may be NULL. If the call that took
 * them succeeded, release runs exactly once, on any thread, after the last callback. If that call
 * failed, neither runs.
 */
#ifndef DDPFFI_H
#define DDPFFI_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Goes up when something is added. Nothing is ever changed or removed. What is not marked with a
 * later version is in version 2. */
#define DDP_ABI_VERSION 3

typedef struct DdpError DdpError;
typedef struct DdpBytes DdpBytes;
typedef struct DdpStore DdpStore;
typedef struct DdpGroup DdpGroup;
typedef struct DdpWork DdpWork;
typedef struct DdpOwnedTensor DdpOwnedTensor;
typedef struct DdpReducer DdpReducer;
typedef struct DdpGradBucket DdpGradBucket;
typedef struct DdpJob DdpJob;
typedef struct DdpJobState DdpJobState;

typedef void (*DdpRelease)(void* user_data);

/* ---- Errors ---------------------------------------------------------------------------------- */

enum DdpErrorCode {
  DDP_OK = 0,
  DDP_ERROR_INVALID_ARGUMENT = 1, /* Includes NULL and wrong-kind handles. */
  DDP_ERROR_CLOSED = 2,           /* The handle was freed, or inherited through fork(). */
  DDP_ERROR_UNSUPPORTED = 3,      /* Not in this build, on this backend or for this dtype. */
  DDP_ERROR_MISMATCH = 4,         /* Ranks disagreed. Nothing was written; see PG_has_failed. */
  DDP_ERROR_TIMEOUT = 5,
  DDP_ERROR_PEER_LOST = 6,   /* A rank or the store's server died, left or is unreachable. */
  DDP_ERROR_INTERRUPTED = 7, /* The interrupt check asked to stop. */
  DDP_ERROR_ABORTED = 8,     /* Some rank called PG_abort or was interrupted. */
  DDP_ERROR_SYSTEM = 9,      /* The operating system refused: a busy port, a file, memory. */
  DDP_ERROR_CALLBACK = 10,   /* A callback into the runtime failed. */
  DDP_ERROR_INTERNAL = 11    /* Anything else, such as an unforeseen error inside torch. */
};

/* Makes an error for a callback to return. An unknown code becomes DDP_ERROR_CALLBACK. */
DdpError* Error_New(int32_t code, const char* message);
/* DDP_OK for NULL, DDP_ERROR_INVALID_ARGUMENT for anything that is not a live error. */
int32_t Error_code(const DdpError* error);
/* Never NULL. Lent until Error_Free. */
const char* Error_message(const DdpError* error);
/* The ranks at fault, ascending, numbered within the group. Error_rank is -1 out of range. */
int64_t Error_rank_count(const DdpError* error);
int64_t Error_rank(const DdpError* error, int64_t index);
/* The errno behind DDP_ERROR_SYSTEM, or 0. */
int32_t Error_errno(const DdpError* error);
/* The call in which the error arose, such as "all_reduce", or "". Lent until Error_Free. */
const char* Error_operation(const DdpError* error);
/* Nonzero if this rank did nothing wrong, and only suffers from another rank's fault. */
int32_t Error_is_bystander(const DdpError* error);
/* Ignores anything that is not a live error. */
void Error_Free(DdpError* error);

/* ---- The library ----------------------------------------------------------------------------- */

/* The library's DDP_ABI_VERSION. It serves programs built against this version or a lower one. */
int32_t ddpffi_abi_version(void);
/* Loads the torch plug-in now, if there is one. Fails if it cannot be loaded, or was built for
 * another release than the loaded torch. Every call that needs torch does this by itself, and also
 * fails with DDP_ERROR_UNSUPPORTED if there is no plug-in. */
DdpError* ddpffi_check_torch(void);
/* One fact about the library, as text that lasts as long as the process. `name` is "version",
 * "vector_level", "torch_version" (the plug-in's, or "none") or "backends" (separated by commas).
 * Asking for either of the last two loads the plug-in. */
DdpError* ddpffi_info(const char* name, const char** value);

/* Sets `*path` to the file of the plug-in called `name`, which today is always "torch". The text
 * must last until the locator is released. Leave `*path` NULL to have the library look in its own
 * folder. An error fails the call that needed the plug-in. */
typedef DdpError* (*DdpPluginLocator)(void* user_data, const char* name, const char** path);
/* For a binding that keeps or builds plug-ins elsewhere than beside the library. `locator` runs on
 * the thread whose call needs the plug-in, until one has been loaded. NULL removes it. Since
 * version 3. */
DdpError* ddpffi_set_plugin_locator(DdpPluginLocator locator, void* user_data, DdpRelease release);

/* Returns nonzero to end the wait that called it with DDP_ERROR_INTERRUPTED. */
typedef int32_t (*DdpInterruptCheck)(void* user_data);
/* Every wait polls `check` about ten times a second on the thread that is blocked, never on the
 * library's own threads. There is one for the process; NULL removes it. An interrupted collective
 * aborts its group, whereas an interrupted Work_wait or store call harms nothing. */
DdpError* ddpffi_set_interrupt_check(DdpInterruptCheck check, void* user_data, DdpRelease release);

/* Later versions may add kinds. */
enum DdpWarningKind {
  DDP_WARNING_DIVERGENCE = 1, /* The ranks' parameters differ. From the thread that syncs. */
  DDP_WARNING_LONG_WAIT = 2,  /* A call has waited long for other ranks, and goes on waiting. */
  /* Work failed, and no call is left to return its error. The process will not exit with 0. Since
   * version 3. */
  DDP_WARNING_LOST_WORK = 3,
  /* An elastic job repeats work although it lost no rank, or repeats more than one step. From the
   * thread that called the job. Since version 3. */
  DDP_WARNING_RECOVERY = 4,
  /* A store's server has refused a client that lacks the key. From the server's thread. Since
   * version 3. */
  DDP_WARNING_REFUSED_CLIENT = 5
};
/* `message` is one line without its end, lent for the call. */
typedef void (*DdpWarningHandler)(void* user_data, int32_t kind, const char* message);
/* `handler` gets every warning, on any thread, the library's own included. There is one for the
 * process; NULL restores the default, which writes a line to stderr. */
DdpError* ddpffi_set_warning_handler(DdpWarningHandler handler, void* user_data,
                                     DdpRelease release);

/* Returns a positive number for the calling thread, such that of two threads the same one has the
 * greater number on every rank. Threads that take over each other's tasks, as a pool's do, have the
 * same number. 0 means unknown. Since version 3, as are the next two functions. */
typedef int64_t (*DdpThreadOrder)(void* user_data);
/* If two threads use a group in one order on some ranks and in the opposite order on others, the
 * group fails with an error that says so. Without `order`, the library can tell two threads apart
 * only while both are in blocking calls. There is one for the process; NULL removes it. */
DdpError* ddpffi_set_thread_order(DdpThreadOrder order, void* user_data, DdpRelease release);

/* Does for the pending work of all groups what exit() would: with an `exit_status` of 0 it finishes
 * as in PG_Free, and otherwise as in PG_FreeAfterError. Lost work gives DDP_WARNING_LOST_WORK, and
 * this fails if there has ever been any. A runtime calls this before it shuts down, since pending
 * work uses its memory and its callbacks. */
DdpError* ddpffi_prepare_exit(int32_t exit_status);

/* What this process may use. `cpus` is the number of cores that its affinity mask and its cgroups'
 * CPU quotas allow, rounded up and at least 1. `memory_bytes` is the least of the host's physical
 * memory and its cgroups' memory limits. Since version 3, as are the next two functions. */
DdpError* ddpffi_resource_limits(int64_t* cpus, int64_t* memory_bytes);
/* This process's number among the ranks of its host, from the environment of ddpffi run, torchrun,
 * mpirun or srun. It is -1 if no launcher gives one, as in a Slurm batch script without srun. A
 * blank variable counts as unset, and a malformed one gives DDP_ERROR_INVALID_ARGUMENT. */
DdpError* ddpffi_local_rank(int64_t* local_rank);
/* The same for the number of ranks that the launcher has started on all hosts. */
DdpError* ddpffi_world_size(int64_t* world_size);
/* Gives 1 if the launcher serves a store at `port`, and 0 if rank 0 must. The launcher's port is
 * the MASTER_PORT that the process started with. Since version 3. */
DdpError* ddpffi_launcher_serves_store(int64_t port, int32_t* serves);

/* ---- For test tools. Since version 3. -------------------------------------------------------- */

/* `name` is the call's, such as "all_reduce", and is lent for the call. */
typedef void (*DdpCallHook)(void* user_data, const char* name);
/* Runs `hook` on the calling thread before each collective, send and receive of this process,
 * including those that the library makes for a reducer or a job. A call that the library makes in
 * only some runs of a program is left out. There is one for the process, and a child of fork() has
 * none; NULL removes it. */
DdpError* ddpffi_set_call_hook(DdpCallHook hook, void* user_data, DdpRelease release);

/* Gives a JSON object from which a tool that sees all ranks can find a deadlock. Its parts are not
 * read at one instant, so compare two in a row. It never waits.
 *
 * "threads" lists those that are in a call or wait for one: the pthread_t as "thread", the wait's
 * "timeout_ms", and for the rendezvous of a subgroup its "rendezvous_size", which is otherwise 0.
 *
 * "groups" has for each open group its "id", this process's "rank", all ranks' "pids",
 * "has_failed", the numbers of "calls" and "messages" begun, the collective that is running as
 * "call", "has_pending_calls", the least "message_timeout_ms", and the "call" and "peer" of an
 * "awaited_message". No message is moving if "pending_messages" and "unmatched_messages" have equal
 * sums over the ranks. A group with stock ranks has a null "id" and no "pids". */
DdpError* ddpffi_describe_waits(DdpBytes** json);

/* Brings all running timeouts of this process nearer, as if `elapsed_ms` had passed. A wait notices
 * within a tenth of a second. */
DdpError* ddpffi_advance_timeouts(int64_t elapsed_ms);

/* ---- Bytes ----------------------------------------------------------------------------------- */

/* Borrowed bytes. `data` may be NULL when `size` is 0. */
typedef struct DdpSlice {
  const void* data;
  int64_t size;
} DdpSlice;

/* Lends the contents of owned bytes until Bytes_Free. */
DdpError* Bytes_view(const DdpBytes* bytes, DdpSlice* view);
DdpError* Bytes_Free(DdpBytes* bytes);

/* ---- Tensors --------------------------------------------------------------------------------- */

enum DdpTensorKind {
  DDP_TENSOR_MEMORY = 0, /* `data` points at the first element; the other fields describe it. */
  DDP_TENSOR_ATEN = 1,   /* `data` is an at::Tensor*; the other fields are ignored. */
  DDP_TENSOR_IMPL = 2    /* `data` is a c10::TensorImpl*, which is Python's tensor._cdata. */
};

enum DdpTensorFlag { DDP_TENSOR_READ_ONLY = 1 /* Refused as an output. */ };

/* DLPack's DLDataType as one number: code | bits << 8 | lanes << 16. Any other DLPack type that
 * fills whole bytes can be moved, but not reduced. */
enum DdpDtype {
  DDP_INT8 = 0x10800,
  DDP_INT16 = 0x11000,
  DDP_INT32 = 0x12000,
  DDP_INT64 = 0x14000,
  DDP_UINT8 = 0x10801,
  DDP_UINT16 = 0x11001,
  DDP_UINT32 = 0x12001,
  DDP_UINT64 = 0x14001,
  DDP_FLOAT16 = 0x11002,
  DDP_FLOAT32 = 0x12002,
  DDP_FLOAT64 = 0x14002,
  DDP_BFLOAT16 = 0x11004,
  DDP_COMPLEX32 = 0x12005,
  DDP_COMPLEX64 = 0x14005,
  DDP_COMPLEX128 = 0x18005,
  DDP_BOOL = 0x10806,
  /* A byte of a type that DLPack lacks, such as a record. Add a tag of up to 23 bits for that type,
   * shifted left by 8, so that the ranks compare it. It cannot be reduced. Since version 3. */
  DDP_TAGGED_BYTE = 0xff
};

/* DLPack's DLDeviceType. Zero also means the CPU, and so do its types for pinned memory (3 and 11)
 * and managed memory (13), on which the GPU's work must have ended. */
enum DdpDeviceType { DDP_DEVICE_CPU = 1, DDP_DEVICE_CUDA = 2 };

/* A tensor argument. The descriptor, its shape and its strides are borrowed for the call only.
 * Asynchronous work keeps a torch tensor alive. Plain memory is borrowed until the blocking call
 * returns, with or without an error, or until the work has ended. */
typedef struct DdpTensor {
  int32_t kind;  /* DdpTensorKind */
  int32_t flags; /* DdpTensorFlag bits */
  void* data;
  int32_t dtype;          /* DdpDtype */
  int32_t ndim;           /* 0 to 64; 0 is one element. */
  const int64_t* shape;   /* `ndim` extents. */
  const int64_t* strides; /* In elements, of any sign. NULL means row-major with no gaps. */
  int32_t device_type;    /* DdpDeviceType */
  int32_t device_id;
} DdpTensor;

/* One tensor of ours, described twice. Both descriptors can be passed back as arguments. */
typedef struct DdpTensorView {
  DdpTensor memory; /* DDP_TENSOR_MEMORY */
  DdpTensor aten;   /* DDP_TENSOR_ATEN. In a process without libtorch it is a copy of `memory`. */
} DdpTensorView;

/* Lends a view until OwnedTensor_Free. */
DdpError* OwnedTensor_view(const DdpOwnedTensor* tensor, DdpTensorView* view);
/* The memory goes when no torch tensor shares it any more. */
DdpError* OwnedTensor_Free(DdpOwnedTensor* tensor);

/* Makes the torch tensor `target` share the memory, dtype and shape of the torch tensor `source`,
 * and keep that memory alive. This is for bindings that cannot wrap an at::Tensor*. */
DdpError* ddpffi_alias_tensor(const DdpTensor* target, const DdpTensor* source);

/* ---- Stores ---------------------------------------------------------------------------------- */

/* How ranks find each other. Keys are NUL-terminated; values are any bytes. */
typedef struct DdpStoreOptions {
  int64_t struct_size;
  int64_t timeout_ms; /* For connecting and for calls that wait. Default: 30 minutes. */
  /* The rest is for Store_NewTCP. */
  int64_t world_size;       /* How many stores will connect, the master's included. */
  const char* bind_address; /* Default: loopback if `host` is loopback, else every interface. */
  int32_t is_master;        /* Nonzero starts the server in this process. */
  int32_t wait_for_workers; /* Nonzero makes the master wait until `world_size` have connected. */
} DdpStoreOptions;

/* Connects to the server at host:port, or starts it. A master given port 0 takes a free one. */
DdpError* Store_NewTCP(const char* host, int64_t port, const DdpStoreOptions* options,
                       DdpStore** store);
/* Keeps its values in a file that all ranks can reach. `world_size` stores will open it, and the
 * last of them removes it. A file left by a dead job starts fresh, or is refused if that job was on
 * another host. With a `world_size` of 0, the file and its values always stay. */
DdpError* Store_NewFile(const char* path, int64_t world_size, const DdpStoreOptions* options,
                        DdpStore** store);
/* The store that PG_NewFromURL would use for its rendezvous. `*rank` and `*size` mean what they do
 * there, and receive the values that were found. */
DdpError* Store_NewFromURL(const char* url, int64_t* rank, int64_t* size,
                           const DdpStoreOptions* options, DdpStore** store);
/* Keeps its values in this process, for ranks that are threads. */
DdpError* Store_NewHash(const DdpStoreOptions* options, DdpStore** store);
/* The keys of `parent` that start with `prefix` and a slash. */
DdpError* Store_NewPrefix(const char* prefix, DdpStore* parent, DdpStore** store);
/* The store of the c10d::ProcessGroup that is registered under `group_name`. The same ranks can
 * form a group of ours through a prefix of it. */
DdpError* Store_NewFromTorch(const char* group_name, DdpStore** store);
DdpError* Store_Free(DdpStore* store);

DdpError* Store_set(DdpStore* store, const char* key, const void* value, int64_t size);
/* Waits for the key. */
DdpError* Store_get(DdpStore* store, const char* key, DdpBytes** value);
/* Adds to a counter kept as decimal text, which starts at 0. */
DdpError* Store_add(DdpStore* store, const char* key, int64_t amount, int64_t* total);
/* Stores `desired` if the key holds `expected`, or is missing and `expected` is empty. `current` is
 * what the key holds afterwards, or `expected` if it is still missing. */
DdpError* Store_compare_set(DdpStore* store, const char* key, const void* expected,
                            int64_t expected_size, const void* desired, int64_t desired_size,
                            DdpBytes** current);
DdpError* Store_append(DdpStore* store, const char* key, const void* value, int64_t size);
/* Waits until all keys exist. A timeout of 0 means the store's. */
DdpError* Store_wait(DdpStore* store, const char* const* keys, int64_t count, int64_t timeout_ms);
DdpError* Store_check(DdpStore* store, const char* const* keys, int64_t count, int32_t* all_exist);
DdpError* Store_delete_key(DdpStore* store, const char* key, int32_t* existed);
DdpError* Store_num_keys(DdpStore* store, int64_t* count);
/* Waits for the keys, and fills `values` with `count` handles. */
DdpError* Store_multi_get(DdpStore* store, const char* const* keys, int64_t count,
                          DdpBytes** values);
DdpError* Store_multi_set(DdpStore* store, const char* const* keys, const DdpSlice* values,
                          int64_t count);
DdpError* Store_set_timeout(DdpStore* store, int64_t timeout_ms);
DdpError* Store_timeout(DdpStore* store, int64_t* timeout_ms);
/* The server's port, for a TCP store. */
DdpError* Store_port(DdpStore* store, int64_t* port);

/* ---- Process groups -------------------------------------------------------------------------- */

typedef struct DdpGroupOptions {
  int64_t struct_size;
  int64_t timeout_ms;  /* For the rendezvous and for each call. Default: 30 minutes. */
  const char* backend; /* "auto" (the default), "shm", "gloo" or "nccl", in any letter case. */
  /* Nonzero skips the comparison of each call across ranks, where that costs anything. Gloo may
   * then abort the process on a mismatch. */
  int32_t skip_check;
  /* Nonzero joins the default group of a job whose other ranks run stock torch.distributed with
   * Gloo. There are then no checks, no subgroups, and no ranks in errors. */
  int32_t join_stock;
  int32_t device_type; /* DDP_DEVICE_CUDA binds the group to the GPU `device_id`. */
  int32_t device_id;
  /* Nonzero makes "auto" copy CUDA tensors through CPU memory, as "shm" and "gloo" do. Since
   * version 3. */
  int64_t skip_nccl;
  /* Nonzero lets in the ranks of other jobs, if they set it too. The store must then be for this
   * group alone. Growing and joining still need one job. Since version 3. */
  int64_t skip_job_check;
} DdpGroupOptions;

/* Every rank calls one of these, and it blocks until all have. A store serves one group after
 * another; groups that form at the same time each need a prefix store. A function with a backend in
 * its name ignores the `backend` option. A rank whose options are invalid waits up to two seconds
 * to tell the others.
 */
DdpError* PG_New(DdpStore* store, int64_t rank, int64_t size, const DdpGroupOptions* options,
                 DdpGroup** group);
DdpError* PG_NewGloo(DdpStore* store, int64_t rank, int64_t size, const DdpGroupOptions* options,
                     DdpGroup** group);
DdpError* PG_NewShm(DdpStore* store, int64_t rank, int64_t size, const DdpGroupOptions* options,
                    DdpGroup** group);
DdpError* PG_NewNCCL(DdpStore* store, int64_t rank, int64_t size, const DdpGroupOptions* options,
                     DdpGroup** group);
/* Reads RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, which `ddpffi run` and torchrun set. Rank 0
 * starts the store's server there, unless the launcher does. Without the first two, it reads their
 * counterparts from mpirun (OMPI_COMM_WORLD_*, PMI_*) or Slurm (SLURM_PROCID, SLURM_NTASKS). */
DdpError* PG_NewFromEnv(const DdpGroupOptions* options, DdpGroup** group);
/* `url` is "env://", "tcp://host:port" (rank 0 starts the server) or "file:///path". A rank or size
 * of -1 is read from the URL's query (?rank=0&world_size=2), or else from the environment. */
DdpError* PG_NewFromURL(const char* url, int64_t rank, int64_t size, const DdpGroupOptions* options,
                        DdpGroup** group);

/* Every rank of `parent` calls. Ranks with one `color` form a group, ordered by `key` and then by
 * their rank in `parent`; a negative color gives NULL. A zero timeout or backend is the parent's.
 * The wait for the other ranks to call is under the parent's timeout. */
DdpError* PG_NewSplit(DdpGroup* parent, int64_t color, int64_t key, const DdpGroupOptions* options,
                      DdpGroup** group);
/* Every rank of `parent` calls with the same `ranks`, which form a group in that order. The others
 * get NULL. */
DdpError* PG_NewSubgroup(DdpGroup* parent, const int64_t* ranks, int64_t count,
                         const DdpGroupOptions* options, DdpGroup** group);

/* Every surviving rank of `parent` calls this once, and all get a group of those ranks in their old
 * order, with the parent's options. It needs no store. The parent fails, if it has not yet, and is
 * still to be freed. A rank that is silent for `timeout_ms` (0: the parent's timeout and 2 s) is
 * left out, and gets DDP_ERROR_ABORTED if it calls later. The rest must be a majority of the ranks
 * that are not known to have exited, or they get DDP_ERROR_PEER_LOST. An exit is known if the rank
 * closed the group, or if a rank of its host or `ddpffi run` saw it. If a rank is lost as the call
 * ends, the new group has failed already: shrink that. */
DdpError* PG_NewShrunk(DdpGroup* parent, int64_t timeout_ms, DdpGroup** group);
/* A collective that admits the processes that wait in PG_NewJoined on `store`. It gives NULL if
 * there are none, or if they could not be linked to. Otherwise it gives a group to use from now on,
 * in which they follow the parent's ranks. If one of the parent's ranks is lost meanwhile, it gives
 * what PG_NewShrunk would. */
DdpError* PG_NewGrown(DdpGroup* parent, DdpStore* store, DdpGroup** group);
/* Waits, for at most the options' timeout, until a group admits this process. DDP_ERROR_MISMATCH
 * says that the group has another backend, skip_check, TORCHELASTIC_RUN_ID or release, and
 * DDP_ERROR_ABORTED that it has tried to admit this process and could not. */
DdpError* PG_NewJoined(DdpStore* store, const DdpGroupOptions* options, DdpGroup** group);
/* The ranks of the parent that a shrunk group lacks, ascending. Lent until PG_Free. */
DdpError* PG_lost_ranks(DdpGroup* group, const int64_t** ranks, int64_t* count);
/* Nonzero if the group has failed, or this rank has heard that a peer died or failed. */
DdpError* PG_has_failed(DdpGroup* group, int32_t* has_failed);

/* Lets pending collectives and sends finish, within the group's timeout. Receives that no message
 * has come for, and other threads' blocking calls, get a second and are then aborted. No work of
 * this handle's touches its memory afterwards, even if a reducer still uses the group.
 *
 * The handle is always freed. The error, if there is one, is an interrupt or that of work whose
 * failure the program has not been told of. Peers need not call it together. It waits for the
 * callbacks of the group's work, but leaves one that takes over a second, and those after it, to
 * run later. */
DdpError* PG_Free(DdpGroup* group);
/* PG_Free for a program that is handling an error: all pending work gets only a second. Since
 * version 3, as is the next. */
DdpError* PG_FreeAfterError(DdpGroup* group);
/* PG_Free for a caller that cannot pass an error on. Lost work gives DDP_WARNING_LOST_WORK. */
DdpError* PG_FreeInFinalizer(DdpGroup* group);
/* Ends blocked and pending calls with DDP_ERROR_ABORTED, here and on the peers. */
DdpError* PG_abort(DdpGroup* group);

DdpError* PG_rank(DdpGroup* group, int64_t* rank);
DdpError* PG_size(DdpGroup* group, int64_t* size);
/* This rank's number among the group's ranks on its host, and their count. A host is the ranks that
 * can share memory. Unsupported beside stock ranks. */
DdpError* PG_local_rank(DdpGroup* group, int64_t* rank);
DdpError* PG_local_size(DdpGroup* group, int64_t* size);
/* "shm", "gloo" or "nccl", as text that lasts as long as the process. */
DdpError* PG_backend(DdpGroup* group, const char** backend);
/* A number that is the same on all ranks of the group, and almost surely on no other group. It can
 * name a prefix in a store that other groups use too. Unsupported beside stock ranks. Since version
 * 3. */
DdpError* PG_id(DdpGroup* group, int64_t* id);
/* The number that `rank` has in the group that the first split started from. */
DdpError* PG_global_rank(DdpGroup* group, int64_t rank, int64_t* global_rank);
/* What this rank has done in the group, as a JSON object to which later versions may add fields:
 * "calls" (collectives begun), "messages" (sends and receives), "bytes" (of their tensors),
 * "seconds_waited", and "history": the last 32 collectives, oldest first, each with a "number",
 * "name", "bytes" and "description". "kinds" has an object for each name of a call, with the
 * "calls", "bytes", "seconds_queued", "seconds_waiting" and "seconds_moving" of those that have
 * ended. It never waits, and works on a failed group too. */
DdpError* PG_stats(DdpGroup* group, DdpBytes** json);

/* Every rank calls with the same dtype and shape, and gets an uninitialised CPU tensor of its own.
 * On "shm" its peers can reach it, so reducing it needs no copy. It outlives the group. */
DdpError* PG_empty(DdpGroup* group, int32_t dtype, const int64_t* shape, int32_t ndim,
                   DdpOwnedTensor** tensor);

/* ---- Collectives ----------------------------------------------------------------------------- */

/* Every rank calls each collective. With `work` NULL the call blocks; otherwise it returns at once
 * and hands back work to wait for and free. A call writes its outputs' elements and nothing else.
 * A rank may exit as soon as its call has ended, whether or not its peers' calls have.
 *
 * Work progresses without a wait. The call that starts it reports only invalid arguments and a
 * group that has failed; a mismatch, like all that happens later, comes from the wait. If failed
 * work is freed without a wait or a callback, the group's next call is refused with its error.
 *
 * For torch's autograd, an output has been changed in place by an operation with no derivative, so
 * a backward that would need its old values or pass through it fails.
 *
 * A call that this rank refuses as invalid still takes its place in the group's order, so that the
 * peers' matching call fails with DDP_ERROR_MISMATCH. After a timeout, a lost peer, an interrupt or
 * an abort, the outputs hold unspecified values and every later call on the group fails at once. */

/* Integers wrap around. Half types accumulate in float32, except in NCCL. For bool, SUM and MAX are
 * "or", and PRODUCT and MIN are "and". Every rank gets the same bits. */
enum DdpReduceOp {
  DDP_SUM = 0,
  DDP_AVG = 1, /* For integers, the exact mean rounded toward zero. */
  DDP_PRODUCT = 2,
  DDP_MIN = 3, /* NaN if any value is NaN, as for DDP_MAX. */
  DDP_MAX = 4,
  DDP_BAND = 5,
  DDP_BOR = 6,
  DDP_BXOR = 7,
  DDP_PREMUL_SUM = 8 /* The sum of each rank's values times that rank's `premul_factor`. */
};

enum DdpRank { DDP_ANY_SOURCE = -1 };

typedef struct DdpCallOptions {
  int64_t struct_size;
  int64_t timeout_ms;   /* For work, counted from when it starts to run. Default: the group's. */
  double premul_factor; /* DDP_PREMUL_SUM needs options for this, and takes even 0 as it is. */
  int64_t root_tensor;  /* For PG_broadcast: which of the root's replicas to send. */
  void* stream;         /* The cudaStream_t that a call comes after. Default: torch's current. */
} DdpCallOptions;

/* In place. `tensors` are local replicas of one dtype and shape, usually just one: all replicas of
 * all ranks are reduced, and each receives the result. One sparse COO tensor works too. */
DdpError* PG_allreduce(DdpGroup* group, const DdpTensor* tensors, int64_t count, int32_t op,
                       const DdpCallOptions* options, DdpWork** work);
/* In place. Reduces each tensor with its counterparts on the other ranks, in one call. */
DdpError* PG_allreduce_coalesced(DdpGroup* group, const DdpTensor* tensors, int64_t count,
                                 int32_t op, const DdpCallOptions* options, DdpWork** work);
/* In place. Copies one of the root's replicas to all replicas of all ranks. */
DdpError* PG_broadcast(DdpGroup* group, const DdpTensor* tensors, int64_t count, int64_t root,
                       const DdpCallOptions* options, DdpWork** work);
/* In place. Broadcasts tensors of any dtypes, packing small ones into at most `buffer_size` bytes
 * (0 for 4 MiB). */
DdpError* PG_broadcast_coalesced(DdpGroup* group, const DdpTensor* tensors, int64_t count,
                                 int64_t buffer_size, int64_t root, const DdpCallOptions* options,
                                 DdpWork** work);
/* In place on the root. The other ranks' tensors are only read. */
DdpError* PG_reduce(DdpGroup* group, const DdpTensor* tensor, int64_t root, int32_t op,
                    const DdpCallOptions* options, DdpWork** work);
/* outputs[r] receives rank r's input and has its shape, which may differ between ranks. */
DdpError* PG_allgather(DdpGroup* group, const DdpTensor* outputs, int64_t count,
                       const DdpTensor* input, const DdpCallOptions* options, DdpWork** work);
/* `output` receives all inputs in rank order, so it has `size` times as many elements. */
DdpError* PG_allgather_into_tensor(DdpGroup* group, const DdpTensor* output, const DdpTensor* input,
                                   const DdpCallOptions* options, DdpWork** work);
/* As PG_allgather, to the root alone. The others pass NULL and 0 for the outputs. */
DdpError* PG_gather(DdpGroup* group, const DdpTensor* outputs, int64_t count,
                    const DdpTensor* input, int64_t root, const DdpCallOptions* options,
                    DdpWork** work);
/* Rank r's output receives the root's inputs[r]. The others pass NULL and 0 for those. */
DdpError* PG_scatter(DdpGroup* group, const DdpTensor* output, const DdpTensor* inputs,
                     int64_t count, int64_t root, const DdpCallOptions* options, DdpWork** work);
/* Rank r's output receives the reduction of every rank's inputs[r]. */
DdpError* PG_reduce_scatter(DdpGroup* group, const DdpTensor* output, const DdpTensor* inputs,
                            int64_t count, int32_t op, const DdpCallOptions* options,
                            DdpWork** work);
/* As PG_reduce_scatter, with the inputs as `size` equal parts of one tensor. */
DdpError* PG_reduce_scatter_tensor(DdpGroup* group, const DdpTensor* output, const DdpTensor* input,
                                   int32_t op, const DdpCallOptions* options, DdpWork** work);
/* Rank r's inputs[s] goes to rank s's outputs[r], which has its shape. */
DdpError* PG_alltoall(DdpGroup* group, const DdpTensor* outputs, int64_t output_count,
                      const DdpTensor* inputs, int64_t input_count, const DdpCallOptions* options,
                      DdpWork** work);
/* As PG_alltoall, on tensors cut along their first dimension. Splits give the rows for each rank;
 * a count of 0 means equal parts. */
DdpError* PG_alltoall_single(DdpGroup* group, const DdpTensor* output, const DdpTensor* input,
                             const int64_t* output_splits, int64_t output_split_count,
                             const int64_t* input_splits, int64_t input_split_count,
                             const DdpCallOptions* options, DdpWork** work);
/* With the auto or nccl backend it also waits for the current streams of the GPUs in use. */
DdpError* PG_barrier(DdpGroup* group, const DdpCallOptions* options, DdpWork** work);
/* Takes the place of a collective whose arguments the binding itself could not convert, so that the
 * peers get DDP_ERROR_MISMATCH with `reason` and do not wait. Does not block. */
DdpError* PG_refuse(DdpGroup* group, const char* reason);

/* Only the two ranks call. A send ends once it has been received. Messages of one sender and tag
 * (0 to 2^31 - 1) arrive in order, independently of collectives. If dtype or element count differ,
 * the message is dropped and both ranks get DDP_ERROR_MISMATCH. */
DdpError* PG_send(DdpGroup* group, const DdpTensor* tensor, int64_t destination, int64_t tag,
                  const DdpCallOptions* options, DdpWork** work);
/* `source` may be DDP_ANY_SOURCE. A blocking call writes the sender to `sender` unless that is
 * NULL; for work, ask Work_source_rank. */
DdpError* PG_recv(DdpGroup* group, const DdpTensor* tensor, int64_t source, int64_t tag,
                  const DdpCallOptions* options, int64_t* sender, DdpWork** work);
/* A refused send or receive with a valid rank and tag still takes its place among the messages, and
 * its counterpart fails with DDP_ERROR_MISMATCH. These two are PG_refuse for messages. */
DdpError* PG_refuse_send(DdpGroup* group, int64_t destination, int64_t tag, const char* reason);
DdpError* PG_refuse_recv(DdpGroup* group, int64_t source, int64_t tag, const char* reason);

/* ---- Values whose lengths the others do not know --------------------------------------------- */

/* These block, and otherwise follow the rules of the collectives and messages that
 * they are named after. Each result is a handle to free. Beside stock ranks, they exchange what
 * torch.distributed's calls on objects do. */

/* results[r] receives rank r's value. `count` is the group's size. */
DdpError* PG_allgather_bytes(DdpGroup* group, const DdpSlice* value, int64_t count,
                             const DdpCallOptions* options, DdpBytes** results);
/* The same, on the root alone. The others pass 0 and NULL for `count` and `results`. */
DdpError* PG_gather_bytes(DdpGroup* group, const DdpSlice* value, int64_t count, int64_t root,
                          const DdpCallOptions* options, DdpBytes** results);
/* results[i] receives the root's values[i]; all ranks pass one `count`. The others' `values` are
 * ignored, and the root's `results` may be NULL. */
DdpError* PG_broadcast_bytes(DdpGroup* group, const DdpSlice* values, int64_t count, int64_t root,
                             const DdpCallOptions* options, DdpBytes** results);
/* Rank r's result receives the root's values[r]. The others pass NULL and 0 for those. */
DdpError* PG_scatter_bytes(DdpGroup* group, const DdpSlice* values, int64_t count, int64_t root,
                           const DdpCallOptions* options, DdpBytes** result);
/* The values are one message, which only PG_recv_bytes with the same `count` fits. Threads may
 * share a tag, except beside stock ranks. */
DdpError* PG_send_bytes(DdpGroup* group, const DdpSlice* values, int64_t count, int64_t destination,
                        int64_t tag, const DdpCallOptions* options);
DdpError* PG_recv_bytes(DdpGroup* group, int64_t count, int64_t source, int64_t tag,
                        const DdpCallOptions* options, int64_t* sender, DdpBytes** results);

/* ---- Work ------------------------------------------------------------------------------------ */

/* Waits for the work to end and returns its error, as often as it is asked. A timeout of 0 sets no
 * limit beyond the call's own. If this wait times out or is interrupted, the work stays pending. */
DdpError* Work_wait(DdpWork* work, int64_t timeout_ms);
/* As Work_wait, but a wait that runs out is no error: it sets `completed` to 0, and work that has
 * ended well sets it to 1. A timeout of 0 does not wait. */
DdpError* Work_wait_for(DdpWork* work, int64_t timeout_ms, int32_t* completed);
/* As Work_wait_for with a timeout of 0, but if the peers have arrived, it first runs the work on
 * this thread as Work_wait would. That saves waking a thread, but it blocks if a peer stalls in the
 * middle of the call. Since version 3. */
DdpError* Work_progress(DdpWork* work, int32_t* completed);
/* Whether the work has ended, well or badly. Does not block. */
DdpError* Work_is_completed(DdpWork* work, int32_t* completed);
/* The sender, once a receive has ended well. */
DdpError* Work_source_rank(DdpWork* work, int64_t* rank);

/* `error` is NULL on success, and lent for the call. */
typedef void (*DdpWorkCallback)(void* user_data, const DdpError* error);
/* Runs `callback` once the work has ended: on this thread if it already has, else on a thread of
 * the group's that runs such callbacks in order. Collectives that it starts on the group end before
 * they return. */
DdpError* Work_on_completion(DdpWork* work, DdpWorkCallback callback, void* user_data,
                             DdpRelease release);
/* Pending work goes on, and still borrows its plain memory. */
DdpError* Work_Free(DdpWork* work);
/* The same, and `release` runs once the work has ended, so that it can let that memory go. Since
 * version 3. */
DdpError* Work_FreeAndRelease(DdpWork* work, void* user_data, DdpRelease release);

/* The next three are for event loops, and none of them blocks.
 *
 * The end of a pipe that is readable while work given to PG_watch_work has ended and has not been
 * collected. It is the group's until PG_Free: give a loop that closes what it watches a dup(). A
 * loop may also read from it, if it then collects until nothing is left. */
DdpError* PG_completion_fd(DdpGroup* group, int32_t* fd);
/* Has `work` reported once through the group's descriptor, when it has ended, well or badly. */
DdpError* PG_watch_work(DdpGroup* group, DdpWork* work);
/* The handle of the next watched work that has ended, as it was given, or NULL if there is none. */
DdpError* PG_collect_work(DdpGroup* group, DdpWork** ended);

/* ---- Sharing out a data set ------------------------------------------------------------------ */

/* An epoch visits the samples 0 to `sample_count` - 1 in one order, which is dealt to the ranks
 * round-robin. The order is that of torch's DistributedSampler. These calls send nothing. But the
 * next collective of a group that has `size` ranks compares the calls of ddpffi_shard_indices that
 * its ranks have made, and gives DDP_ERROR_MISMATCH if their shares overlap. */

/* What happens when the ranks cannot all have as many samples. */
enum DdpShardTail {
  DDP_TAIL_PAD = 0,   /* The epoch's first samples are repeated. */
  DDP_TAIL_DROP = 1,  /* The last are left out. */
  DDP_TAIL_UNEVEN = 2 /* Each is taken once, and some ranks have one more: see DDP_join. */
};

typedef struct DdpShardOptions {
  int64_t struct_size;
  int64_t seed; /* The order depends on the low 32 bits of seed + epoch. */
  int64_t epoch;
  /* How many samples all ranks together have already taken in this epoch. Only the rest is dealt,
   * so an epoch can go on with another number of ranks. */
  int64_t start;
  int32_t skip_shuffle; /* Nonzero keeps the samples in ascending order. */
  int32_t tail;         /* DdpShardTail */
} DdpShardOptions;

/* How many samples rank `rank` of `size` gets. A data set has at most 2^40. */
DdpError* ddpffi_shard_length(int64_t sample_count, int64_t rank, int64_t size,
                              const DdpShardOptions* options, int64_t* length);
/* Fills `indices` with those samples. `length` must be their number. */
DdpError* ddpffi_shard_indices(int64_t sample_count, int64_t rank, int64_t size,
                               const DdpShardOptions* options, int64_t length, int64_t* indices);

/* ---- Data-parallel training ------------------------------------------------------------------ */

/* `tensor` is a torch tensor, which may stand under several names. It may instead be plain
 * CPU memory, which is borrowed until its name is bound again or the reducer is freed. */
typedef struct DdpNamedTensor {
  const char* name;
  DdpTensor tensor;
} DdpNamedTensor;

/* For the `flags` of a buffer that each rank may resize or drop on its own. It is broadcast only
 * while all ranks have it with one dtype and shape. */
enum DdpBufferFlag { DDP_BUFFER_IS_CACHE = 0x100 };

/* Each sync compares a few elements of every parameter across the ranks, and all elements of one
 * that DDP_rebind has just given. This is what all ranks do if they differ beyond rounding. */
enum DdpOnDivergence {
  DDP_DIVERGENCE_DEFAULT = 0, /* RAISE, but IGNORE under the no-op hook. */
  DDP_DIVERGENCE_WARN = 1,    /* One DDP_WARNING_DIVERGENCE. */
  DDP_DIVERGENCE_RAISE = 2,   /* DDP_ERROR_MISMATCH, with the gradients still local. */
  DDP_DIVERGENCE_IGNORE = 3
};

/* Told of a failure inside backward, on the thread that runs it; `error` is lent for the call.
 * Returns nonzero if the runtime will report it. Otherwise backward throws a C++ exception.
 * Compiled autograd cannot throw at its end, so there the gradients are removed, and the next
 * backward, the group's next call or PG_Free gives the error. */
typedef int32_t (*DdpFailureCallback)(void* user_data, const DdpError* error);

typedef struct DdpReducerOptions {
  int64_t struct_size;
  int64_t bucket_cap_bytes;      /* Default: 25 MiB. A large parameter gets a bucket to itself. */
  int32_t skip_buffer_broadcast; /* Nonzero leaves buffers alone after construction. */
  int32_t skip_init_broadcast;   /* Nonzero trusts that all ranks start with the same values. */
  DdpFailureCallback on_failure;
  void* user_data;
  DdpRelease release;
  int32_t on_divergence; /* DdpOnDivergence */
  /* Nonzero makes DDP_New send nothing, so that a rank may call it alone. The first sync compares
   * the models instead, and no starting values are broadcast. */
  int32_t meet_at_first_sync;
  /* Nonzero says that the runtime never fails to call DDP_rebind, which saves a check in every
   * backward. Since version 3. */
  int64_t skip_rebind_check;
  /* Nonzero saves the second copy of the gradients that overlapping with backward needs. A
   * parameter then has no gradient from the start of its bucket until the sync ends, and gets none
   * back if backward or the sync fails. For torch tensors only. Since version 3. */
  int64_t gradient_as_bucket_view;
} DdpReducerOptions;

/* Every rank calls. Compares the models, broadcasts rank 0's values, and hooks the parameters. From
 * then on each backward that reaches one ends by averaging the gradients and broadcasting the
 * buffers, as a collective of `group`. Forward never communicates. An older reducer of any of these
 * torch tensors is closed if its group has failed or been freed. */
DdpError* DDP_New(DdpGroup* group, const DdpNamedTensor* parameters, int64_t parameter_count,
                  const DdpNamedTensor* buffers, int64_t buffer_count,
                  const DdpReducerOptions* options, DdpReducer** reducer);
/* Removes the hooks. The model and its gradients stay usable. */
DdpError* DDP_Free(DdpReducer* reducer);
/* Replaces or adds the named tensors, and forgets names whose `data` is NULL. Sends nothing. A
 * runtime must call it when it replaces a parameter. Otherwise backward fails with
 * DDP_ERROR_INVALID_ARGUMENT, as soon as only the reducer holds the old torch tensor. */
DdpError* DDP_rebind(DdpReducer* reducer, const DdpNamedTensor* parameters, int64_t parameter_count,
                     const DdpNamedTensor* buffers, int64_t buffer_count);
/* While disabled, backward only accumulates. The next sync averages the total. */
DdpError* DDP_set_sync_enabled(DdpReducer* reducer, int32_t enabled);
/* Makes the following syncs compute a weighted mean, in which this rank's gradients have `weight`.
 * That is 1 at first, and may be its number of samples. With 0, its gradients and buffers are left
 * out, even if they are not finite. If all ranks have 0, no gradient is averaged. Since version 3.
 */
DdpError* DDP_set_weight(DdpReducer* reducer, double weight);
/* Does now what the end of backward does. A rank whose backward reached no parameter must call it,
 * since the others wait for it. */
DdpError* DDP_sync(DdpReducer* reducer);
/* Every rank calls when it runs out of input. It adds zeros to the others' syncs until all have
 * joined, and then takes the parameters and buffers of the last to join. The mean is over all
 * ranks, or with `divide_by_active` (the same everywhere) over those still training. */
DdpError* DDP_join(DdpReducer* reducer, int32_t divide_by_active);
/* Adds zeros to one sync as DDP_join does, but receives the mean, for a rank that has other calls
 * to make between the syncs. DDP_join still ends it all. */
DdpError* DDP_join_step(DdpReducer* reducer, int32_t divide_by_active);
/* After DDP_join: the rank whose parameters all have taken, or -1 if all ranks had synced equally
 * often. The ranks that finished early have missed steps, so copy the optimizer's state from that
 * rank. Since version 3, as is the next. */
DdpError* DDP_last_to_join(DdpReducer* reducer, int64_t* rank);
/* A sync does not overwrite a buffer that an autograd graph has saved. It keeps rank 0's values
 * until a later sync finds the graph gone, for 32 syncs at most. This writes them now, as suits the
 * start of a forward. It sends nothing. A graph that needed other values can then not be used. */
DdpError* DDP_update_buffers(DdpReducer* reducer);
/* Moves to `group`, which may have another size, whatever state the old group is in. Every rank of
 * `group` calls this or DDP_New: it compares and broadcasts as that does, with the options given
 * then. Hooks stay. After a mismatch the reducer is still on its old group. */
DdpError* DDP_set_group(DdpReducer* reducer, DdpGroup* group);
/* How often a gradient has arrived, with syncing enabled or not. If a backward leaves it unchanged,
 * it reached none of the tensors that the reducer knows: see DDP_rebind. */
DdpError* DDP_gradient_count(DdpReducer* reducer, int64_t* count);

/* Runs before each sync of a rank that has not joined, and may call DDP_rebind. If it returns an
 * error, the sync fails with that and sends nothing; PG_refuse would tell the peers. */
typedef DdpError* (*DdpPresyncHook)(void* user_data);
/* In place of any earlier one; NULL removes it. */
DdpError* DDP_register_presync_hook(DdpReducer* reducer, DdpPresyncHook hook, void* user_data,
                                    DdpRelease release);

/* These three are for parameters in plain memory, whose backward is the runtime's own. It marks
 * each gradient as it is finished, and then calls DDP_sync, which leaves the means in their place.
 * One that is not marked counts as zeros, and is left alone if no rank marked it. */

/* Gives the memory of a parameter's gradient. Every parameter needs this before it is marked or
 * synced. The memory has the parameter's dtype and shape. It is borrowed for as long as the
 * parameter's memory, or until this is called again, but it is touched only during calls. The
 * gradient starts unmarked. */
DdpError* DDP_set_gradient(DdpReducer* reducer, const char* name, const DdpTensor* gradient);
/* Does not block, but may start to send a copy, which the sync sends again if the gradient has
 * changed. The mark lasts until a sync succeeds. Marks made while syncing is disabled send nothing.
 */
DdpError* DDP_mark_ready(DdpReducer* reducer, const char* name);
/* Whether it is marked, or the last sync wrote to it. */
DdpError* DDP_has_gradient(DdpReducer* reducer, const char* name, int32_t* has_gradient);

enum DdpBuiltinHook {
  DDP_HOOK_ALLREDUCE = 0,
  DDP_HOOK_FP16_COMPRESS = 1,
  DDP_HOOK_BF16_COMPRESS = 2,
  DDP_HOOK_NOOP = 3,
  /* These two send 8 or 4 bits of each gradient between hosts, and add the rounding errors to the
   * next sync's gradients. Within a host they average exactly. They are for CPU memory. Since
   * version 3. */
  DDP_HOOK_INT8_COMPRESS = 4,
  DDP_HOOK_INT4_COMPRESS = 5
};
/* Chooses how buckets are reduced, in place of any earlier hook. All ranks choose alike. */
DdpError* DDP_register_builtin_comm_hook(DdpReducer* reducer, int32_t hook);

/* Called for each bucket of local, undivided gradients, in the same order on every rank. What the
 * bucket's buffer holds afterwards becomes the gradients. The hook may store work in `pending`
 * (which starts NULL): the reducer waits for it and frees it, as it frees a returned error. */
typedef DdpError* (*DdpCommHook)(void* user_data, DdpGradBucket* bucket, DdpWork** pending);
DdpError* DDP_register_comm_hook(DdpReducer* reducer, DdpCommHook hook, void* user_data,
                                 DdpRelease release);

/* A bucket and its views are lent until the hook has returned and its pending work has ended. Its
 * index stays the same from step to step; a bucket that no rank has a gradient for is skipped. */
DdpError* GradBucket_index(DdpGradBucket* bucket, int64_t* index);
DdpError* GradBucket_is_last(DdpGradBucket* bucket, int32_t* is_last);
/* All the bucket's gradients, end to end, in one dimension. */
DdpError* GradBucket_buffer(DdpGradBucket* bucket, DdpTensorView* buffer);
/* Gives the buffer the values and the dtype of a tensor with as many elements. With another dtype
 * it is other memory, so ask for it again; the reducer converts it back after the hook. */
DdpError* GradBucket_set_buffer(DdpGradBucket* bucket, const DdpTensor* result);
DdpError* GradBucket_parameter_count(DdpGradBucket* bucket, int64_t* count);
DdpError* GradBucket_parameter(DdpGradBucket* bucket, int64_t index, const char** name,
                               DdpTensorView* parameter);
/* The part of the buffer that belongs to a parameter, in its shape. */
DdpError* GradBucket_gradient(DdpGradBucket* bucket, int64_t index, DdpTensorView* gradient);

/* ---- Elastic jobs ---------------------------------------------------------------------------- */

/* A job takes steps, each of which changes its state, and goes on when ranks are lost or join. A
 * step is applied whole or not at all. One thread at a time may use a job, and its callbacks run on
 * that thread, inside its calls. All of this section is new in version 3. */

/* For the `flags` of a tensor in a job's state. Without them, all ranks have the same values. With
 * DDP_TENSOR_READ_ONLY, other values always come in new memory. */
enum DdpStateFlag {
  /* The job compares these values now and then. If they differ, each rank keeps its own, and a
   * checkpoint holds them by rank. A rank that is new to the job keeps its initial values if they
   * are integers, and copies a member's if they are floating-point numbers. */
  DDP_STATE_MAY_DIFFER = 0x200,
  /* The same, and a rank also keeps values that differ from the first rank's when it starts, as
   * those of a random generator with its own seed do. */
  DDP_STATE_MAY_START_DIFFERENT = 0x400
};

/* `state` is lent for the call. The job frees a returned error. */
typedef DdpError* (*DdpStateCallback)(void* user_data, DdpJobState* state);
/* `group` is the callback's to free, even if it fails. It may make collective calls on the group,
 * such as DDP_set_group, and return their errors. */
typedef DdpError* (*DdpGroupCallback)(void* user_data, DdpGroup* group);

typedef struct DdpJobOptions {
  int64_t struct_size;
  const DdpGroupOptions* group;
  /* With no store, the launcher's variables give the store, the rank and the size, and the process
   * joins a running job if DDPFFI_JOIN is 1. With a store, it joins if `size` is 0. */
  DdpStore* store;
  int64_t rank;
  int64_t size;
  int64_t step;     /* The step that the state is at. A later checkpoint takes its place. */
  int64_t min_size; /* With fewer ranks, the job waits for newcomers, up to the group's timeout. */
  const char* checkpoint;   /* A folder to save the state in, and to resume from. */
  int64_t checkpoint_every; /* In steps. Default: 1000. */
  const char* settings;     /* Lines that must be equal on all ranks. */
  /* Nonzero promises to call Job_mark_changed. Otherwise the job copies the state before each step,
   * so that it can undo the step. */
  int64_t reports_changes;
  /* These two are for state that is not a fixed list of tensors. `save` lists it with JobState_add.
   * `load` gets the whole state that is to take its place: a peer's, a checkpoint's, or the copy
   * that undoes a step. Values have been written over the tensors that `save` has just listed where
   * name, dtype and shape are the same, and are in new CPU memory otherwise. */
  DdpStateCallback save;
  DdpStateCallback load;
  /* Runs for each new group, first inside Job_New, once its ranks have the same state. So a reducer
   * needs `skip_init_broadcast`. */
  DdpGroupCallback on_group;
  void* user_data; /* It must last until Job_Free. */
} DdpJobOptions;

/* Forms or joins a job, whose state is `tensors` and whatever `save` adds. Plain memory is borrowed
 * until Job_Free. It returns once this rank has the job's state: that of the newest checkpoint, or
 * else of the first rank with the greatest `step`. A rank whose state or options do not fit the
 * job's gets DDP_ERROR_MISMATCH, and the others go on. */
DdpError* Job_New(const DdpNamedTensor* tensors, int64_t count, const DdpJobOptions* options,
                  DdpJob** job);
/* Leaves the job. Any other ranks go on. */
DdpError* Job_Free(DdpJob* job);
/* The present group. It is lent until one of the next four calls replaces it: do not free it. */
DdpError* Job_group(DdpJob* job, DdpGroup** group);

/* Every rank may call this before Job_begin_step, to know the step's group sooner. It admits the
 * newcomers that are waiting, and waits for `min_size` ranks. A newcomer's Job_New returns then. */
DdpError* Job_admit(DdpJob* job);
/* Every rank calls these two around each step. The first does what Job_admit has not, so ask for
 * the group after it. */
DdpError* Job_begin_step(DdpJob* job);
/* `failure` is NULL if the step has succeeded, and else the error that ended it, which this call
 * takes over. A step that succeeded is counted, and a checkpoint is saved if one is due. If a rank
 * was lost, the others regroup, and all take the state of a rank that finished the step or go back
 * to before it. The fourth loss in a row that costs no rank is returned. So is any other failure,
 * with the step undone; if there is no copy for that, all later steps fail. */
DdpError* Job_end_step(DdpJob* job, DdpError* failure);

/* It may set `*result`, which starts empty, to bytes that last until Job_on_one_rank returns. */
typedef DdpError* (*DdpJobFunction)(void* user_data, DdpSlice* result);
/* Every rank calls. One runs `function`, for however long, and all get its result or its error. If
 * that rank is lost, another runs it again. A newcomer gets an empty result until it has begun a
 * step, and its own function is not run while the others are there. `result` may be NULL. */
DdpError* Job_on_one_rank(DdpJob* job, DdpJobFunction function, void* user_data, DdpBytes** result);

/* How many steps are finished. */
DdpError* Job_step(DdpJob* job, int64_t* step);
/* With `reports_changes`, call this before a step first changes the state. The job copies the state
 * before each step only once it has seen a collective or a message follow such a change. A loss in
 * the very first such step takes it back to an older copy, which it keeps of a state of up to 64
 * MiB, or to the checkpoint. With neither, the job fails. */
DdpError* Job_mark_changed(DdpJob* job);
/* Makes the job save as the step ends, if it has a folder for that. That Job_end_step then gives
 * this rank DDP_ERROR_INTERRUPTED, and it must free the job. The others go on. Any thread may call,
 * but no signal handler. */
DdpError* Job_request_stop(DdpJob* job);

/* These two are for `save`. Plain memory is borrowed until `save` runs again, or the job's call
 * returns. Names must be unique, and may not start with #. */
DdpError* JobState_add(DdpJobState* state, const DdpNamedTensor* tensors, int64_t count);
/* Adds lines that must be the same wherever this state is loaded, such as the shapes of a model. */
DdpError* JobState_describe(DdpJobState* state, const char* lines);
/* These two are for `load`. The name and the view are lent until it returns. */
DdpError* JobState_count(DdpJobState* state, int64_t* count);
DdpError* JobState_get(DdpJobState* state, int64_t index, const char** name, DdpTensorView* tensor);

/* ---- CUDA ------------------------------------------------------------------------------------ */

/* These load the torch plug-in. They give 0 with no plug-in or one built for the CPU, and without a
 * driver or a GPU. */
DdpError* cuda_is_available(int32_t* available);
DdpError* cuda_device_count(int64_t* count);
/* Sets this thread's device. Both give DDP_ERROR_UNSUPPORTED when CUDA is not available. */
DdpError* cuda_set_device(int64_t device_id);
DdpError* cuda_empty_cache(void);

/* ---- A backend for stock torch.distributed --------------------------------------------------- */

/* Gives the c10d::ProcessGroup registered under `group_name` a CPU backend that is a ddpffi group,
 * with that process group's store, rank and size. Every rank calls. */
DdpError* ddpffi_attach_torch_backend(const char* group_name, const DdpGroupOptions* options);
/* The same, with each member's rank in the whole job for torch's tools to show. A `count` of 0
 * means that the group is the whole job. */
DdpError* ddpffi_attach_torch_subgroup(const char* group_name, const int64_t* ranks, int64_t count,
                                       const DdpGroupOptions* options);
/* The same, but the backend is `group` itself, which stays open until both have let it go. A call
 * made on it directly first waits for the backend's pending ones. No other rank need call. */
DdpError* PG_attach_to_torch(DdpGroup* group, const char* group_name);
/* The same as ddpffi_prepare_exit with a status of 0, but lost work is not its error. */
DdpError* ddpffi_drain_torch_backends(void);

#ifdef __cplusplus
}
#endif

#endif /* DDPFFI_H */
