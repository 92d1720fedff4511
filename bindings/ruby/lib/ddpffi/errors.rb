# frozen_string_literal: true

module DDPFFI
  # A failure of a call. Each code of ddpffi.h has a subclass.
  class Error < StandardError
    CODE = Raw::DDP_ERROR_INTERNAL

    # The ranks at fault, ascending.
    attr_reader :ranks
    # The call in which the error arose, or "".
    attr_reader :operation
    # The operating system's number for a SystemError, or nil.
    attr_reader :errno

    def initialize(message = nil, ranks: [], operation: "", errno: nil, bystander: false)
      super(message)
      @ranks = ranks
      @operation = operation
      @errno = errno
      @bystander = bystander
    end

    # The DdpErrorCode.
    def code = self.class::CODE

    # Whether this rank only suffers from another's fault.
    def bystander? = @bystander
  end

  # This rank refused an argument.
  class InvalidArgumentError < Error
    CODE = Raw::DDP_ERROR_INVALID_ARGUMENT
  end

  # The object was closed, or inherited through a fork.
  class ClosedError < Error
    CODE = Raw::DDP_ERROR_CLOSED
  end

  # Not possible in this build, on this backend or for this dtype.
  class UnsupportedError < Error
    CODE = Raw::DDP_ERROR_UNSUPPORTED
  end

  # The ranks made different calls. Nothing was written, and the group still works.
  class MismatchError < Error
    CODE = Raw::DDP_ERROR_MISMATCH
  end

  # A wait ran out.
  class TimeoutError < Error
    CODE = Raw::DDP_ERROR_TIMEOUT
  end

  # A rank or the store's server died, left or is unreachable.
  class PeerLostError < Error
    CODE = Raw::DDP_ERROR_PEER_LOST
  end

  # A job has stopped as it was asked to.
  class InterruptedError < Error
    CODE = Raw::DDP_ERROR_INTERRUPTED
  end

  # Some rank called `abort`, or was interrupted in a collective.
  class AbortedError < Error
    CODE = Raw::DDP_ERROR_ABORTED
  end

  # The operating system refused something: a port, a file, memory.
  class SystemError < Error
    CODE = Raw::DDP_ERROR_SYSTEM
  end

  # A block that another rank gave to the library raised.
  class CallbackError < Error
    CODE = Raw::DDP_ERROR_CALLBACK
  end

  # Anything else.
  class InternalError < Error
    CODE = Raw::DDP_ERROR_INTERNAL
  end
end
