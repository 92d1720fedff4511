// Between a CPU tensor's logical values and dense, row-major bytes.
#pragma once

#include "tensor/bytes.h"
#include "tensor/tensor.h"

namespace ddpffi {

// `dense` must be exactly as large as the tensor's elements.
void pack(const Tensor& tensor, std::byte* dense);
void unpack(const Tensor& tensor, const std::byte* dense);

// Whether the tensor's memory already is its values, densely and aligned.
bool is_dense(const Tensor& tensor);
// The same, but its dimensions may lie in any order.
bool is_permuted(const Tensor& tensor);

// A tensor's values as dense bytes: its own memory if that will do, else a copy.
class Dense {
 public:
  enum Start : uint8_t {
    kValues,
    // The bytes will all be overwritten.
    kAnything,
    // Never the tensor's own memory.
    kCopyOfValues
  };

  Dense(const Tensor& tensor, Start start);

  Bytes bytes() const {
    return copy_ ? copy_.bytes() : Bytes(tensor_->data, tensor_->size_in_bytes());
  }
  void write_back() const {
    if (copy_) unpack(*tensor_, copy_.bytes().data());
  }

 private:
  const Tensor* tensor_;
  Scratch copy_;
};

}  // namespace ddpffi
