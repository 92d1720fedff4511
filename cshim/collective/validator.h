// Refuses what this rank alone can see to be wrong with a request.
#pragma once

#include "collective/request.h"

namespace ddpffi {

class Validator {
 public:
  Validator(const Request& request, int64_t rank, int64_t size)
      : outputs(request.outputs),
        inputs(request.inputs),
        request_(request),
        rank_(rank),
        size_(size) {}

  void validate() const;

  // The checks that an Operation chooses from.
  void check_replicas() const;
  void check_buffer_size() const;
  // A list with a part for each rank, which only the root has if there is one.
  void check_parts(const Tensors& list, const char* role, const Tensor& own_part) const;
  void check_both_lists() const;
  void check_multiple(const Tensor& whole, const Tensor& part) const;
  void check_splits() const;
  void check_message() const;

  const Tensors& outputs;
  const Tensors& inputs;

 private:
  template <class... Parts>
  void expect(bool condition, const Parts&... parts) const {
    if (!condition) fail(DDP_ERROR_INVALID_ARGUMENT, request_.name(), ": ", parts...);
  }

  void check_rank(int64_t rank, const char* role) const;
  void check_length(const Tensors& list, const char* role) const;
  void check_same_shape(const Tensor& a, const Tensor& b, const char* what) const;
  void check_splits(const Tensor& tensor, const std::vector<int64_t>& splits,
                    const char* role) const;
  void check_tensor(const Tensor& tensor) const;
  void check_reducible(Dtype dtype) const;
  void check_writable(const Tensor& tensor) const;

  const Request& request_;
  const int64_t rank_;
  const int64_t size_;
};

}  // namespace ddpffi
