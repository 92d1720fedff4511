# frozen_string_literal: true

module DDPFFI
  # Makes a call that can wait on a helper thread, while the caller waits in Ruby. A signal's
  # exception can be raised in the main thread at any time, and must never unwind the library's
  # frames, so no thread of the program's may run Ruby code beneath the library.
  class BlockingCall
    # The interrupt check is `pthread_getspecific`, with a key that only one helper has set. So it
    # ends that helper's wait alone, and runs no Ruby code on the other threads that wait.
    module Keys
      extend FFI::Library
      ffi_lib FFI::Library::CURRENT_PROCESS
      attach_function :pthread_key_create, %i[pointer pointer], :int
      attach_function :pthread_key_delete, [:uint], :int
      attach_function :pthread_setspecific, %i[uint uintptr_t], :int
      CHECK = ffi_libraries.first.find_function("pthread_getspecific")
      # The process has one interrupt check.
      LOCK = Mutex.new
    end

    class << self
      # The block makes a call through Raw and returns its error. It also keeps the arguments alive.
      # `cause` is an exception that the call has been given as its failure.
      def run(cause = nil, &) = new(cause).run(&)

      # The same for a call whose last parameter, which the block gets, receives a value.
      def result(type)
        place = FFI::MemoryPointer.new(type)
        run { yield place }
        place.read(type)
      end

      # The same for a call that gives so many values of bytes.
      def values(count)
        places = FFI::MemoryPointer.new(:uintptr_t, count)
        run { yield places }
        places.read_array_of_uint64(count).map { |handle| Native.take_bytes(handle) }
      end

      def value(&) = values(1, &).first

      # A C function for the library to call during `run`. The block runs on the caller's thread.
      def callback(type, &block)
        parameters, result = Raw::CALLBACKS.fetch(type)
        FFI::Function.new(result, parameters) do |*arguments|
          Thread.current[:ddpffi_call].hand_over { block.call(*arguments) }
        end
      end
    end

    def initialize(cause)
      @failure = cause
      @tasks = Queue.new
      @replies = Queue.new
      place = FFI::MemoryPointer.new(:uint)
      errno = Keys.pthread_key_create(place, nil)
      raise SystemCallError.new("pthread_key_create", errno) unless errno.zero?

      @key = place.read_uint
    end

    def run(&call)
      # The helper inherits the mask.
      Thread.handle_interrupt(Object => :never) { @helper = Thread.new { help(call) } }
      while (task = @tasks.pop)
        @replies << attempt(task)
      end
      Native.check(@helper.value, @failure)
    ensure
      cancel unless @helper.nil? || @tasks.closed?
      Keys.pthread_key_delete(@key)
    end

    def hand_over(&task)
      @tasks << task
      @replies.pop || Native.interruption
    end

    private

    def help(call)
      Thread.current.report_on_exception = false
      Thread.current[:ddpffi_call] = self
      Keys.pthread_setspecific(@key, 1)
      call.call
    ensure
      @tasks.close
    end

    def attempt(task)
      task.call
      0
    rescue StandardError => e
      @failure = e
      Native.new_error(e)
    end

    def cancel
      @replies.close
      Keys::LOCK.synchronize do
        Direct.ddpffi_set_interrupt_check(Keys::CHECK, FFI::Pointer.new(@key), nil)
        Direct.Error_Free(@helper.value)
      ensure
        Direct.ddpffi_set_interrupt_check(nil, nil, nil)
      end
    end
  end
  private_constant :BlockingCall
end
