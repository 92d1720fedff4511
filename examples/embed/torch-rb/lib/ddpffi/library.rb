# frozen_string_literal: true

require "fiddle/import"

module Ddpffi
  # A failure that the library reported, with its DdpErrorCode and the ranks at fault.
  class Error < StandardError
    attr_reader :code, :ranks

    def initialize(message, code, ranks)
      super(message)
      @code = code
      @ranks = ranks
    end
  end

  # The part of ddpffi.h that is used here. Fiddle releases Ruby's lock for each call. Handles are
  # integers, and structs are packed strings.
  module Library
    extend Fiddle::Importer
    dlload ENV.fetch("DDPFFI_LIBRARY", "libddpffi.so.1")

    extern "int32_t Error_code(uintptr_t)"
    extern "const char* Error_message(uintptr_t)"
    extern "int64_t Error_rank_count(uintptr_t)"
    extern "int64_t Error_rank(uintptr_t, int64_t)"
    extern "void Error_Free(uintptr_t)"
    extern "uintptr_t ddpffi_set_interrupt_check(uintptr_t, void*, void*)"
    extern "uintptr_t ddpffi_shard_length(int64_t, int64_t, int64_t, void*, void*)"
    extern "uintptr_t ddpffi_shard_indices(int64_t, int64_t, int64_t, void*, int64_t, void*)"
    extern "uintptr_t PG_NewFromEnv(void*, void*)"
    extern "uintptr_t PG_rank(uintptr_t, void*)"
    extern "uintptr_t PG_size(uintptr_t, void*)"
    extern "uintptr_t PG_Free(uintptr_t)"
    extern "uintptr_t DDP_New(uintptr_t, void*, int64_t, void*, int64_t, void*, void*)"
    extern "uintptr_t DDP_rebind(uintptr_t, void*, int64_t, void*, int64_t)"
    extern "uintptr_t DDP_set_sync_enabled(uintptr_t, int32_t)"
    extern "uintptr_t DDP_sync(uintptr_t)"
    extern "uintptr_t DDP_Free(uintptr_t)"

    class << self
      # Raises the call's error. An interrupt is held back until the check below has ended the wait.
      def call(name, *arguments)
        Thread.handle_interrupt(Object => :never) do
          error = public_send(name, *arguments)
          next if error.zero?

          ranks = Array.new(Error_rank_count(error)) { |index| Error_rank(error, index) }
          failure = Error.new(Error_message(error).to_s, Error_code(error), ranks)
          Error_Free(error)
          raise failure
        end
      end

      # As `call`, for a function whose last argument receives so many 64-bit integers.
      def results(count, name, *arguments)
        place = copy("\0" * (8 * count))
        call(name, *arguments, place)
        place[0, 8 * count].unpack("q*")
      end

      def result(name, *arguments) = results(1, name, *arguments).first

      # Memory that Ruby's collector never moves. It ends with a NUL.
      def copy(bytes)
        Fiddle::Pointer.malloc(bytes.bytesize + 1, Fiddle::RUBY_FREE).tap do |memory|
          memory[0, memory.size] = "#{bytes}\0"
        end
      end
    end

    INTERRUPT_CHECK = Fiddle::Closure::BlockCaller.new(Fiddle::TYPE_INT, [Fiddle::TYPE_VOIDP]) do
      Thread.pending_interrupt? ? 1 : 0
    end
    call(:ddpffi_set_interrupt_check, INTERRUPT_CHECK.to_i, nil, nil)
    at_exit { call(:ddpffi_set_interrupt_check, 0, nil, nil) }
    # The Interrupt that Ruby's default handler raises cannot be held back.
    handler = trap("INT") { Thread.main.raise(Interrupt) }
    trap("INT", handler) unless handler == "DEFAULT"
  end
  private_constant :Library
end
