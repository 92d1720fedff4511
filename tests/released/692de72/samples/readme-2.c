#include <ddpffi.h>
#include <stdio.h>

int main(void) {
  DdpGroup* group = NULL;
  int64_t rank = 0;
  float x = 0;
  DdpTensor tensor = {.data = &x, .dtype = DDP_FLOAT32};
  DdpError* error = PG_NewFromEnv(NULL, &group);
  if (!error) error = PG_rank(group, &rank);
  x = (float)rank + 1;
  if (!error) error = PG_allreduce(group, &tensor, 1, DDP_SUM, NULL, NULL);
  if (!error) error = PG_Free(group);
  if (error) return fprintf(stderr, "%s\n", Error_message(error)), 1;
  printf("rank %d has %g\n", (int)rank, x);
}
