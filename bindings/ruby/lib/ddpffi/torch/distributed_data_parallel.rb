# frozen_string_literal: true

require "set"

module DDPFFI
  # Gives every rank's model the values of rank 0's. After a forward through it, the next backward
  # on that thread ends by averaging the gradients over the ranks.
  class DistributedDataParallel < Torch::NN::Module
    # torch.rb's backward keeps Ruby's lock, so a wait inside it would freeze other threads and
    # Ctrl-C. The sync therefore comes once it has returned.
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

    # Yields the wrapped model, and closes it afterwards.
    def self.wrap(model, group, **options)
      wrapped = new(model, group, **options)
      yield wrapped
    ensure
      wrapped&.close
    end

    attr_reader :model

    # Every rank calls this. The options are those of Reducer.
    def initialize(model, group, **options)
      super()
      @model = model
      @spares = {}
      @reducer = Reducer.new(*tensors, **options).attach(group)
    end

    def forward(...)
      Backward.due << self if Torch.grad_enabled? && !@accumulating
      @model.call(...)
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
      parameters, = present = tensors
      reached, missed = parameters.partition { |_, parameter| parameter.grad }
      @reducer.rebind(*present).mark_ready(*reached.map(&:first)).sync
      reached.each { |name, _| @spares.delete(name) }
      missed.each do |name, parameter|
        parameter.grad = @spares.delete(name) if @reducer.gradient?(name)
      end
    end

    # For ranks with different numbers of batches: see Reducer#join.
    def join(...) = @reducer.rebind(*tensors).join(...)

    def close
      Backward.due.delete(self)
      @reducer.close
    end

    private

    # They are listed for each sync, because `to`, `double` and their like replace every parameter.
    def tensors
      parameters = @model.named_parameters.uniq { |_, parameter| parameter.object_id }.to_h
      gradients = parameters.to_h { |name, value| [name, value.grad || spare(name, value)] }
      [parameters, gradients, @model.named_buffers(recurse: true).compact]
    end

    # Receives the mean if only other ranks have a gradient for the parameter.
    def spare(name, parameter)
      old = @spares[name]
      return old if old && old.dtype == parameter.dtype && old.shape == parameter.shape

      @spares[name] = Torch.empty_like(parameter.detach)
    end
  end
end
