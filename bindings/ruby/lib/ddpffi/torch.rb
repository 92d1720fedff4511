# frozen_string_literal: true

require "torch"
require_relative "../ddpffi"
require_relative "torch/checkpoint"
require_relative "torch/distributed_data_parallel"

module DDPFFI
  # Lets every call take torch.rb's tensors, with no copy. They go as plain memory, so torch.rb's
  # libtorch need not be the one that the library's plug-in was built for.
  module TorchTensor
    def to_ddpffi
      if device.type != "cpu" || sparse? || quantized? || conj? || neg?
        raise UnsupportedError, "a torch.rb tensor must be dense, on the CPU, and not a lazy " \
                                "conjugate or negation"
      end

      # The alias keeps the memory even if this tensor is given other data.
      Tensor.wrap(FFI::Pointer.new(_data_ptr), shape, dtype:, strides: (stride unless contiguous?),
                                                      owner: detach)
    end

    Torch::Tensor.include(self)
  end
  private_constant :TorchTensor
end
