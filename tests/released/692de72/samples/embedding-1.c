#include <ddpffi.h>
#include <stdio.h>

int main(void) {
  float values[] = {1, 2, 3};
  const int64_t shape[] = {3};
  const DdpTensor tensor = {.data = values, .dtype = DDP_FLOAT32, .ndim = 1, .shape = shape};
  DdpGroup* group = NULL;

  DdpError* error = PG_NewFromEnv(NULL, &group);
  if (error == NULL) error = PG_allreduce(group, &tensor, 1, DDP_SUM, NULL, NULL);
  if (error == NULL) error = PG_Free(group);
  if (error != NULL) {
    fprintf(stderr, "%s\n", Error_message(error));
    Error_Free(error);
    return 1;
  }
  printf("%g %g %g\n", values[0], values[1], values[2]);
  return 0;
}
