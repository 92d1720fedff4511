# frozen_string_literal: true

require "minitest/autorun"
require "open3"
require "timeout"
require "ddpffi"

# What the conformance suite cannot say: blocks, interrupts and the collector.
class DDPFFITest < Minitest::Test
  include DDPFFI

  def groups(size)
    store = Store.in_memory
    @groups = Array.new(size) { |rank| Thread.new { Group.open(store, rank:, size:, timeout: 20) } }
                   .map(&:value)
  end

  def teardown = @groups&.each(&:close)

  def run_ruby(script)
    ruby = ["env", "--default-signal=INT", RbConfig.ruby, "-I#{__dir__}/../lib"]
    output, status = Open3.capture2e("timeout", "-s", "KILL", "60", *ruby, "-e", script)
    [output, status.exitstatus]
  end

  PAIR = <<~RUBY
    require "ddpffi"
    store = DDPFFI::Store.in_memory
    a, b = [0, 1].map { |rank| Thread.new { DDPFFI::Group.open(store, rank:, size: 2) } }.map(&:value)
  RUBY

  def test_the_library_is_at_least_as_new_as_the_raw_layer
    assert_operator DDPFFI.abi_version, :>=, Raw::DDP_ABI_VERSION
  end

  def test_ctrl_c_ends_each_kind_of_wait_with_no_trap_and_other_signals_end_none
    output = run_ruby(<<~RUBY)
      #{PAIR}
      trap("USR1") { print "trap " }
      other = DDPFFI::Store.in_memory
      waits = [-> { store["absent"] }, -> { DDPFFI::Group.open(other, rank: 0, size: 2) },
               -> { a.barrier(async: true).wait }, -> { a.barrier }]
      waits.each do |wait|
        Thread.new { %w[USR1 INT].each { |name| sleep 0.12; Process.kill(name, $$) } }
        wait.call
      rescue Interrupt
        print "interrupt "
      end
      begin; 2.times { b.barrier }; rescue DDPFFI::AbortedError => e; print e.ranks; end
      print trap("INT", "DEFAULT")
      exit!($stdout.flush && 0)
    RUBY
    assert_equal ["#{"trap interrupt " * 4}[0]DEFAULT", 0], output
  end

  def test_work_that_is_lost_at_exit_gives_a_failing_status
    output, status = run_ruby(<<~RUBY)
      #{PAIR}
      a.barrier(async: true)
      b.broadcast(DDPFFI::Tensor.zeros(1)) rescue DDPFFI::MismatchError
    RUBY
    assert_match "do not match", output
    assert_equal 1, status, output
  end

  def test_a_timeout_ends_only_its_own_wait
    a, b = groups(2)
    store = Store.in_memory
    patient = Thread.new { store["key"] }
    assert_raises(Timeout::Error) { Timeout.timeout(0.05) { a.all_gather_bytes("x") } }
    assert_raises(AbortedError) { b.barrier }
    store["key"] = "late"
    assert_equal "late", patient.value
  end

  def test_dropped_work_keeps_its_memory
    a, b = groups(2)
    Thread.new { 20.times { |n| a.broadcast(Tensor.zeros(999).fill(n + 1), async: true) } }.join
    GC.start
    GC.compact
    Array.new(200) { Tensor.zeros(999) }
    assert_equal([*1..20], Array.new(20) { b.broadcast(Tensor.zeros(999))[500] })
  end

  def test_work_outlives_a_wait_that_runs_out
    a, b = groups(2)
    work = a.all_reduce(sum = Tensor.from([1]), async: true)
    refute work.wait(timeout: 0.01) || work.completed?
    b.all_reduce(Tensor.from([2]), " SUM ")
    assert work.wait && work.wait(timeout: 0)
    assert_equal [3], sum.to_a
  end

  def test_a_block_closes_what_it_opened
    kept = nil
    assert_equal(7, Store.in_memory { |store| (kept = store) && 7 })
    assert_raises(ClosedError) { kept["key"] }
    assert_raises(KeyError) do
      Group.open(Store.in_memory, rank: 0, size: 1) { |group| (kept = group) && raise(KeyError) }
    end
    assert_raises(ClosedError) { kept.barrier }
  end

  def test_invalid_arguments_are_refused_and_the_peer_is_told
    a, b = groups(2)
    one = Tensor.zeros(1)
    [-> { a.all_reduce([1.0]) }, -> { a.all_reduce(one, :mean) }, lambda {
                                                                    a.broadcast(one, root: "0")
                                                                  },
     -> { a.barrier(timeout: -1) }, -> { a.all_gather_bytes(5) }, lambda {
                                                                    a.split("red")
                                                                  }].each do |call|
      assert_raises(TypeError, InvalidArgumentError, &call)
      assert_equal [0], assert_raises(MismatchError) { b.barrier }.ranks
    end
    assert_raises(TypeError) { a.send_tensor("text", to: 1) }
    assert_raises(MismatchError) { b.recv_tensor(one) }
    assert_raises(InvalidArgumentError) { Store.in_memory["a\0b"] = "" }
    assert_equal Errno::ENOENT::Errno, assert_raises(SystemError) { Store.file("/absent/x") }.errno
  end

  def test_tensors_hold_rubys_values_or_refuse_them
    { int8: [-128, 127], uint64: [(2**64) - 1], bool: [true, false], complex64: [Complex(1, 2)],
      float64: [0.1], int32: [] }.each do |dtype, values|
      assert_equal values, Tensor.from(values, dtype:).dup.to_a
    end
    grid = Tensor.from([[1, 2, 3], [4, 5, 6]], dtype: :int16)
    assert_equal [[2, 3], 6], [grid.shape, grid[-1]]
    [[128, :int8], [-1, :uint8], [0.5, :int32], [0, :bool]].each do |value, dtype|
      assert_raises(RangeError) { Tensor.from([value], dtype:) }
    end
    assert_raises(IndexError) { grid[6] = 0 }
    assert_raises(InvalidArgumentError) { Tensor.from([[1], [2, 3]]) }
    assert_raises(InvalidArgumentError) { Tensor.from_bytes("abc", dtype: :int16) }
    assert_raises(InvalidArgumentError) { Tensor.wrap(FFI::MemoryPointer.new(4), 2, dtype: :int32) }
  end

  def sync_with(&hook)
    gradient = Tensor.from([1, 2])
    Reducer.open({ w: Tensor.zeros(2) }, { w: gradient }, hook:) do |reducer|
      (@reducer = reducer).attach(@groups[0]).mark_ready(:w).sync
    end
    gradient.to_a
  end

  def test_a_hook_runs_on_the_callers_thread_and_its_bucket_ends_with_it
    alone, = groups(1)
    kept = nil
    caller = Thread.current
    gradient = sync_with do |group, bucket|
      kept = bucket.buffer
      assert_equal [caller, 0, true, [1, 2]],
                   [Thread.current, bucket.index, bucket.last?, kept.to_a]
      assert_raises(InvalidArgumentError) { group.all_reduce(kept, async: true) }
      assert_raises(InvalidArgumentError) { @reducer.gradient?(:w) }
      bucket.gradients["w"].fill(5)
    end
    assert_equal [5, 5], gradient
    assert_raises(ClosedError) { kept[0] }
    assert_raises(ClosedError) { alone.all_reduce(kept) }
    assert_raises(KeyError) { sync_with { raise KeyError } }
    assert_equal 7, catch(:out) { sync_with { throw :out, 7 } }
  end

  Movable = Struct.new(:to_ddpffi)

  def test_memory_that_has_moved_is_never_used_again
    alone, = groups(1)
    value, gradient = Array.new(2) { Movable.new(Tensor.zeros(1)) }
    old = gradient.to_ddpffi
    Reducer.open({ w: value }, { w: gradient }, hook: ->(_, b) { b.buffer.fill(4) }) do |reducer|
      reducer.attach(alone)
      gradient.to_ddpffi = Tensor.zeros(1)
      reducer.mark_ready(:w).sync
    end
    assert_equal [0, 4], [old[0], gradient.to_ddpffi[0]]
    Job.open({ w: value }, store: Store.in_memory, size: 1) do |job|
      assert_raises(InvalidArgumentError) { job.step { value.to_ddpffi = Tensor.zeros(1) } }
    end
  end

  def test_a_step_that_is_left_early_is_undone
    state = Tensor.from([1])
    Job.open({ state: }, store: Store.in_memory, size: 1) do |job|
      assert_raises(KeyError) { job.step { state.fill(2) && raise(KeyError) } }
      job.step { break state.fill(3) }
      assert_equal [0, 1], [job.steps, state[0]]
      assert_raises(KeyError) { job.on_one_rank { raise KeyError } }
      job.step { state.fill(4) }
      assert_equal [1, 4], [job.steps, state[0]]
    end
  end
end
