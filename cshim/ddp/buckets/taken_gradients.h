// With `gradient_as_bucket_view`, a bucket that starts during backward takes its gradients from
// their parameters, so that they exist only once. Autograd can then add nothing to memory that is
// being reduced: a later gradient becomes a new tensor.
//
// Such a bucket cannot be reduced again from the local gradients. If its result is not final, every
// rank that trains adds it to the gradients that it has not sent, and those sums are reduced. That
// is right because the mean of equal values is that value.
#pragma once

#include "ddp/arrivals.h"

namespace ddpffi {

// Call once the bucket has the values.
void take_gradient(ModelTensor& parameter, const Arrivals& arrivals);
// False again once the backward or the sync has failed, since the program may then have meant to
// reset the gradient.
bool has_taken_gradient(const ModelTensor& parameter, const Arrivals& arrivals);
// Gives a parameter back its earlier tensor, if it is to keep that, with values that are undefined.
// Returns whether it did.
bool put_back_gradient(ModelTensor& parameter, const Arrivals& arrivals);
// For a result that is not final. `mean` has the parameter's shape.
void add_mean_to_gradient(ModelTensor& parameter, const Tensor& mean, const Arrivals& arrivals);

}  // namespace ddpffi
