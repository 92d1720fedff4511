/* One of two ranks that all-reduce a matrix, and then show what their process holds. */
#include <ddpffi.h>
#include <stdio.h>
#include <stdlib.h>

static void check(DdpError* error) {
  if (error == NULL) return;
  fprintf(stderr, "%s\n", Error_message(error));
  exit(1);
}

static void print_file(const char* path) {
  FILE* file = fopen(path, "r");
  for (int letter = 0; file != NULL && (letter = fgetc(file)) != EOF;) putchar(letter);
}

int main(int argc, char** argv) {
  const DdpGroupOptions options = {.struct_size = sizeof options, .backend = argv[argc - 1]};
  DdpGroup* group = NULL;
  int64_t rank = 0;
  const char* backend = NULL;
  check(PG_NewFromEnv(&options, &group));
  check(PG_rank(group, &rank));
  check(PG_backend(group, &backend));

  float matrices[2][4] = {{1, 2, 3, 4}, {4, 3, 2, 1}};
  float* mine = matrices[rank];
  const int64_t shape[] = {2, 2};
  const DdpTensor tensor = {.data = mine, .dtype = DDP_FLOAT32, .ndim = 2, .shape = shape};
  check(PG_allreduce(group, &tensor, 1, DDP_SUM, NULL, NULL));
  printf("%s: %g %g %g %g\n", backend, mine[0], mine[1], mine[2], mine[3]);

  print_file("/proc/self/maps");
  print_file("/proc/self/status");
  check(PG_Free(group));
  return 0;
}
