# frozen_string_literal: true

module DDPFFI
  # Averages the gradients that your own backward pass writes. One thread at a time may use it.
  class Reducer < Resource
    FREE = :DDP_Free
    HOOKS = Native.choices("DDP_HOOK_")
    DIVERGENCES = Native.choices("DDP_DIVERGENCE_")
    private_constant :HOOKS, :DIVERGENCES

    # As `new`, for the length of a block.
    def self.open(*tensors, **options, &user) = lend(new(*tensors, **options), user)

    # Takes hashes from names to tensors, and sends nothing: call `attach` next. Each sync copies
    # the buffers from rank 0. `hook` is a built-in one's name, such as :fp16_compress, or something
    # to call with the group and a Bucket. `on_divergence` is :raise, :warn or :ignore.
    def initialize(parameters, gradients, buffers = {}, hook: :allreduce, bucket_cap_bytes: nil,
                   broadcast_buffers: true, init_sync: true, on_divergence: :default)
      super()
      @hook = hook.respond_to?(:call) ? hook : Native.choose(HOOKS, hook, "hook")
      @options = Native.options(
        Raw::DdpReducerOptions,
        bucket_cap_bytes:, on_divergence: Native.choose(DIVERGENCES, on_divergence, "choice"),
        skip_buffer_broadcast: Native.flag(!broadcast_buffers),
        skip_init_broadcast: Native.flag(!init_sync)
      )
      @lock = Mutex.new
      rebind(parameters, gradients, buffers)
    end

    # Uses these tensors from now on. A gradient that is new starts unmarked.
    def rebind(parameters, gradients, buffers = {})
      model = [parameters, gradients, buffers].map { |tensors| tensors.transform_keys(&:to_s) }
      unpaired = (model[0].keys | model[1].keys) - (model[0].keys & model[1].keys)
      raise InvalidArgumentError, "#{unpaired[0]} needs a parameter and a gradient" if unpaired.any?

      @model = model
      @is_stale = true
      self
    end

    # A collective that compares the ranks' models, gives all of them rank 0's values, and makes
    # later syncs use this group. It does nothing if they already do, so an elastic job can call it
    # in every step.
    def attach(group)
      raise ClosedError, "the reducer is closed" if closed?

      exclusively do
        next if @group&.handle == group.handle

        if handle
          group.send(:or_refuse) { refresh }
          BlockingCall.run { Raw.DDP_set_group(handle, group.handle) }
        else
          create(group)
        end
        @group = group
        group.send(:or_refuse) { refresh }
      end
      self
    end

    # Says that these gradients are finished, so that sending them may start.
    def mark_ready(*names)
      attached do
        refresh
        names.each { |name| Native.check(Direct.DDP_mark_ready(handle, Native.text(name))) }
      end
      self
    end

    # Replaces each gradient by its mean over the ranks. One that is not marked counts as zeros, and
    # is left alone if no rank has marked it.
    def sync = communicate { Raw.DDP_sync(handle) }

    # Whether the gradient is marked, or the last sync wrote to it.
    def gradient?(name) = attached { Native.truth(:DDP_has_gradient, handle, Native.text(name)) }

    # Marks in the block send nothing, as suits gradients that will be added to.
    def no_sync
      was_paused = @is_paused
      pause(true)
      yield
    ensure
      pause(was_paused) if handle && !closed?
    end

    # Makes later syncs compute a weighted mean, in which this rank has this weight.
    def weight=(weight)
      attached { Native.check(Direct.DDP_set_weight(handle, weight)) }
    end

    # Every rank calls this when it runs out of input. It adds zeros to the others' syncs, which
    # divide by all ranks, or with `divide_by_active` by those still training. Then all take the
    # parameters of the last rank to join. Returns that rank, or nil if all synced equally often.
    def join(divide_by_active: false)
      communicate { Raw.DDP_join(handle, Native.flag(divide_by_active)) }
      attached { Native.rank_or_nil(:DDP_last_to_join, handle) }
    end

    private

    # The library would wait for the other call with Ruby's lock held, which that call may need.
    def exclusively(&)
      raise InvalidArgumentError, "another call on the reducer has not returned" if @lock.locked?

      @lock.synchronize(&)
    end

    def attached(&)
      raise InvalidArgumentError, "the reducer has no group: call attach first" unless @group

      exclusively(&)
    end

    def communicate(&call)
      attached do
        @group.send(:or_refuse) { refresh }
        BlockingCall.run(&call)
      end
    end

    def pause(is_paused)
      attached { Native.check(Direct.DDP_set_sync_enabled(handle, Native.flag(!is_paused))) }
      @is_paused = is_paused
    end

    def converted = @model.map { |tensors| Native.lasting(tensors) }

    def lists(parameters, buffers)
      [parameters, buffers].flat_map { |tensors| [Native::List.named(tensors), tensors.size] }
    end

    def create(group)
      parameters, _, buffers = group.send(:or_refuse) { converted }
      given = group.send(:or_refuse) { lists(parameters, buffers) }
      @bound = [parameters, {}, buffers]
      own(BlockingCall.result(:uint64) { |new| Raw.DDP_New(group.handle, *given, @options, new) })
      Native.check(register_hook)
    end

    def register_hook
      return Direct.DDP_register_builtin_comm_hook(handle, @hook) if @hook.is_a?(Integer)

      @callback = BlockingCall.callback(:DdpCommHook) { |_, bucket| run_hook(bucket) }
      Direct.DDP_register_comm_hook(handle, @callback, nil, nil)
    end

    def run_hook(handle)
      bucket = Bucket.send(:new, handle)
      @hook.call(@group, bucket)
    ensure
      bucket&.send(:end_loan)
    end

    # Gives the library whatever has moved. Only another library's tensors can do so by themselves.
    def refresh
      return unless @is_stale

      present = converted
      parameters, gradients, buffers = present.zip(@bound).map { |now, old| changes(now, old) }
      # If a call fails, the library may be left with some of each.
      @retired = [@retired, @bound, present]
      @bound = @bound.zip([parameters, gradients, buffers]).map do |old, changed|
        old.merge(changed.transform_values { nil })
      end
      if parameters.any? || buffers.any?
        Native.check(Direct.DDP_rebind(handle, *lists(parameters, buffers)))
      end
      present[1].slice(*gradients.keys, *parameters.keys).each do |name, gradient|
        Native.check(Direct.DDP_set_gradient(handle, Native.text(name), gradient.descriptor))
      end
      @bound = present
      @retired = nil
      @is_stale = @model.any? { |tensors| !tensors.values.all?(Tensor) }
    end

    def changes(now, old)
      all = (now.keys | old.keys).to_h { |name| [name, now[name]] }
      all.reject { |name, tensor| old[name] && tensor&.same_memory?(old[name]) }
    end
  end
end
