/* One of two ranks that use the structs, callbacks and calls that version 2 of the header added. */
#define _POSIX_C_SOURCE 200809L
#include <ddpffi.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPECT(condition) \
  if (!(condition)) fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)
#define VECTOR(values, count) \
  (&(DdpTensor){.data = (values), .dtype = DDP_FLOAT32, .ndim = 1, .shape = (int64_t[]){count}})

static void check(DdpError* error) {
  if (error == NULL) return;
  fprintf(stderr, "%s\n", Error_message(error));
  exit(1);
}

static void expect_text(DdpBytes* bytes, const char* text) {
  DdpSlice view;
  check(Bytes_view(bytes, &view));
  EXPECT((size_t)view.size == strlen(text) && memcmp(view.data, text, strlen(text)) == 0);
  check(Bytes_Free(bytes));
}

static void use_bytes(DdpGroup* group, int64_t rank) {
  const DdpSlice texts[2] = {{.data = "one", .size = 3}, {.data = "three", .size = 5}};
  DdpBytes* results[2] = {NULL, NULL};
  check(PG_allgather_bytes(group, &texts[rank], 2, NULL, results));
  expect_text(results[0], "one");
  expect_text(results[1], "three");
  if (rank == 0) {
    check(PG_send_bytes(group, &texts[1], 1, 1, 7, NULL));
    return;
  }
  int64_t sender = -1;
  check(PG_recv_bytes(group, 1, DDP_ANY_SOURCE, 7, NULL, &sender, results));
  EXPECT(sender == 0);
  expect_text(results[0], "three");
}

static void use_an_event_loop(DdpGroup* group) {
  float x = 1;
  int32_t fd = -1, completed = 0;
  DdpWork *work = NULL, *ended = NULL;
  check(PG_completion_fd(group, &fd));
  check(PG_allreduce(group, VECTOR(&x, 1), 1, DDP_SUM, NULL, &work));
  check(PG_watch_work(group, work));
  EXPECT(poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, -1) == 1);
  check(PG_collect_work(group, &ended));
  check(Work_wait_for(work, 1, &completed));
  EXPECT(ended == work && completed && x == 2);
  check(Work_Free(work));
}

static void use_shards(int64_t rank) {
  const DdpShardOptions options = {
      .struct_size = sizeof options, .start = 2, .skip_shuffle = 1, .tail = DDP_TAIL_UNEVEN};
  int64_t length = 0, indices[2] = {0, 0};
  check(ddpffi_shard_length(5, rank, 2, &options, &length));
  EXPECT(length == 2 - rank);
  check(ddpffi_shard_indices(5, rank, 2, &options, length, indices));
  EXPECT(indices[0] == 2 + rank && indices[1] == (rank ? 0 : 4));
}

static DdpError* count_sync(void* count) {
  ++*(int*)count;
  return NULL;
}

static void use_a_reducer(DdpGroup* group, int64_t rank) {
  float weight = (float)rank + 5, gradient = (float)rank + 1;
  const DdpNamedTensor parameter = {"w", *VECTOR(&weight, 1)};
  const DdpReducerOptions options = {.struct_size = sizeof options,
                                     .on_divergence = DDP_DIVERGENCE_RAISE};
  DdpReducer* reducer = NULL;
  int syncs = 0;
  int32_t has_gradient = 0;
  check(DDP_New(group, &parameter, 1, NULL, 0, &options, &reducer));
  check(DDP_register_presync_hook(reducer, count_sync, &syncs, NULL));
  check(DDP_set_gradient(reducer, "w", VECTOR(&gradient, 1)));
  check(DDP_mark_ready(reducer, "w"));
  check(DDP_sync(reducer));
  check(DDP_has_gradient(reducer, "w", &has_gradient));
  EXPECT(weight == 5 && gradient == 1.5 && has_gradient && syncs == 1);
  check(DDP_Free(reducer));
}

static void use_an_errors_fields(DdpGroup* group, int64_t rank) {
  float x[2] = {0, 0};
  DdpError* error = PG_allreduce(group, VECTOR(x, rank + 1), 1, DDP_SUM, NULL, NULL);
  EXPECT(Error_code(error) == DDP_ERROR_MISMATCH && Error_errno(error) == 0);
  EXPECT(strcmp(Error_operation(error), "all_reduce") == 0);
  Error_Free(error);
}

int main(int argc, char** argv) {
  EXPECT(ddpffi_abi_version() >= DDP_ABI_VERSION);
  const DdpGroupOptions options = {.struct_size = sizeof options, .backend = argv[argc - 1]};
  DdpStore* store = NULL;
  DdpGroup *first = NULL, *group = NULL;
  int64_t rank = -1, size = -1, number = -1;
  check(Store_NewFromURL("env://", &rank, &size, NULL, &store));
  check(PG_New(store, rank, size, &options, &first));

  const int64_t* lost = NULL;
  check(PG_NewShrunk(first, 0, &group));
  check(PG_lost_ranks(group, &lost, &number));
  EXPECT(number == 0);
  check(PG_local_rank(group, &number));
  EXPECT(number == rank);

  use_bytes(group, rank);
  use_an_event_loop(group);
  use_shards(rank);
  use_a_reducer(group, rank);
  use_an_errors_fields(group, rank);

  const char* backend = NULL;
  check(PG_backend(group, &backend));
  printf("passed on %s\n", backend);
  check(PG_Free(first));
  check(PG_Free(group));
  check(Store_Free(store));
  return 0;
}
