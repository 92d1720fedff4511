/* The same in C99: fits a line, whichever ranks come and go. Each argument is a step at which the
 * last rank kills itself. */
#define _POSIX_C_SOURCE 200809L
#include <ddpffi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

enum { STEPS = 2000, BATCH = 12, WEIGHTS = 2 };

static const int64_t shape = WEIGHTS;
static double weights[WEIGHTS];

static void require(DdpError* error) {
  if (error == NULL) return;
  fprintf(stderr, "%s\n", Error_message(error));
  exit(1);
}

static DdpError* take_step(DdpGroup* group, int64_t step, int64_t rank, int64_t size) {
  double gradient[WEIGHTS] = {0};
  for (int64_t row = rank; row < BATCH; row += size) {
    const double x = (double)((step + 5 * row) % 17) / 17;
    const double miss = weights[0] * x + weights[1] - (3 * x + 1);
    gradient[0] += miss * x;
    gradient[1] += miss;
  }
  const DdpTensor tensor = {.data = gradient, .dtype = DDP_FLOAT64, .ndim = 1, .shape = &shape};
  DdpError* error = PG_allreduce(group, &tensor, 1, DDP_SUM, NULL, NULL);
  for (int i = 0; i < WEIGHTS && error == NULL; ++i) weights[i] -= 0.01 * gradient[i] / BATCH;
  return error;
}

int main(int argc, char** argv) {
  const DdpNamedTensor state = {
      "weights", {.data = weights, .dtype = DDP_FLOAT64, .ndim = 1, .shape = &shape}};
  DdpJob* job = NULL;
  DdpGroup* group = NULL;
  int64_t step = 0, rank = -1, size = 0;
  require(Job_New(&state, 1, NULL, &job));
  for (require(Job_step(job, &step)); step < STEPS; require(Job_step(job, &step))) {
    require(Job_begin_step(job));
    require(Job_group(job, &group));
    require(PG_rank(group, &rank));
    require(PG_size(group, &size));
    DdpError* error = take_step(group, step, rank, size);
    for (int i = 1; i < argc && error == NULL; ++i) {
      if (rank == size - 1 && step + 1 == atoi(argv[i])) raise(SIGKILL);
    }
    require(Job_end_step(job, error));
  }
  if (rank == 0) printf("%d ranks found y = %.9f x + %.9f\n", (int)size, weights[0], weights[1]);
  require(Job_Free(job));
  return 0;
}
