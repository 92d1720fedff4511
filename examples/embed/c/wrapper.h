/* Status codes and descriptors, for C programs that use ddpffi on plain arrays. */
#ifndef WRAPPER_H
#define WRAPPER_H

#include <ddpffi.h>
#include <stdio.h>

/* Reports and frees an error. Returns its code, which is DDP_OK (0) if there was none. */
static inline int32_t status_of(DdpError* error) {
  const int32_t code = Error_code(error);
  if (code != DDP_OK) fprintf(stderr, "ddpffi error %d: %s\n", (int)code, Error_message(error));
  Error_Free(error);
  return code;
}

/* The descriptor points at `count`, which must outlive it. */
static inline DdpTensor describe_floats(float* values, const int64_t* count) {
  return (DdpTensor){.data = values, .dtype = DDP_FLOAT32, .ndim = 1, .shape = count};
}

static inline int32_t allreduce_floats(DdpGroup* group, float* values, int64_t count, int32_t op) {
  const DdpTensor tensor = describe_floats(values, &count);
  return status_of(PG_allreduce(group, &tensor, 1, op, NULL, NULL));
}

static inline int32_t broadcast_floats(DdpGroup* group, float* values, int64_t count,
                                       int64_t root) {
  const DdpTensor tensor = describe_floats(values, &count);
  return status_of(PG_broadcast(group, &tensor, 1, root, NULL, NULL));
}

#endif
