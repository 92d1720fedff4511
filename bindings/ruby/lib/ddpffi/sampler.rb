# frozen_string_literal: true

module DDPFFI
  # Shares out a data set in the order of torch's DistributedSampler.
  class Sampler
    TAILS = Native.choices("DDP_TAIL_")
    private_constant :TAILS

    # `tail` says what happens when the ranks cannot all have as many samples. With :pad the epoch's
    # first ones are repeated, with :drop the last are left out, and with :uneven some ranks have
    # one more.
    def initialize(samples, rank:, size:, seed: 0, shuffle: true, tail: :pad)
      @share = [samples, rank, size]
      @options = { seed:, skip_shuffle: Native.flag(!shuffle),
                   tail: Native.choose(TAILS, tail, "tail") }
    end

    # This rank's share of an epoch. `start` is how many samples all ranks together have already
    # taken in it. It sends nothing.
    def indices(epoch:, start: 0)
      given = Native.options(Raw::DdpShardOptions, epoch:, start:, **@options)
      length = Native.number(:ddpffi_shard_length, *@share, given)
      indices = FFI::MemoryPointer.new(:int64, length)
      Native.check(Direct.ddpffi_shard_indices(*@share, given, length, indices))
      indices.read_array_of_int64(length)
    end
  end
end
