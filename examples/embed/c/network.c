/* One rank that trains a network of two layers on the digits, under a reducer. */
#include "network_ddp.h"

enum { STEPS = 80 };

static Digit digits[DIGITS];
static Network network;

static int train(DdpGroup* group, DdpReducer** reducer, const char* output_folder) {
  int64_t rank = 0;
  int64_t size = 0;
  const char* backend = NULL;
  if (status_of(PG_rank(group, &rank)) || status_of(PG_size(group, &size)) ||
      status_of(PG_backend(group, &backend))) {
    return 1;
  }

  initialise(&network, rank);
  if (wrap_network(group, &network, reducer)) return 1;
  for (int step = 0; step < STEPS; ++step) {
    const Digit* batch = &digits[(step * size + rank) * BATCH % TRAINING_DIGITS];
    if (backward(&network, batch, mark_ready, *reducer) || status_of(DDP_sync(*reducer))) return 1;
    descend(&network, 0.5F);
  }

  int correct = 0;
  for (int i = TRAINING_DIGITS; i < DIGITS; ++i) {
    float pixels[PIXELS], hidden[HIDDEN], output[CLASSES];
    correct += forward(&network, &digits[i], pixels, hidden, output) == digits[i].label;
  }
  printf("C rank %d of %d on %s: accuracy %.1f%%\n", (int)rank, (int)size, backend,
         100.0 * correct / (DIGITS - TRAINING_DIGITS));
  return write_floats(output_folder, rank, network.values, NETWORK_SIZE);
}

int main(int argc, char** argv) {
  if (argc != 3 && argc != 4) {
    fprintf(stderr, "usage: %s DIGITS OUTPUT_FOLDER [BACKEND]\n", argv[0]);
    return 2;
  }
  if (read_digits(argv[1], digits)) return 1;

  /* argv ends with NULL, which is the default backend. */
  const DdpGroupOptions options = {.struct_size = sizeof options, .backend = argv[3]};
  DdpGroup* group = NULL;
  DdpReducer* reducer = NULL;
  if (status_of(PG_NewFromEnv(&options, &group))) return 1;
  int failed = train(group, &reducer, argv[2]);
  if (reducer != NULL && status_of(DDP_Free(reducer))) failed = 1;
  return status_of(PG_Free(group)) || failed;
}
