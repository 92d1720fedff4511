/* One rank of softmax regression on the digits, in C99. */
#include <math.h>
#include <string.h>

#include "files.h"
#include "wrapper.h"

enum { STEPS = 80, BATCH = 25 };
static const float kLearningRate = 0.25F;

static Digit digits[DIGITS];
static float weights[WEIGHTS];
static float gradient[WEIGHTS];

/* Fills in each class's probability, and returns the likeliest class. */
static int predict(const Digit* digit, float* probabilities) {
  float scores[CLASSES];
  int best = 0;
  for (int c = 0; c < CLASSES; ++c) {
    const float* row = &weights[c * (PIXELS + 1)];
    scores[c] = row[PIXELS];
    for (int p = 0; p < PIXELS; ++p) scores[c] += row[p] * digit->pixels[p] / 255;
    if (scores[c] > scores[best]) best = c;
  }
  float total = 0;
  for (int c = 0; c < CLASSES; ++c) total += probabilities[c] = expf(scores[c] - scores[best]);
  for (int c = 0; c < CLASSES; ++c) probabilities[c] /= total;
  return best;
}

static void add_gradient(const Digit* digit) {
  float probabilities[CLASSES];
  predict(digit, probabilities);
  for (int c = 0; c < CLASSES; ++c) {
    const float error = (probabilities[c] - (c == digit->label)) / BATCH;
    float* row = &gradient[c * (PIXELS + 1)];
    for (int p = 0; p < PIXELS; ++p) row[p] += error * digit->pixels[p] / 255;
    row[PIXELS] += error;
  }
}

static int train(DdpGroup* group, const char* output_folder) {
  int64_t rank = 0;
  int64_t size = 0;
  const char* backend = NULL;
  if (status_of(PG_rank(group, &rank)) || status_of(PG_size(group, &size)) ||
      status_of(PG_backend(group, &backend))) {
    return 1;
  }

  for (int i = 0; i < WEIGHTS; ++i) weights[i] = (float)((i + rank) % 7) / 1024;
  if (broadcast_floats(group, weights, WEIGHTS, 0)) return 1;
  for (int step = 0; step < STEPS; ++step) {
    const int64_t first = (step * size + rank) * BATCH % TRAINING_DIGITS;
    memset(gradient, 0, sizeof gradient);
    for (int i = 0; i < BATCH; ++i) add_gradient(&digits[first + i]);
    if (allreduce_floats(group, gradient, WEIGHTS, DDP_AVG)) return 1;
    for (int i = 0; i < WEIGHTS; ++i) weights[i] -= kLearningRate * gradient[i];
  }

  int correct = 0;
  for (int i = TRAINING_DIGITS; i < DIGITS; ++i) {
    float probabilities[CLASSES];
    correct += predict(&digits[i], probabilities) == digits[i].label;
  }
  printf("C rank %d of %d on %s: accuracy %.1f%%\n", (int)rank, (int)size, backend,
         100.0 * correct / (DIGITS - TRAINING_DIGITS));
  return write_weights(output_folder, rank, weights);
}

int main(int argc, char** argv) {
  if (argc != 3 && argc != 4) {
    fprintf(stderr, "usage: %s DIGITS OUTPUT_FOLDER [BACKEND | --join-stock]\n", argv[0]);
    return 2;
  }
  if (read_digits(argv[1], digits)) return 1;

  DdpGroupOptions options = {.struct_size = sizeof options};
  if (argc == 4 && strcmp(argv[3], "--join-stock") == 0) {
    options.join_stock = 1;
  } else if (argc == 4) {
    options.backend = argv[3];
  }
  DdpGroup* group = NULL;
  if (status_of(PG_NewFromEnv(&options, &group))) return 1;
  const int failed = train(group, argv[2]);
  return status_of(PG_Free(group)) || failed;
}
