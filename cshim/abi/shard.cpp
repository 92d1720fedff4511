#include "ddp/shard.h"

#include "abi/boundary.h"

using namespace ddpffi;
using namespace ddpffi::abi;

DdpError* ddpffi_shard_length(int64_t sample_count, int64_t rank, int64_t size,
                              const DdpShardOptions* options, int64_t* length) {
  return guard_without_torch([&] {
    required(length, "length") = Shard(sample_count, rank, size, read_options(options)).length();
  });
}

DdpError* ddpffi_shard_indices(int64_t sample_count, int64_t rank, int64_t size,
                               const DdpShardOptions* options, int64_t length, int64_t* indices) {
  return guard_without_torch([&] {
    const Shard shard(sample_count, rank, size, read_options(options));
    require(length == shard.length(), "the shard's length is ", shard.length(), ", not ", length);
    require(indices != nullptr || length == 0, "indices is NULL");
    shard.fill({indices, static_cast<size_t>(length)});
    shard.announce_pass();
  });
}
