// Carries out a valid CPU request on a transport, whatever its tensors' layouts.
#pragma once

#include "collective/request.h"
#include "tensor/layout.h"

namespace ddpffi {

void run_collective(Transport& transport, Call& call, const Request& request);

// Every rank calls with bytes of any length, and gets everyone's.
std::vector<std::string> all_gather_bytes(Transport& transport, Call& call, std::string mine);

// The steps that an Operation chooses from.
class Runner {
 public:
  // Where an input and an output may be the same memory without a copy being needed.
  enum InPlace : uint8_t { kOwnTensor, kPartOfWhole, kNowhere };

  // A request's inputs and outputs as dense bytes that do not overlap.
  class OutOfPlace {
   public:
    explicit OutOfPlace(const Runner& runner, InPlace in_place = kOwnTensor);
    void write_back() const;

    SmallVector<Bytes, 4> outputs;
    SmallVector<Bytes, 4> inputs;

   private:
    SmallVector<Dense, 4> dense_outputs_;
    SmallVector<Dense, 4> dense_inputs_;
  };

  Runner(Transport& transport, Call& call, const Request& request);

  Reduction reduction() const { return reduction(request.any_tensor()->dtype); }
  std::vector<Bytes> parts(Bytes whole) const { return equal_parts(whole, size_); }

  void all_reduce();
  void reduce();
  void broadcast();
  void run_coalesced();
  void all_to_all_single();

  Transport& transport;
  Call& call;
  const Request& request;

 private:
  Reduction reduction(Dtype dtype, int64_t replicas = 1) const;
  void all_reduce_replicas();
  bool is_in_place(const Tensor& input, const Tensor& output, InPlace allowed) const;
  std::vector<Bytes> split(Bytes whole, const Tensor& tensor,
                           const std::vector<int64_t>& splits) const;

  const int64_t rank_;
  const int64_t size_;
  std::vector<double> factors_;
};

}  // namespace ddpffi
