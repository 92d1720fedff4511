# frozen_string_literal: true

module DDPFFI
  # Some of this rank's gradients, undivided, as a hook gets them. Its tensors are the library's
  # memory, so they work only inside the hook, on its thread and fiber, and not with `async`.
  class Bucket
    # Checks each use with the bucket.
    class LentTensor < Tensor
      def descriptor = @owner.call && super
      def lent? = true

      private

      def dense = @owner.call && super
    end
    private_constant :LentTensor
    private_class_method :new

    def initialize(handle)
      @handle = handle
      @fiber = Fiber.current
    end

    # The bucket's number, which is the same in every step.
    def index = Native.number(:GradBucket_index, @handle)

    # Whether this is the step's last bucket.
    def last? = Native.truth(:GradBucket_is_last, @handle)

    # All the gradients, end to end. What it holds after the hook becomes the gradients.
    def buffer = lent(:GradBucket_buffer)

    # The buffer's parts, by their parameters' names.
    def gradients
      name = FFI::MemoryPointer.new(:pointer)
      Array.new(Native.number(:GradBucket_parameter_count, @handle)) do |index|
        lent(:GradBucket_parameter, index, name)
        [Native.utf8(name.read_pointer.read_string), lent(:GradBucket_gradient, index)]
      end.to_h
    end

    private

    def end_loan = @fiber = nil

    def require_loan
      Fiber.current.equal?(@fiber) or raise ClosedError, "a bucket can be used only inside its hook"
    end

    def lent(function, *arguments)
      require_loan
      view = Raw::DdpTensorView.new
      Native.check(Direct.public_send(function, @handle, *arguments, view))
      memory = view[:memory]
      shape = memory[:ndim].zero? ? [] : memory[:shape].read_array_of_int64(memory[:ndim])
      dtype = Tensor.const_get(:DTYPES).key(memory[:dtype])
      LentTensor.wrap(memory[:data], shape, dtype:, owner: method(:require_loan))
    end
  end
end
