# frozen_string_literal: true

require_relative "ddpffi/raw"
require_relative "ddpffi/errors"
require_relative "ddpffi/native"
require_relative "ddpffi/blocking_call"
require_relative "ddpffi/resource"
require_relative "ddpffi/tensor"
require_relative "ddpffi/store"
require_relative "ddpffi/work"
require_relative "ddpffi/collectives"
require_relative "ddpffi/byte_calls"
require_relative "ddpffi/group"
require_relative "ddpffi/sampler"
require_relative "ddpffi/bucket"
require_relative "ddpffi/reducer"
require_relative "ddpffi/job"

# Makes a Ruby program a rank of a distributed job, beside ranks in Ruby or any other language.
#
# Other threads run while a call waits, and Ctrl-C, Timeout and Thread#raise end the wait. An
# interrupted collective or message aborts its group, since the ranks are then out of step.
module DDPFFI
  class << self
    # The version of the loaded library's C ABI.
    def abi_version = Direct.ddpffi_abi_version

    # The launcher's number for this process among the ranks of its host, or nil.
    def local_rank = Native.rank_or_nil(:ddpffi_local_rank)

    # How many ranks the launcher has started on all hosts, or nil.
    def world_size = Native.rank_or_nil(:ddpffi_world_size)
  end

  # Ruby frees all tensors as it exits, so pending work must end first.
  at_exit do
    ending = $! # rubocop:disable Style/SpecialGlobalVars
    status = ending.is_a?(SystemExit) ? ending.status : Native.flag(ending)
    BlockingCall.run { Raw.ddpffi_prepare_exit(status) }
  rescue AbortedError
    exit(1) if status.zero?
  end
end
