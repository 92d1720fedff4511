/* One rank of run.py, in C. */
#define _POSIX_C_SOURCE 200809L
#include <ddpffi.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static void require(DdpError* error) {
  if (error == NULL) return;
  fprintf(stderr, "%s\n", Error_message(error));
  exit(1);
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

int main(void) {
  static float values[256];
  const int64_t shape = 256;
  const DdpTensor tensor = {.data = values, .dtype = DDP_FLOAT32, .ndim = 1, .shape = &shape};
  DdpGroup* group = NULL;
  require(PG_NewFromEnv(NULL, &group));
  for (int batch = 0; batch < 100; ++batch) {
    const double start = now();
    for (int call = 0; call < 2000; ++call) {
      require(PG_allreduce(group, &tensor, 1, DDP_SUM, NULL, NULL));
    }
    printf("%g\n", (now() - start) / 2000);
  }
  require(PG_Free(group));
  return 0;
}
