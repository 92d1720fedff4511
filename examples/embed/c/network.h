/* A network of two layers with its own backward pass, in C99. It knows nothing of other ranks. */
#ifndef NETWORK_H
#define NETWORK_H

#include <math.h>
#include <string.h>

#include "files.h"

#ifndef HIDDEN
#define HIDDEN 32
#endif
#ifndef BATCH
#define BATCH 25
#endif

/* The parameters lie end to end: each layer's weights, a row for each output, and its biases. */
enum { HIDDEN_WEIGHT, HIDDEN_BIAS, OUTPUT_WEIGHT, OUTPUT_BIAS, PARAMETERS };
enum { NETWORK_SIZE = HIDDEN * (PIXELS + 1) + CLASSES * (HIDDEN + 1) };
static const char* const kNames[] = {"hidden.weight", "hidden.bias", "output.weight",
                                     "output.bias"};
static const int64_t kCounts[] = {HIDDEN * PIXELS, HIDDEN, CLASSES * HIDDEN, CLASSES};

typedef struct Network {
  float values[NETWORK_SIZE];
  float gradients[NETWORK_SIZE];
} Network;

/* Told of each parameter whose gradient is finished. Returns 0 on success. */
typedef int (*OnGradient)(void* context, int parameter);

static inline float* part_of(float* all, int parameter) {
  for (int earlier = 0; earlier < parameter; ++earlier) all += kCounts[earlier];
  return all;
}

static inline void initialise(Network* network, int64_t seed) {
  for (int64_t i = 0; i < NETWORK_SIZE; ++i) {
    network->values[i] = (float)((i * i + seed) % 1009 - 504) / 4096;
  }
}

static inline void apply_layer(const float* weights, const float* input, int inputs, float* output,
                               int outputs) {
  for (int o = 0; o < outputs; ++o) {
    float sum = weights[outputs * inputs + o];
    for (int i = 0; i < inputs; ++i) sum += weights[o * inputs + i] * input[i];
    output[o] = sum;
  }
}

/* Fills in the layers' values, ending with each class's probability. Returns the likeliest. */
static inline int forward(Network* network, const Digit* digit, float* pixels, float* hidden,
                          float* output) {
  for (int p = 0; p < PIXELS; ++p) pixels[p] = (float)digit->pixels[p] / 255;
  apply_layer(part_of(network->values, HIDDEN_WEIGHT), pixels, PIXELS, hidden, HIDDEN);
  for (int h = 0; h < HIDDEN; ++h) hidden[h] = tanhf(hidden[h]);
  apply_layer(part_of(network->values, OUTPUT_WEIGHT), hidden, HIDDEN, output, CLASSES);
  int best = 0;
  for (int c = 0; c < CLASSES; ++c) best = output[c] > output[best] ? c : best;
  const float highest = output[best];
  float total = 0;
  for (int c = 0; c < CLASSES; ++c) total += output[c] = expf(output[c] - highest);
  for (int c = 0; c < CLASSES; ++c) output[c] /= total;
  return best;
}

/* `input` and `slope` have a row for each digit of the batch. */
static inline void layer_gradient(float* gradient, const float* input, int inputs,
                                  const float* slope, int outputs) {
  memset(gradient, 0, sizeof(float) * outputs * (inputs + 1));
  for (int o = 0; o < outputs; ++o) {
    for (int b = 0; b < BATCH; ++b) {
      const float factor = slope[b * outputs + o];
      for (int i = 0; i < inputs; ++i) gradient[o * inputs + i] += factor * input[b * inputs + i];
      gradient[outputs * inputs + o] += factor;
    }
  }
}

/* Computes the gradients of the mean cross-entropy of BATCH digits. Returns 0 on success. */
static inline int backward(Network* network, const Digit* digits, OnGradient tell, void* context) {
  float pixels[BATCH * PIXELS];
  float hidden[BATCH * HIDDEN];
  float slope[BATCH * CLASSES];
  for (int b = 0; b < BATCH; ++b) {
    forward(network, &digits[b], &pixels[b * PIXELS], &hidden[b * HIDDEN], &slope[b * CLASSES]);
    slope[b * CLASSES + digits[b].label] -= 1;
  }
  for (int i = 0; i < BATCH * CLASSES; ++i) slope[i] /= BATCH;
  layer_gradient(part_of(network->gradients, OUTPUT_WEIGHT), hidden, HIDDEN, slope, CLASSES);
  if (tell(context, OUTPUT_BIAS) || tell(context, OUTPUT_WEIGHT)) return 1;

  const float* weights = part_of(network->values, OUTPUT_WEIGHT);
  for (int i = 0; i < BATCH * HIDDEN; ++i) {
    float sum = 0;
    for (int c = 0; c < CLASSES; ++c) {
      sum += slope[i / HIDDEN * CLASSES + c] * weights[c * HIDDEN + i % HIDDEN];
    }
    /* From here on this holds the hidden layer's slope. */
    hidden[i] = sum * (1 - hidden[i] * hidden[i]);
  }
  layer_gradient(part_of(network->gradients, HIDDEN_WEIGHT), pixels, PIXELS, hidden, HIDDEN);
  return tell(context, HIDDEN_BIAS) || tell(context, HIDDEN_WEIGHT);
}

static inline void descend(Network* network, float rate) {
  for (int i = 0; i < NETWORK_SIZE; ++i) network->values[i] -= rate * network->gradients[i];
}

#endif
