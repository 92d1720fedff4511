# frozen_string_literal: true

module DDPFFI
  # A reduction: the sum of each rank's values times that rank's factor.
  PremulSum = Struct.new(:factor)

  # The calls of a Group on tensors. Each returns its output, or with `async: true` a Work at once.
  # `timeout` replaces the group's. `op` is :sum, :avg, :product, :min, :max, :band, :bor, :bxor or
  # a PremulSum.
  module Collectives
    OPS = Native.choices("DDP_").slice(*%i[sum avg product min max band bor bxor]).freeze
    private_constant :OPS

    # Replaces the tensor by its reduction over the ranks.
    def all_reduce(tensor, op = :sum, async: false, timeout: nil)
      submit(async, tensor) do |call|
        Direct.PG_allreduce(@handle, call.tensor(tensor), 1, number(op), options(timeout, op),
                            call.place)
      end
    end

    # Does an all-reduce of each tensor, in one call.
    def all_reduce_coalesced(tensors, op = :sum, async: false, timeout: nil)
      submit(async, tensors) do |call|
        Direct.PG_allreduce_coalesced(@handle, *call.tensors(tensors), number(op),
                                      options(timeout, op), call.place)
      end
    end

    # Replaces the tensor's values by the root's.
    def broadcast(tensor, root: 0, async: false, timeout: nil)
      submit(async, tensor) do |call|
        Direct.PG_broadcast(@handle, call.tensor(tensor), 1, root, options(timeout), call.place)
      end
    end

    # Does a broadcast of each tensor, in one call.
    def broadcast_coalesced(tensors, root: 0, async: false, timeout: nil)
      submit(async, tensors) do |call|
        Direct.PG_broadcast_coalesced(@handle, *call.tensors(tensors), 0, root, options(timeout),
                                      call.place)
      end
    end

    # Replaces the root's tensor by the reduction. The others' stay as they are.
    def reduce(tensor, op = :sum, root: 0, async: false, timeout: nil)
      submit(async, tensor) do |call|
        Direct.PG_reduce(@handle, call.tensor(tensor), root, number(op), options(timeout, op),
                         call.place)
      end
    end

    # Fills outputs[r] with rank r's input. Shapes may differ between ranks.
    def all_gather(outputs, input, async: false, timeout: nil)
      submit(async, outputs) do |call|
        Direct.PG_allgather(@handle, *call.tensors(outputs), call.tensor(input), options(timeout),
                            call.place)
      end
    end

    # Fills the output with all ranks' inputs, end to end.
    def all_gather_into_tensor(output, input, async: false, timeout: nil)
      submit(async, output) do |call|
        Direct.PG_allgather_into_tensor(@handle, call.tensor(output), call.tensor(input),
                                        options(timeout), call.place)
      end
    end

    # An all-gather to the root alone. The others pass nil for the outputs.
    def gather(outputs, input, root: 0, async: false, timeout: nil)
      submit(async, outputs) do |call|
        Direct.PG_gather(@handle, *call.tensors(outputs), call.tensor(input), root,
                         options(timeout), call.place)
      end
    end

    # Fills rank r's output with the root's inputs[r]. The others pass nil for the inputs.
    def scatter(output, inputs, root: 0, async: false, timeout: nil)
      submit(async, output) do |call|
        Direct.PG_scatter(@handle, call.tensor(output), *call.tensors(inputs), root,
                          options(timeout), call.place)
      end
    end

    # Fills rank r's output with the reduction of all ranks' inputs[r].
    def reduce_scatter(output, inputs, op = :sum, async: false, timeout: nil)
      submit(async, output) do |call|
        Direct.PG_reduce_scatter(@handle, call.tensor(output), *call.tensors(inputs), number(op),
                                 options(timeout, op), call.place)
      end
    end

    # A reduce-scatter of the equal parts of one input.
    def reduce_scatter_tensor(output, input, op = :sum, async: false, timeout: nil)
      submit(async, output) do |call|
        Direct.PG_reduce_scatter_tensor(@handle, call.tensor(output), call.tensor(input),
                                        number(op), options(timeout, op), call.place)
      end
    end

    # Sends inputs[r] to rank r, and fills outputs[r] from it.
    def all_to_all(outputs, inputs, async: false, timeout: nil)
      submit(async, outputs) do |call|
        Direct.PG_alltoall(@handle, *call.tensors(outputs), *call.tensors(inputs), options(timeout),
                           call.place)
      end
    end

    # An all-to-all of tensors cut into so many rows a rank, or else into equal parts.
    def all_to_all_single(output, input, output_rows: [], input_rows: [], async: false,
                          timeout: nil)
      submit(async, output) do |call|
        Direct.PG_alltoall_single(@handle, call.tensor(output), call.tensor(input),
                                  *counted(output_rows), *counted(input_rows), options(timeout),
                                  call.place)
      end
    end

    # Waits until every rank has called it.
    def barrier(async: false, timeout: nil)
      submit(async, nil) do |call|
        Direct.PG_barrier(@handle, options(timeout), call.place)
      end
    end

    # Sends the tensor, and waits until it has been received. Messages of one sender and tag arrive
    # in order.
    def send_tensor(tensor, to:, tag: 0, async: false, timeout: nil)
      submit(async, nil, [:PG_refuse_send, to, tag]) do |call|
        Direct.PG_send(@handle, call.tensor(tensor), to, tag, options(timeout), call.place)
      end
    end

    # Fills the tensor with a message from a rank, by default from any. Returns the sender.
    def recv_tensor(tensor, from: nil, tag: 0, async: false, timeout: nil)
      from ||= Raw::DDP_ANY_SOURCE
      submit(async, :sender, [:PG_refuse_recv, from, tag]) do |call|
        Direct.PG_recv(@handle, call.tensor(tensor), from, tag, options(timeout), nil, call.place)
      end
    end

    private

    def submit(async, output, message = nil)
      call = async ? Call.asynchronous : Call.blocking
      call.start(self) do
        yield call
      rescue StandardError => e
        refuse(e, *message) if call.place.read_uint64.zero?
        raise
      end
      return call.detach if async

      has_succeeded = call.progress
      has_succeeded = call.wait_for(Call::WAIT_MS) until has_succeeded
      output.equal?(:sender) ? call.sender : output
    ensure
      call&.finish(has_succeeded) unless async
    end

    # Takes the place of a call with invalid arguments, so that the peers do not wait for it.
    def refuse(error, function = :PG_refuse, *peer_and_tag)
      return unless peer_and_tag.all? { |n| n.is_a?(Integer) && n.bit_length < 64 }

      Direct.Error_Free(Direct.public_send(function, @handle, *peer_and_tag, Native.reason(error)))
    end

    def number(op)
      OPS[op] || (op.is_a?(PremulSum) ? Raw::DDP_PREMUL_SUM : Native.choose(OPS, op, "op"))
    end

    def counted(values) = [Native.numbers(values), values.size]

    def options(timeout, op = nil)
      premul_factor = Float(op.factor) if op.is_a?(PremulSum)
      return unless timeout || premul_factor

      Native.options(Raw::DdpCallOptions, timeout_ms: Native.milliseconds(timeout), premul_factor:)
    end
  end
end
