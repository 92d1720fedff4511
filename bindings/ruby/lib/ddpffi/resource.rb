# frozen_string_literal: true

module DDPFFI
  # An object that owns a handle. Each method that makes one also takes a block, and then yields the
  # object, closes it afterwards, and returns the block's value.
  class Resource
    class << self
      private

      # Makes an object from the handle that the block's call gives, or nil if that is NULL.
      def create(user, *arguments)
        place = FFI::MemoryPointer.new(:uintptr_t)
        begin
          BlockingCall.run { yield place }
          made = new(place.read_uint64, *arguments) unless place.read_uint64.zero?
        ensure
          # An interrupt can come just as the call succeeds.
          Direct.Error_Free(Raw.public_send(self::FREE, place.read_uint64)) unless made
        end
        lend(made, user)
      end

      def lend(resource, user)
        return resource unless user

        begin
          user.call(resource)
        rescue Exception => e # rubocop:disable Lint/RescueException
          resource&.send(:close_after_error) unless e.is_a?(SystemExit) && e.success?
          raise
        ensure
          resource&.close
        end
      end

      def finalizer(free, handle) = proc { Direct.Error_Free(Raw.public_send(free, handle)) }
    end

    # The handle, for calls through Raw. This object goes on owning it.
    attr_reader :handle

    def closed? = @closed ? true : false

    # Frees the object. Closing it again does nothing.
    def close = free(self.class::FREE)

    def inspect = "#<#{self.class}#{" closed" if closed?}>"

    private

    def own(handle, free = self.class::FREE)
      @handle = handle
      ObjectSpace.define_finalizer(self, Resource.send(:finalizer, free, handle))
    end

    def initialize_copy(_) = raise(TypeError, "a #{self.class} cannot be copied")

    def free(function)
      return if closed?

      @closed = true
      BlockingCall.run { Raw.public_send(function, handle) } if handle
      nil
    end

    def close_after_error = close
  end
end
