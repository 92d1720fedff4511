# frozen_string_literal: true

require "ffi"

# Collectives on arrays of floats. DDPFFI_LIBRARY gives the library's path, if the loader needs it.
module Ddpffi
  # A failure that the library reported, with its DdpErrorCode and the ranks at fault.
  class Error < StandardError
    attr_reader :code, :ranks

    def initialize(handle)
      @code = C.Error_code(handle)
      @ranks = Array.new(C.Error_rank_count(handle)) { |index| C.Error_rank(handle, index) }
      super("ddpffi error #{@code}: #{C.Error_message(handle)}")
    end
  end

  # The part of ddpffi.h that is used here.
  module C
    extend FFI::Library
    ffi_lib ENV.fetch("DDPFFI_LIBRARY", "libddpffi.so.1")

    FLOAT32 = 0x12002
    OPS = { sum: 0, avg: 1 }.freeze

    class Tensor < FFI::Struct
      layout :kind, :int32, :flags, :int32, :data, :pointer, :dtype, :int32, :ndim, :int32,
             :shape, :pointer, :strides, :pointer, :device_type, :int32, :device_id, :int32
    end

    # A struct may stop short of the library's: the rest takes its defaults.
    class GroupOptions < FFI::Struct
      layout :struct_size, :int64, :timeout_ms, :int64, :backend, :pointer
    end

    attach_function :Error_code, [:pointer], :int32
    attach_function :Error_message, [:pointer], :string
    attach_function :Error_rank_count, [:pointer], :int64
    attach_function :Error_rank, %i[pointer int64], :int64
    attach_function :Error_Free, [:pointer], :void
    attach_function :ddpffi_set_interrupt_check, %i[pointer pointer pointer], :pointer
    attach_function :PG_rank, %i[pointer pointer], :pointer
    attach_function :PG_size, %i[pointer pointer], :pointer
    attach_function :PG_backend, %i[pointer pointer], :pointer
    # `blocking` releases the interpreter lock for the call.
    attach_function :PG_NewFromEnv, %i[pointer pointer], :pointer, blocking: true
    attach_function :PG_Free, [:pointer], :pointer, blocking: true
    attach_function :PG_allreduce, %i[pointer pointer int64 int32 pointer pointer], :pointer,
                    blocking: true
    attach_function :PG_broadcast, %i[pointer pointer int64 int64 pointer pointer], :pointer,
                    blocking: true

    # Runs a call and raises its error. Ctrl-C, Timeout and Thread#raise are held back meanwhile, so
    # that they never unwind through the library; the check below sees them and ends the wait.
    def self.call(name, *arguments)
      Thread.handle_interrupt(Object => :never) do
        error = public_send(name, *arguments)
        raise Error, error unless error.null?
      ensure
        Error_Free(error) if error
      end
    end

    # As `call`, for a function whose last argument receives a result of this type.
    def self.result(type, name, *arguments)
      place = FFI::MemoryPointer.new(type)
      call(name, *arguments, place)
      place.read(type)
    end

    INTERRUPT_CHECK = FFI::Function.new(:int32, [:pointer]) { Thread.pending_interrupt? ? 1 : 0 }
    call(:ddpffi_set_interrupt_check, INTERRUPT_CHECK, nil, nil)
    # Ruby's own handler of Ctrl-C raises in a way that cannot be held back.
    earlier = trap("INT") { Thread.main.raise(Interrupt) }
    trap("INT", earlier) unless earlier == "DEFAULT"
    at_exit { call(:ddpffi_set_interrupt_check, nil, nil, nil) }
  end
  private_constant :C

  # One rank's end of a process group.
  class Group
    # Joins the job that a launcher started this process in, for the length of the block.
    def self.from_env(backend: "auto")
      options = C::GroupOptions.new
      options[:struct_size] = options.size
      options[:backend] = FFI::MemoryPointer.from_string(backend)
      handle = C.result(:pointer, :PG_NewFromEnv, options)
      yield new(handle)
    ensure
      C.call(:PG_Free, handle) if handle
    end
    private_class_method :new

    def initialize(handle)
      @handle = handle
    end

    def rank = C.result(:int64, :PG_rank, @handle)
    def size = C.result(:int64, :PG_size, @handle)
    def backend = C.result(:pointer, :PG_backend, @handle).read_string

    # Returns the values combined with those of the other ranks, by :sum or :avg.
    def all_reduce(values, op) = in_place(:PG_allreduce, values, C::OPS.fetch(op))
    # Returns the root's values.
    def broadcast(values, root) = in_place(:PG_broadcast, values, root)

    private

    def in_place(name, values, argument)
      tensor = C::Tensor.new
      tensor[:data] = data = FFI::MemoryPointer.new(:float, values.size).write_array_of_float(values)
      tensor[:dtype] = C::FLOAT32
      tensor[:ndim] = 1
      tensor[:shape] = FFI::MemoryPointer.new(:int64).write_int64(values.size)
      C.call(name, @handle, tensor, 1, argument, nil, nil)
      data.read_array_of_float(values.size)
    end
  end
end
