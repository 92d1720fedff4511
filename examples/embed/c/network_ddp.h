/* All that it takes to put that network under a reducer. Both functions return 0 on success. */
#ifndef NETWORK_DDP_H
#define NETWORK_DDP_H

#include "network.h"
#include "wrapper.h"

/* Every rank calls, and gets rank 0's values. */
static inline int wrap_network(DdpGroup* group, Network* network, DdpReducer** reducer) {
  DdpNamedTensor parameters[PARAMETERS];
  for (int p = 0; p < PARAMETERS; ++p) {
    parameters[p].name = kNames[p];
    parameters[p].tensor = describe_floats(part_of(network->values, p), &kCounts[p]);
  }
  if (status_of(DDP_New(group, parameters, PARAMETERS, NULL, 0, NULL, reducer))) return 1;
  for (int p = 0; p < PARAMETERS; ++p) {
    const DdpTensor gradient = describe_floats(part_of(network->gradients, p), &kCounts[p]);
    if (status_of(DDP_set_gradient(*reducer, kNames[p], &gradient))) return 1;
  }
  return 0;
}

/* An OnGradient. */
static inline int mark_ready(void* reducer, int parameter) {
  return status_of(DDP_mark_ready(reducer, kNames[parameter]));
}

#endif
