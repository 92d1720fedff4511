# frozen_string_literal: true

require "torch"
require "ddpffi/tensor_address"
require_relative "library"

# Data-parallel training for torch.rb.
module Ddpffi
  # One rank's end of a job.
  class ProcessGroup
    attr_reader :handle, :rank, :size

    # Joins the job that a launcher started this process in, for the length of the block.
    def self.from_env
      handle = Library.result(:PG_NewFromEnv, nil)
      yield new(handle)
    ensure
      Library.call(:PG_Free, handle) if handle
    end

    def initialize(handle)
      @handle = handle
      @rank = Library.result(:PG_rank, handle)
      @size = Library.result(:PG_size, handle)
    end

    # This rank's share of the samples 0...count, shuffled anew for each epoch.
    def shard(count, epoch:, seed: 0)
      # A DdpShardOptions that stops after its third field.
      options = Library.copy([24, seed, epoch].pack("q3"))
      length = Library.result(:ddpffi_shard_length, count, rank, size, options)
      Library.results(length, :ddpffi_shard_indices, count, rank, size, options, length)
    end
  end

  # Gives every rank's model the values of rank 0's. After a forward through it, the next backward
  # on that thread ends by averaging the gradients over the ranks.
  class DistributedDataParallel < Torch::NN::Module
    TENSOR_ATEN = 1
    private_constant :TENSOR_ATEN

    attr_reader :model

    # Yields the wrapped model, and closes it afterwards.
    def self.wrap(model, group)
      wrapped = new(model, group)
      yield wrapped
    ensure
      wrapped&.close
    end

    def initialize(model, group)
      super()
      @model = model
      @bound = named_tensors
      @reducer = described(@bound) { |*lists| Library.result(:DDP_New, group.handle, *lists, nil) }
      # Backward keeps Ruby's lock, so a wait inside it would freeze other threads and Ctrl-C.
      Library.call(:DDP_set_sync_enabled, @reducer, 0)
    end

    def forward(*inputs, **options)
      rebind
      Backward.due << self if Torch.grad_enabled? && !@accumulating
      @model.call(*inputs, **options)
    end

    # Forwards and backwards in the block only accumulate. The next one outside averages the total.
    def no_sync
      before = @accumulating
      @accumulating = true
      yield
    ensure
      @accumulating = before
    end

    # What the end of backward does. A rank that skips a backward calls this instead.
    def sync
      Backward.due.delete(self)
      Library.call(:DDP_set_sync_enabled, @reducer, 1)
      Library.call(:DDP_sync, @reducer)
    ensure
      Library.call(:DDP_set_sync_enabled, @reducer, 0)
    end

    def close
      Backward.due.delete(self)
      Library.call(:DDP_Free, @reducer) if @reducer
      @reducer = nil
    end

    private

    # Unlike `named_parameters`, `named_buffers` does not recurse by default.
    def named_tensors = [@model.named_parameters, @model.named_buffers(recurse: true).compact]

    # `to`, `float` and their like replace every parameter, so the reducer must hear of the new ones.
    def rebind
      current = named_tensors
      changes = current.zip(@bound).map do |now, before|
        (now.keys | before.keys).reject { |name| now[name].equal?(before[name]) }
                                .to_h { |name| [name, now[name]] }
      end
      described(changes) { |*lists| Library.call(:DDP_rebind, @reducer, *lists) } if changes.any?(&:any?)
      @bound = current
    end

    # Yields an array of DdpNamedTensor and its count, for each hash. A nil tensor is forgotten.
    def described(hashes)
      names = []
      lists = hashes.flat_map do |tensors|
        structs = tensors.map do |name, tensor|
          names << Library.copy(name.to_s)
          [names.last.to_i, TENSOR_ATEN, 0, tensor ? Ddpffi.tensor_address(tensor) : 0].pack("QllQx32")
        end
        [Library.copy(structs.join), structs.size]
      end
      yield(*lists)
    ensure
      names.each(&:call_free)
    end
  end

  # Syncs once torch.rb's backward has returned, when Ruby's lock can be released.
  module Backward
    def self.due = Thread.current[:ddpffi_due] ||= Set.new.compare_by_identity

    def backward(...)
      super
      Backward.due.to_a.each(&:sync)
      nil
    end

    Torch::Tensor.prepend(self)
  end
  private_constant :Backward
end
