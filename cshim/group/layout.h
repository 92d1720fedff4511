// Between a CPU tensor's logical values and dense, row-major bytes.
#pragma once

#include "group/tensor.h"
#include "mesh/transport.h"

namespace ddpffi {

// Uninitialised memory, aligned for any element.
class Scratch {
 public:
  Scratch() = default;
  explicit Scratch(size_t size) : memory_(new std::byte[size]), size_(size) {}

  Bytes bytes() const { return {memory_.get(), size_}; }
  explicit operator bool() const { return memory_ != nullptr; }

 private:
  std::unique_ptr<std::byte[]> memory_;
  size_t size_ = 0;
};

// `dense` has room for exactly the tensor's elements.
void pack(const Tensor& tensor, std::byte* dense);
void unpack(const Tensor& tensor, const std::byte* dense);

// Whether the tensor's memory already is its values, densely and aligned.
bool is_dense(const Tensor& tensor);
// Whether the ranges from first to last byte intersect.
bool may_overlap(const Tensor& a, const Tensor& b);
// Whether two elements, of one tensor or of two, share a byte. Exact.
bool elements_overlap(std::span<const Tensor> tensors);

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
