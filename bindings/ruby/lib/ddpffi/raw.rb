# frozen_string_literal: true

require "ffi"
require_relative "generated"

module DDPFFI
  # All of ddpffi.h under its own names. That header is the reference. Handles are integers, every
  # call releases Ruby's lock, and nothing checks a pointer or keeps memory alive.
  module Raw
    extend FFI::Library

    path = ENV.fetch("DDPFFI_LIBRARY", "").strip
    LIBRARY = path.empty? ? "libddpffi.so.1" : path
    begin
      ffi_lib LIBRARY
    rescue LoadError => e
      raise LoadError, "#{e.message}\nSet DDPFFI_LIBRARY to what `ddpffi config --library` prints."
    end

    attach_function :ddpffi_abi_version, [], :int32
    if ddpffi_abi_version < DDP_ABI_VERSION
      raise LoadError, "#{LIBRARY} has ABI version #{ddpffi_abi_version}, " \
                       "but this gem needs #{DDP_ABI_VERSION}"
    end
    FUNCTIONS.except(:ddpffi_abi_version).each do |name, signature|
      attach_function name, *signature, blocking: true
    end
  end

  # The same functions for calls that never wait. They keep Ruby's lock, which is faster.
  module Direct
    extend FFI::Library
    ffi_lib Raw::LIBRARY
    Raw::FUNCTIONS.each { |name, signature| attach_function name, *signature }
  end
  private_constant :Direct
end
