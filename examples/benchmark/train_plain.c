/* Times one C trainer three ways by turns: with no communication, under ddpffi's reducer, and with
 * MPI_Allreduce on each gradient. Start it with mpirun. -DHIDDEN and -DBATCH set its size.
 *
 *   mpicc -O3 -march=native -ffast-math train_plain.c $(ddpffi config --cflags --libs) -lm
 *   mpirun -n 2 --bind-to core --mca pml ob1 --mca btl ^tcp ./a.out */
#define _POSIX_C_SOURCE 200809L
#include <mpi.h>
#include <stdlib.h>

#include "../embed/c/network_ddp.h"

#ifndef ROUNDS
#define ROUNDS 41
#endif
enum { STEPS = 20, BATCHES = 8 };
enum { ALONE, WITH_DDPFFI, WITH_MPI, WAYS };

static Digit digits[BATCHES * BATCH];
static Network networks[WAYS];

static int do_nothing(void* context, int parameter) {
  (void)context, (void)parameter;
  return 0;
}

static int sum_with_mpi(void* network, int parameter) {
  return MPI_Allreduce(MPI_IN_PLACE, part_of(((Network*)network)->gradients, parameter),
                       (int)kCounts[parameter], MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

static int step(int way, const Digit* batch, DdpReducer* reducer, int size) {
  Network* network = &networks[way];
  const int failed =
      way == WITH_DDPFFI
          ? backward(network, batch, mark_ready, reducer) || status_of(DDP_sync(reducer))
          : backward(network, batch, way == ALONE ? do_nothing : sum_with_mpi, network);
  /* MPI has no mean, so its division rides in the learning rate, for free. */
  descend(network, way == WITH_MPI ? 0.01F / (float)size : 0.01F);
  return failed;
}

static int ascending(const void* a, const void* b) {
  return (*(const double*)a > *(const double*)b) - (*(const double*)a < *(const double*)b);
}

int main(int argc, char** argv) {
  int rank = 0;
  int size = 0;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  srand(rank + 1);
  for (int d = 0; d < BATCHES * BATCH; ++d) {
    digits[d].label = (uint8_t)(rand() % CLASSES);
    for (int p = 0; p < PIXELS; ++p) digits[d].pixels[p] = (uint8_t)(rand() % 32);
  }
  for (int way = 0; way < WAYS; ++way) initialise(&networks[way], 0);
  DdpGroup* group = NULL;
  DdpReducer* reducer = NULL;
  if (status_of(PG_NewFromEnv(NULL, &group)) ||
      wrap_network(group, &networks[WITH_DDPFFI], &reducer)) {
    MPI_Abort(MPI_COMM_WORLD, 1);
  }

  double times[WAYS][ROUNDS];
  for (int round = 0; round < ROUNDS; ++round) {
    for (int way = 0; way < WAYS; ++way) {
      MPI_Barrier(MPI_COMM_WORLD);
      const double start = MPI_Wtime();
      for (int s = 0; s < STEPS; ++s) {
        if (step(way, &digits[s % BATCHES * BATCH], reducer, size)) MPI_Abort(MPI_COMM_WORLD, 1);
      }
      times[way][round] = (MPI_Wtime() - start) / STEPS * 1e6;
    }
  }
  MPI_Allreduce(MPI_IN_PLACE, times, WAYS * ROUNDS, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);

  int agree = 1;
  for (int i = 0; i < NETWORK_SIZE; ++i) {
    agree &= fabsf(networks[WITH_DDPFFI].values[i] - networks[WITH_MPI].values[i]) < 1e-4F;
  }
  if (!agree) fprintf(stderr, "rank %d: ddpffi's weights differ from MPI's\n", rank);
  for (int way = 0; way < WAYS; ++way) qsort(times[way], ROUNDS, sizeof(double), ascending);
  if (rank == 0 && agree) {
    printf(
        "%d ranks, %d parameters, batch %d: a step takes %.1f us alone, %.1f with ddpffi and "
        "%.1f with MPI\n",
        size, NETWORK_SIZE, BATCH, times[ALONE][ROUNDS / 2], times[WITH_DDPFFI][ROUNDS / 2],
        times[WITH_MPI][ROUNDS / 2]);
  }
  const int failed = status_of(DDP_Free(reducer)) || status_of(PG_Free(group)) || !agree;
  MPI_Finalize();
  return failed;
}
