/* The files that the C and C++ programs read and write. The functions return 0 on success. */
#ifndef FILES_H
#define FILES_H

#include <stdint.h>
#include <stdio.h>

enum { PIXELS = 784, CLASSES = 10, DIGITS = 5000, TRAINING_DIGITS = 4000 };
/* Each class has a weight for each pixel, and then a bias. */
enum { WEIGHTS = CLASSES * (PIXELS + 1) };

typedef struct Digit {
  uint8_t label;
  uint8_t pixels[PIXELS];
} Digit;

static inline int read_digits(const char* path, Digit* digits) {
  FILE* file = fopen(path, "rb");
  if (file == NULL) {
    perror(path);
    return 1;
  }
  int valid = fread(digits, sizeof(Digit), DIGITS, file) == DIGITS && fgetc(file) == EOF;
  fclose(file);
  for (int i = 0; valid && i < DIGITS; ++i) valid = digits[i].label < CLASSES;
  if (!valid) fprintf(stderr, "%s: truncated, or not a file of %d digits\n", path, DIGITS);
  return !valid;
}

static inline int write_floats(const char* folder, int64_t rank, const float* values,
                               size_t count) {
  char path[FILENAME_MAX];
  snprintf(path, sizeof path, "%s/rank-%d.f32", folder, (int)rank);
  FILE* file = fopen(path, "wb");
  int written = file != NULL && fwrite(values, sizeof(float), count, file) == count;
  if (file != NULL && fclose(file) != 0) written = 0;
  if (!written) perror(path);
  return !written;
}

static inline int write_weights(const char* folder, int64_t rank, const float* weights) {
  return write_floats(folder, rank, weights, WEIGHTS);
}

#endif
