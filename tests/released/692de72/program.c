/* One of two ranks that use each kind of handle, struct and callback that plain memory can. */
#include <ddpffi.h>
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

static void expect_error(DdpError* error, int32_t code) {
  EXPECT(Error_code(error) == code);
  Error_Free(error);
}

static void use_a_store(void) {
  const DdpStoreOptions hosting = {.struct_size = sizeof hosting, .is_master = 1};
  const DdpStoreOptions joining = {.struct_size = sizeof joining, .timeout_ms = 60000};
  DdpStore *server = NULL, *client = NULL;
  int64_t number = 0;
  check(Store_NewTCP("127.0.0.1", 0, &hosting, &server));
  check(Store_port(server, &number));
  check(Store_NewTCP("127.0.0.1", number, &joining, &client));
  check(Store_timeout(client, &number));
  EXPECT(number == 60000);
  check(Store_set(server, "count", "40", 2));
  check(Store_add(client, "count", 2, &number));
  EXPECT(number == 42);

  DdpBytes* bytes = NULL;
  DdpSlice view;
  check(Store_get(server, "count", &bytes));
  check(Bytes_view(bytes, &view));
  EXPECT(view.size == 2 && memcmp(view.data, "42", 2) == 0);
  check(Bytes_Free(bytes));
  expect_error(Store_wait(client, (const char*[]){"absent"}, 1, 10), DDP_ERROR_TIMEOUT);
  check(Store_Free(client));
  check(Store_Free(server));
  expect_error(Store_num_keys(server, &number), DDP_ERROR_CLOSED);
}

static void use_collectives(DdpGroup* group, int64_t rank) {
  const float own = (float)rank + 1;
  float x[3] = {own, -1, 10 * own}, y[2] = {0, 0};
  DdpTensor* stepped = VECTOR(x, 2);
  stepped->strides = (int64_t[]){2};
  const DdpCallOptions scaled = {.struct_size = sizeof scaled, .premul_factor = own};
  check(PG_allreduce(group, stepped, 1, DDP_PREMUL_SUM, &scaled, NULL));
  EXPECT(x[0] == 5 && x[1] == -1 && x[2] == 50);

  x[0] = own, x[1] = 10 * own;
  check(PG_allgather_into_tensor(group, VECTOR(y, 2), VECTOR(x, 1), NULL, NULL));
  EXPECT(y[0] == 1 && y[1] == 2);
  check(PG_alltoall_single(group, VECTOR(y, 2), VECTOR(x, 2), NULL, 0, NULL, 0, NULL, NULL));
  EXPECT(y[0] == (rank ? 10 : 1) && y[1] == (rank ? 20 : 2));
  check(PG_reduce_scatter_tensor(group, VECTOR(y, 1), VECTOR(x, 2), DDP_AVG, NULL, NULL));
  EXPECT(y[0] == (rank ? 15 : 1.5));
  check(PG_broadcast(group, VECTOR(x, 2), 1, 1, NULL, NULL));
  EXPECT(x[0] == 2 && x[1] == 20);

  DdpError* error = PG_allreduce(group, VECTOR(x, rank + 1), 1, DDP_SUM, NULL, NULL);
  EXPECT(Error_rank_count(error) > 0);
  expect_error(error, DDP_ERROR_MISMATCH);
  check(PG_barrier(group, NULL, NULL));
}

static void note_success(void* flag, const DdpError* error) { *(int*)flag = error == NULL; }

static void use_work(DdpGroup* group, int64_t rank) {
  float sent = (float)rank + 7, received = 0;
  DdpWork* work = NULL;
  int64_t sender = -1;
  int succeeded = 0;
  check(PG_recv(group, VECTOR(&received, 1), DDP_ANY_SOURCE, 5, NULL, NULL, &work));
  check(PG_send(group, VECTOR(&sent, 1), 1 - rank, 5, NULL, NULL));
  check(Work_wait(work, 0));
  check(Work_source_rank(work, &sender));
  check(Work_on_completion(work, note_success, &succeeded, NULL));
  check(Work_Free(work));
  EXPECT(sender == 1 - rank && received == 8 - rank && succeeded);
}

static void use_the_groups_memory(DdpGroup* group, int64_t rank) {
  DdpOwnedTensor* tensor = NULL;
  DdpTensorView view;
  check(PG_empty(group, DDP_INT32, (int64_t[]){1}, 1, &tensor));
  check(OwnedTensor_view(tensor, &view));
  int32_t* value = view.memory.data;
  *value = 1 << rank;
  check(PG_allreduce(group, &view.aten, 1, DDP_BOR, NULL, NULL));
  EXPECT(*value == 3);
  check(OwnedTensor_Free(tensor));
}

int main(int argc, char** argv) {
  EXPECT(ddpffi_abi_version() >= DDP_ABI_VERSION);
  use_a_store();

  const DdpGroupOptions options = {.struct_size = sizeof options, .backend = argv[argc - 1]};
  DdpGroup *job = NULL, *reversed = NULL;
  int64_t job_rank = 0, rank = 0;
  const char* backend = NULL;
  check(PG_NewFromEnv(&options, &job));
  check(PG_rank(job, &job_rank));
  check(PG_NewSplit(job, 0, -job_rank, NULL, &reversed));
  check(PG_rank(reversed, &rank));
  check(PG_backend(reversed, &backend));
  EXPECT(rank == 1 - job_rank);
  use_collectives(job, job_rank);
  use_work(reversed, rank);
  use_the_groups_memory(reversed, rank);
  check(PG_Free(job));
  check(PG_Free(reversed));
  printf("passed on %s\n", backend);
  return 0;
}
