# frozen_string_literal: true

module DDPFFI
  # Takes steps that change its state, and goes on when ranks are lost or join. One thread at a time
  # may use it, but any may call `request_stop`, and so may a trap handler.
  class Job < Resource
    FREE = :Job_Free

    # Forms or joins a job, and returns once `state`, a hash from names to tensors, holds the job's
    # values. With no store, the launcher's variables give the store, the rank and the size. With a
    # store and no size, the process joins a running job.
    #
    # `step` is the step that the state is at. With fewer ranks than `min_size`, the job waits for
    # newcomers. It resumes from the folder `checkpoint`, and saves there every `checkpoint_every`
    # steps (1000). `settings` must be equal on all ranks. Other options are a Group's.
    def self.open(state, store: nil, rank: nil, size: nil, step: nil, min_size: nil,
                  checkpoint: nil, checkpoint_every: nil, settings: nil, **group_options, &user)
      group = Group.send(:convert, **group_options)
      given = Native.options(Raw::DdpJobOptions,
                             group: group.to_ptr, store: store&.handle, rank:, size:, step:,
                             min_size:, checkpoint: Native.text(checkpoint), checkpoint_every:,
                             settings: Native.text(settings))
      bound = Native.lasting(state)
      tensors = Native::List.named(bound)
      create(user, state.dup, bound) { |job| Raw.Job_New(tensors, tensors.size, given, job) }
    end
    private_class_method :new

    def initialize(handle, state, bound)
      super()
      @state = state
      @bound = bound
      own(handle)
    end

    # How many steps are finished.
    def steps = Native.number(:Job_step, handle)

    # The present group, which the job closes when it moves to another.
    def group
      present = Native.result(:uint64, :Job_group, handle)
      @group&.handle == present ? @group : @group = Group.send(:new, present, self)
    end

    # Yields the group for one attempt at the next step, which is applied whole or not at all. If a
    # rank is lost, the others regroup and this returns, perhaps with the step undone: loop on
    # `steps`. Any other exception undoes the step and is raised, and `break` undoes it too.
    def step
      call { Raw.Job_begin_step(handle) }
      begin
        yield group
        failure = 0
      rescue StandardError => e
        failure = Native.new_error(e)
      ensure
        abandon_step unless failure
      end
      call(e) { Raw.Job_end_step(handle, failure) }
    end

    # Every rank calls this. One runs the block, and all get its result if that is a String, or else
    # an empty one. If it raises, all raise. If that rank is lost, another runs it again.
    def on_one_rank
      bytes = nil
      function = BlockingCall.callback(:DdpJobFunction) do |_, result|
        value = yield
        bytes = Native::List.slices([value.is_a?(String) ? value : ""])
        result.put_bytes(0, bytes.to_ptr.get_bytes(0, Raw::DdpSlice.size))
      end
      require_state_in_place
      BlockingCall.value { |result| Raw.Job_on_one_rank(handle, function, nil, result) }
    end

    # Makes the job save as the present step ends, if it has a folder for that. That `step` then
    # raises InterruptedError on this rank, and the others go on.
    def request_stop = Native.check(Direct.Job_request_stop(handle))

    private

    def call(cause = nil, &)
      require_state_in_place
      BlockingCall.run(cause, &)
    end

    def abandon_step
      call { Raw.Job_end_step(handle, Native.interruption) }
    rescue Error
      nil
    end

    def require_state_in_place
      moved, = @state.find { |name, value| !Tensor.convert(value).same_memory?(@bound[name]) }
      return unless moved

      close
      raise InvalidArgumentError, "the job's tensor #{moved} has moved: change it in place"
    end
  end
end
