# frozen_string_literal: true

module DDPFFI
  # The calls of a Group on strings, whose lengths the receivers need not know. Results are binary.
  module ByteCalls
    # Returns every rank's value.
    def all_gather_bytes(value)
      mine = slices([value])
      BlockingCall.values(size) { |all| Raw.PG_allgather_bytes(handle, mine, size, nil, all) }
    end

    # Returns every rank's value on the root, and nil on the others.
    def gather_bytes(value, root: 0)
      mine = slices([value], root)
      count = rank == root ? size : 0
      all = BlockingCall.values(count) do |places|
        Raw.PG_gather_bytes(handle, mine, count, root, nil, places)
      end
      all if rank == root
    end

    # Returns the root's value. The others' is ignored.
    def broadcast_bytes(value, root: 0)
      mine = slices([rank == root ? value : ""], root)
      BlockingCall.value { |got| Raw.PG_broadcast_bytes(handle, mine, 1, root, nil, got) }
    end

    # Returns the root's values[r] on rank r. The others pass nil.
    def scatter_bytes(values, root: 0)
      all = slices(values || [], root)
      BlockingCall.value { |got| Raw.PG_scatter_bytes(handle, all, all.size, root, nil, got) }
    end

    # Sends a value, and waits until `recv_bytes` has received it.
    def send_bytes(value, to:, tag: 0)
      mine = or_refuse(:PG_refuse_send, to, tag) { Native::List.slices([value]) }
      BlockingCall.run { Raw.PG_send_bytes(handle, mine, 1, to, tag, nil) }
    end

    # Receives a value from a rank, by default from any. Returns it and the sender.
    def recv_bytes(from: nil, tag: 0)
      sender = FFI::MemoryPointer.new(:int64)
      from ||= Raw::DDP_ANY_SOURCE
      value = BlockingCall.value { |got| Raw.PG_recv_bytes(handle, 1, from, tag, nil, sender, got) }
      [value, sender.read_int64]
    end

    private

    def slices(values, *numbers)
      or_refuse { Native.numbers(numbers) && Native::List.slices(values) }
    end
  end
end
