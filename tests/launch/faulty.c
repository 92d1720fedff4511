/* Three ranks, of which rank 2 commits the fault that argv[1] names. Rank 0 suffers from it in a
 * subgroup whose numbers are not the job's, and exits at once. With "absent", rank 1 of two never
 * comes. */
#include <ddpffi.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void must(DdpError* error) {
  if (error) exit(99);
}

int main(int argc, char** argv) {
  const char* fault = argc > 1 ? argv[1] : "";
  const int64_t members[] = {2, 0};
  DdpGroup* job = NULL;
  DdpGroup* pair = NULL;
  int64_t rank = 0;
  if (!strcmp(fault, "absent")) {
    const DdpGroupOptions briefly = {.struct_size = sizeof briefly, .timeout_ms = 200};
    const char* own = getenv("RANK");
    if (own && !strcmp(own, "1")) pause();
    return PG_NewFromEnv(&briefly, &job) ? 1 : 0;
  }
  must(PG_NewFromEnv(NULL, &job));
  must(PG_rank(job, &rank));
  must(PG_NewSubgroup(job, members, 2, NULL, &pair));
  int64_t rank_0_pid = rank == 0 ? getpid() : 0;
  DdpTensor pid = {.data = &rank_0_pid, .dtype = DDP_INT64};
  must(PG_allreduce(job, &pid, 1, DDP_SUM, NULL, NULL));

  float value = 0;
  DdpTensor tensor = {.data = &value, .dtype = DDP_FLOAT32};
  DdpCallOptions call = {.struct_size = sizeof call};
  if (!strcmp(fault, "stuck")) call.timeout_ms = 100;
  DdpError* error = NULL;
  if (rank == 0) error = PG_allreduce(pair, &tensor, 1, DDP_SUM, &call, NULL);
  if (rank == 2 && !strcmp(fault, "invalid")) {
    error = PG_allreduce(pair, &tensor, 1, -5, NULL, NULL);
  } else if (rank == 2 && strcmp(fault, "stuck") != 0) {
    must(PG_Free(pair));
  }

  if (!strcmp(fault, "survived")) {
    must(PG_NewSubgroup(job, members, 2, NULL, &pair));
    if (rank == 0) return 9;
    pause();
  }
  if (rank == 0) return error ? 1 : 0;
  if (rank == 1 || !strcmp(fault, "done-early")) return 0;
  if (!strcmp(fault, "stuck")) pause();
  /* End only after the launcher has collected rank 0. */
  while (kill((pid_t)rank_0_pid, 0) == 0) usleep(10000);
  return 7;
}
