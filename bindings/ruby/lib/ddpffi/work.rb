# frozen_string_literal: true

module DDPFFI
  # A call on tensors. The library always runs it as work, so that the caller can wait in short
  # steps, between which Ruby raises interrupts outside the library's frames.
  class Call
    WAIT_MS = 50
    # The asynchronous calls that may still be running. This keeps their tensors from the collector.
    PENDING = {}.compare_by_identity
    # The same for all objects that have served blocking calls. They are reused, since making one
    # would cost more than a small collective does.
    BLOCKING = [] # rubocop:disable Style/MutableConstant
    IDLE = [] # rubocop:disable Style/MutableConstant

    @next_sweep = 0

    class << self
      # Lets go of the calls that have ended, seldom enough to cost a constant time for each.
      def sweep
        return if PENDING.size < @next_sweep

        PENDING.keys.select(&:completed?).each { |call| PENDING.delete(call) }
        @next_sweep = 2 * PENDING.size
      end

      def blocking = IDLE.pop || new(false).tap { |call| BLOCKING << call }
      def asynchronous = new(true).tap { |call| PENDING[call] = true }

      def finalizer(handle) = proc { Direct.Error_Free(Direct.Work_Free(handle)) }
    end

    # Receives the work's handle.
    attr_reader :place

    def initialize(async)
      @async = async
      @tensors = []
      @place = FFI::MemoryPointer.new(8)
      @has_ended = FFI::MemoryPointer.new(4)
      @handle = 0
    end

    def tensor(value) = borrow(value).descriptor

    # The list and its length.
    def tensors(values)
      list = Native::List.tensors((values || []).map { |value| borrow(value) })
      [list, list.size]
    end

    # The block starts the work, and returns the library's error.
    def start(group)
      @group = group
      error = yield
      Native.check(error) if error != 0
    ensure
      @handle = @place.read_uint64
      release if @async && !started?
    end

    def started? = @handle != 0

    # Returns whether the work has ended, or raises its error.
    def wait_for(milliseconds)
      Native.check(Raw.Work_wait_for(@handle, milliseconds, @has_ended))
      @has_ended.read_int32 != 0
    end

    # The same with no wait for peers that are late. It saves waking the library's thread.
    def progress
      error = Raw.Work_progress(@handle, @has_ended)
      Native.check(error) if error != 0
      @has_ended.read_int32 != 0
    end

    def sender = Native.number(:Work_source_rank, @handle)

    def completed?
      started? && Native.truth(:Work_is_completed, @handle)
    rescue ClosedError
      true
    end

    def release = PENDING.delete(self)

    # Ends a blocking call. If its wait was interrupted, the ranks are out of step.
    def finish(has_succeeded)
      # An interrupt may have cut `start` short.
      @handle = @place.read_uint64 unless has_succeeded
      if @handle != 0
        abort unless has_succeeded || completed?
        Direct.Work_Free(@handle)
      end
      @tensors.clear
      @group = nil
      @place.write_uint64(@handle = 0)
      IDLE << self
    end

    def detach
      ObjectSpace.define_finalizer(self, Call.finalizer(@handle))
      Call.sweep
      Work.send(:new, self)
    end

    private

    def abort
      Direct.Error_Free(Direct.PG_abort(@group.handle))
      Thread.handle_interrupt(Object => :never) { Direct.Error_Free(Raw.Work_wait(@handle, 0)) }
    end

    def borrow(value)
      tensor = value.instance_of?(Tensor) ? value : Tensor.convert(value)
      if @async && tensor.lent?
        raise InvalidArgumentError, "a bucket's tensor can be used only in blocking calls"
      end

      @tensors << tensor
      tensor
    end
  end
  private_constant :Call

  # A call that has been started. Leave its tensors alone until it has ended. Work that is dropped
  # goes on, and if it fails, a later call on the group or its `close` raises the error.
  class Work
    private_class_method :new

    def initialize(call)
      @call = call
    end

    # Waits for the call to end, and raises its error. Returns false if `timeout` seconds run out
    # first, and otherwise true. An interrupt leaves the call pending.
    def wait(timeout: nil)
      deadline = timeout && (now + Native.milliseconds(timeout))
      @call.progress unless timeout
      until @call.wait_for(deadline ? (deadline - now).clamp(0, Call::WAIT_MS) : Call::WAIT_MS)
        return false if deadline && now >= deadline
      end
      @call.release
      true
    end

    # Whether the call has ended, well or badly.
    def completed? = @call.completed?

    # Waits for a receive to end, and returns the sender.
    def source = wait && @call.sender

    def inspect = "#<DDPFFI::Work #{completed? ? "completed" : "pending"}>"

    private

    def now = Process.clock_gettime(Process::CLOCK_MONOTONIC, :millisecond)
  end
end
