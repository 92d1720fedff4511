# frozen_string_literal: true

module DDPFFI
  # One rank's end of a process group. Every rank makes the same collective calls in the same order.
  #
  # The options are `backend` (:auto, :shm, :gloo or :nccl), `timeout` (in seconds, for the
  # rendezvous and for each call; 30 minutes by default), `check` (false skips the comparison of
  # calls where that costs time) and `join_stock`. A subgroup's defaults are its parent's.
  class Group < Resource
    include Collectives
    include ByteCalls

    FREE = :PG_Free

    class << self
      # Blocks until all ranks have called it with the same store.
      def open(store, rank:, size:, **options, &user)
        given = convert(**options)
        create(user) { |group| Raw.PG_New(store.handle, rank, size, given, group) }
      end

      # Joins the job that `ddpffi run`, torchrun, mpirun or srun started this process in.
      def from_env(**options, &) = from_url("env://", **options, &)

      # Forms a group at "env://", "tcp://host:port" or "file:///path". A missing rank or size is
      # read from the URL's query, or else from the environment.
      def from_url(url, rank: -1, size: -1, **options, &user)
        given = convert(**options)
        create(user) { |group| Raw.PG_NewFromURL(Native.text(url), rank, size, given, group) }
      end

      # Waits until a running group calls `grow` with the same store.
      def join(store, **options, &user)
        given = convert(**options)
        create(user) { |group| Raw.PG_NewJoined(store.handle, given, group) }
      end

      private

      def convert(backend: nil, timeout: nil, check: true, join_stock: false)
        Native.options(Raw::DdpGroupOptions,
                       backend: Native.text(backend), timeout_ms: Native.milliseconds(timeout),
                       skip_check: Native.flag(!check), join_stock: Native.flag(join_stock))
      end
    end
    private_class_method :new

    attr_reader :rank, :size

    def initialize(handle, job = nil)
      super()
      @job = job
      job ? @handle = handle : own(handle, :PG_FreeInFinalizer)
      @rank = Native.number(:PG_rank, handle)
      @size = Native.number(:PG_size, handle)
    end

    # The backend that was chosen: :shm, :gloo or :nccl.
    def backend = Native.result(:pointer, :PG_backend, handle).read_string.to_sym

    # This rank's number among the group's ranks on its host, and their count.
    def local_rank = Native.number(:PG_local_rank, handle)
    def local_size = Native.number(:PG_local_size, handle)

    # Each rank's number in the group that the first split started from.
    def global_ranks = Array.new(size) { |rank| Native.number(:PG_global_rank, handle, rank) }

    # The ranks of the old group that a shrunk group lacks.
    def lost_ranks
      ranks = FFI::MemoryPointer.new(:pointer)
      count = Native.number(:PG_lost_ranks, handle, ranks)
      count.zero? ? [] : ranks.read_pointer.read_array_of_int64(count)
    end

    # Whether the group has failed, or this rank has heard that a peer has.
    def failed? = Native.truth(:PG_has_failed, handle)

    # What this rank has done in the group, as JSON.
    def stats = Native.utf8(Native.take_bytes(Native.result(:uint64, :PG_stats, handle)))

    # A collective in which the ranks of each color form a group, ordered by key and then by rank. A
    # color of nil gives nil.
    def split(color, key: 0, **options, &user)
      color ||= -1
      given = or_refuse { Native.numbers([color, key]) && Group.send(:convert, **options) }
      derive(user) { |group| Raw.PG_NewSplit(handle, color, key, given, group) }
    end

    # A collective in which these ranks form a group, in this order. The others get nil.
    def subgroup(ranks, **options, &user)
      members, given = or_refuse { [counted(ranks.to_a), Group.send(:convert, **options)] }
      derive(user) { |group| Raw.PG_NewSubgroup(handle, *members, given, group) }
    end

    # A group of the surviving ranks, each of which calls this once. A rank that is silent for
    # `timeout` is left out. The default is the group's timeout and 2 seconds.
    def shrink(timeout: nil, &user)
      derive(user) { |group| Raw.PG_NewShrunk(handle, Native.milliseconds(timeout), group) }
    end

    # A collective that admits the processes that wait in Group.join. It gives the group to use from
    # now on, or nil if none waits.
    def grow(store, &user)
      place = or_refuse { store.handle }
      derive(user) { |group| Raw.PG_NewGrown(handle, place, group) }
    end

    # Ends blocked and pending calls with AbortedError, here and on the peers.
    def abort = Native.check(Direct.PG_abort(handle))

    # Lets pending work finish, and leaves the group. It raises the error of work that failed with
    # nobody waiting for it.
    def close
      raise InvalidArgumentError, "this group belongs to a job: close the job" if @job

      super
    end

    def inspect = "#<DDPFFI::Group rank #{rank} of #{size}#{", closed" if closed?}>"

    private

    def derive(user, &) = Group.send(:create, user, &)

    def or_refuse(*message)
      yield
    rescue StandardError => e
      refuse(e, *message)
      raise
    end

    # The block's own exception explains why work was lost, so it must not be replaced.
    def close_after_error
      free(:PG_FreeAfterError)
    rescue Error
      nil
    end
  end
end
