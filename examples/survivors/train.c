/* The same in C99: fits a line, whichever ranks come and go. Each argument is a step at which the
 * last rank kills itself. */
#define _POSIX_C_SOURCE 200809L
#include <ddpffi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

enum { STEPS = 2000, BATCH = 12, WEIGHTS = 2 };

typedef struct State {
  int64_t step; /* -1 until a newcomer has been given the state. */
  double weights[WEIGHTS];
} State;

static DdpGroup* group;
static int64_t rank, size;

static void require(DdpError* error) {
  if (error == NULL) return;
  fprintf(stderr, "%s\n", Error_message(error));
  exit(1);
}

static void move_to(DdpGroup* next) {
  if (group != NULL) require(PG_Free(group));
  group = next;
  require(PG_rank(group, &rank));
  require(PG_size(group, &size));
}

static DdpError* all_reduce(void* data, int32_t dtype, int64_t count, int32_t op) {
  const DdpTensor tensor = {.data = data, .dtype = dtype, .ndim = 1, .shape = &count};
  return PG_allreduce(group, &tensor, 1, op, NULL, NULL);
}

/* Everyone takes the state of a rank that got furthest. A call that fails may spoil its output, so
 * each works on a copy. */
static DdpError* catch_up(State* state) {
  int64_t best = state->step < 0 ? -1 : state->step * size + rank;
  DdpError* error = all_reduce(&best, DDP_INT64, 1, DDP_MAX);
  if (error != NULL) return error;
  if (best < 0) return Error_New(DDP_ERROR_INTERNAL, "every rank that had the state was lost");
  State copy = *state;
  const int64_t bytes = sizeof copy;
  const DdpTensor tensor = {.data = &copy, .dtype = DDP_UINT8, .ndim = 1, .shape = &bytes};
  error = PG_broadcast(group, &tensor, 1, best % size, NULL, NULL);
  if (error == NULL) *state = copy;
  return error;
}

static DdpError* take_step(State* state) {
  double gradient[WEIGHTS] = {0};
  for (int64_t row = rank; row < BATCH; row += size) {
    const double x = (double)((state->step + 5 * row) % 17) / 17;
    const double miss = state->weights[0] * x + state->weights[1] - (3 * x + 1);
    gradient[0] += miss * x;
    gradient[1] += miss;
  }
  DdpError* error = all_reduce(gradient, DDP_FLOAT64, WEIGHTS, DDP_SUM);
  if (error != NULL) return error;
  for (int i = 0; i < WEIGHTS; ++i) state->weights[i] -= 0.01 * gradient[i] / BATCH;
  ++state->step;
  return NULL;
}

int main(int argc, char** argv) {
  const int joins = getenv("DDPFFI_JOIN") != NULL;
  State state = {.step = joins ? -1 : 0};
  DdpStore* store = NULL;
  DdpGroup* next = NULL;
  rank = size = -1;
  require(Store_NewFromURL("env://", &rank, &size, NULL, &store));
  require(joins ? PG_NewJoined(store, NULL, &next) : PG_New(store, rank, size, NULL, &next));

  while (next != NULL || state.step < STEPS) {
    DdpError* error = NULL;
    if (next != NULL) {
      move_to(next);
      next = NULL;
      error = catch_up(&state);
    } else {
      error = take_step(&state);
      for (int i = 1; i < argc && error == NULL; ++i) {
        if (rank == size - 1 && state.step == atoi(argv[i])) raise(SIGKILL);
      }
      if (error == NULL) error = PG_NewGrown(group, store, &next);
    }
    const int32_t code = Error_code(error);
    if (code == DDP_ERROR_PEER_LOST || code == DDP_ERROR_TIMEOUT || code == DDP_ERROR_ABORTED) {
      Error_Free(error);
      error = PG_NewShrunk(group, 0, &next);
    }
    require(error);
  }
  if (rank == 0) {
    printf("%d ranks found y = %.9f x + %.9f\n", (int)size, state.weights[0], state.weights[1]);
  }
  require(PG_Free(group));
  require(Store_Free(store));
  return 0;
}
