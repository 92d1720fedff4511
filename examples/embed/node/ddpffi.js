// Collectives on arrays of floats, as promises. No call blocks the event loop, and none needs a
// callback from C. DDPFFI_LIBRARY gives the library's path, if the loader needs it.
"use strict";
const net = require("node:net");
const { promisify } = require("node:util");
const koffi = require("koffi");

const FLOAT32 = 0x12002;
const OPS = { sum: 0, avg: 1 };

koffi.struct("DdpTensor", {
  kind: "int32_t", flags: "int32_t", data: "void *", dtype: "int32_t", ndim: "int32_t",
  shape: "int64_t *", strides: "int64_t *", device_type: "int32_t", device_id: "int32_t",
});
// A struct may stop short of the library's: the rest takes its defaults.
koffi.struct("DdpGroupOptions", { struct_size: "int64_t", timeout_ms: "int64_t", backend: "str" });

// The part of ddpffi.h that is used here. koffi makes pointers BigInts, which keep a handle whole.
const library = koffi.load(process.env.DDPFFI_LIBRARY ?? "libddpffi.so.1");
const c = Object.fromEntries([
  "int32_t Error_code(void *)",
  "str Error_message(void *)",
  "int64_t Error_rank_count(void *)",
  "int64_t Error_rank(void *, int64_t)",
  "void Error_Free(void *)",
  "void *PG_NewFromEnv(DdpGroupOptions *, _Out_ void **)",
  "void *PG_Free(void *)",
  "void *PG_rank(void *, _Out_ int64_t *)",
  "void *PG_size(void *, _Out_ int64_t *)",
  "void *PG_backend(void *, _Out_ str *)",
  "void *PG_allreduce(void *, DdpTensor *, int64_t, int32_t, void *, _Out_ void **)",
  "void *PG_broadcast(void *, DdpTensor *, int64_t, int64_t, void *, _Out_ void **)",
  "void *PG_completion_fd(void *, _Out_ int32_t *)",
  "void *PG_watch_work(void *, void *)",
  "void *PG_collect_work(void *, _Out_ void **)",
  "void *Work_wait(void *, int64_t)",
  "void *Work_Free(void *)",
].map((prototype) => [prototype.match(/(\w+)\(/)[1], library.func(prototype)]));
const dup = koffi.load("libc.so.6").func("int dup(int)");

// A failure that the library reported, with its DdpErrorCode and the ranks at fault.
class DdpError extends Error {
  constructor(handle) {
    super(`ddpffi error ${c.Error_code(handle)}: ${c.Error_message(handle)}`);
    this.code = c.Error_code(handle);
    this.ranks = Array.from({ length: c.Error_rank_count(handle) }, (_, i) => c.Error_rank(handle, i));
    c.Error_Free(handle);
  }
}

function check(error) {
  if (error) throw new DdpError(error);
}

// Calls a function whose last argument receives a result.
function result(call, ...given) {
  const place = [null];
  check(call(...given, place));
  return place[0];
}

// One rank's end of a process group.
class Group {
  #handle;
  #completions;
  // For the handle of each pending call, the function that settles its promise.
  #pending = new Map();

  // Joins the job that a launcher started this process in. A worker thread does the waiting.
  static async fromEnv({ backend = "auto" } = {}) {
    const options = { struct_size: koffi.sizeof("DdpGroupOptions"), timeout_ms: 0, backend };
    const place = [null];
    check(await promisify(c.PG_NewFromEnv.async)(options, place));
    return new Group(place[0]);
  }

  constructor(handle) {
    this.#handle = handle;
    this.rank = result(c.PG_rank, handle);
    this.size = result(c.PG_size, handle);
    this.backend = result(c.PG_backend, handle);
    // A socket closes its descriptor, so it gets one of its own.
    const fd = dup(result(c.PG_completion_fd, handle));
    this.#completions = new net.Socket({ fd, readable: true, writable: false });
    this.#completions.on("data", () => this.#collect()).unref();
  }

  // Gives the values combined with those of the other ranks, by "sum" or "avg".
  allReduce(values, op) {
    return this.#start(c.PG_allreduce, values, OPS[op] ?? -1);
  }

  // Gives the root's values.
  broadcast(values, root) {
    return this.#start(c.PG_broadcast, values, root);
  }

  // Waits for pending calls, within the group's timeout. Their own promises give their errors.
  async close() {
    this.#completions.destroy();
    const error = await promisify(c.PG_Free.async)(this.#handle);
    for (const settle of this.#pending.values()) settle();
    check(error);
  }

  async #start(call, values, argument) {
    // The library uses the memory after the call has returned, so it must not be the collector's.
    const { length } = values;
    const data = koffi.alloc("float", Math.max(length, 1));
    try {
      koffi.encode(data, "float", Float32Array.from(values), length);
      const tensor = { data, dtype: FLOAT32, ndim: 1, shape: [length] };
      await this.#endOf(result(call, this.#handle, tensor, 1, argument, null));
      return koffi.decode(data, "float", length);
    } finally {
      koffi.free(data);
    }
  }

  async #endOf(work) {
    // Only pending calls keep the process alive.
    this.#completions.ref();
    await new Promise((settle) => {
      this.#pending.set(work, settle);
      // If this fails, the group is being closed, and that settles it.
      c.Error_Free(c.PG_watch_work(this.#handle, work));
    });
    this.#pending.delete(work);
    if (this.#pending.size === 0) this.#completions.unref();
    const error = c.Work_wait(work, 0);
    check(c.Work_Free(work));
    check(error);
  }

  #collect() {
    for (let work; (work = result(c.PG_collect_work, this.#handle)); ) this.#pending.get(work)();
  }
}

module.exports = { DdpError, Group };
