# frozen_string_literal: true

require "ddpffi"

# A name, and the values of each key.
class Command
  attr_reader :name

  def initialize(text)
    name, *words = text.split
    @name = name.to_sym
    @pairs = words.map { |word| word.split("=", 2) }
  end

  def all(key) = @pairs.filter_map { |name, value| value if name == key.to_s }
  def [](key) = all(key).first
  def number(key) = self[key]&.to_i
  def numbers(key) = self[key].to_s.split(",").map(&:to_i)
  def seconds(key) = self[key] && (number(key) / 1000.0)
  def options(*keys) = keys.to_h { |key| [key, number(key)] }

  def tensors(key)
    all(key).map do |value|
      dtype, shape, data = value.split(":", 3)
      DDPFFI::Tensor.from_bytes([data].pack("H*"), dtype:, shape: shape.split("x").map(&:to_i))
    end
  end
end

# A rank of the conformance suite in Ruby.
class Rank
  def initialize
    @opened = []
  end

  def run(line)
    mode = line[/\A(block|start) /, 1]
    commands = line.delete_prefix("#{mode} ").split("&").map { |text| Command.new(text) }
    return on_store(commands[0]) unless DDPFFI::Collectives.method_defined?(commands[0].name) ||
                                        %i[send recv].include?(commands[0].name)

    async = mode == "start"
    calls = commands.map { |c| [c, out = c.tensors(:out), call(c, out, async)] }
    calls.map do |c, out, outcome|
      outcome.wait if async
      [out, (if c.name == :recv
               async ? outcome.source : outcome
             end)]
    end
  end

  private

  def keep(resource) = resource.tap { @opened << resource }
  def quoted(values) = Array(values).map { |value| "'#{value}'" }

  def call(command, out, async)
    ins = command.tensors(:in)
    op = command[:factor] ? DDPFFI::PremulSum.new(command[:factor].to_f) : command[:op]
    root, tag, peer = command.options(:root, :tag, :peer).values
    case (name = command.name)
    when :all_reduce then @group.all_reduce(out[0], op, async:)
    when :all_reduce_coalesced then @group.all_reduce_coalesced(out, op, async:)
    when :broadcast then @group.broadcast(out[0], root:, async:)
    when :broadcast_coalesced then @group.broadcast_coalesced(out, root:, async:)
    when :reduce then @group.reduce(out[0], op, root:, async:)
    when :all_gather then @group.all_gather(out, ins[0], async:)
    when :all_gather_into_tensor then @group.all_gather_into_tensor(out[0], ins[0], async:)
    when :gather then @group.gather(out, ins[0], root:, async:)
    when :scatter then @group.scatter(out[0], ins, root:, async:)
    when :reduce_scatter then @group.reduce_scatter(out[0], ins, op, async:)
    when :reduce_scatter_tensor then @group.reduce_scatter_tensor(out[0], ins[0], op, async:)
    when :all_to_all then @group.all_to_all(out, ins, async:)
    when :all_to_all_single
      rows = { output_rows: command.numbers(:out_rows), input_rows: command.numbers(:in_rows) }
      @group.all_to_all_single(out[0], ins[0], async:, **rows)
    when :barrier then @group.barrier(async:)
    when :send then @group.send_tensor(ins[0], to: peer, tag:, async:)
    when :recv then @group.recv_tensor(out[0], from: peer, tag:, async:)
    else raise ArgumentError, "unknown command #{name}"
    end
  end

  def on_store(command)
    key = command[:key]
    keys = command.all(:key)
    values = command.all(:value)
    case command.name
    when :reset then @opened.pop.close until @opened.empty?
    when :file_store then @store = keep(DDPFFI::Store.file(command[:path]))
    when :tcp_store
      master = command[:master] == "1"
      @store = keep(DDPFFI::Store.tcp("127.0.0.1", command.number(:port), master:))
    when :prefix then @store = keep(DDPFFI::Store.prefix(key, @store))
    when :store_timeout then @store.timeout = command.seconds(:timeout)
    when :set then @store[key] = values[0]
    when :append then @store.append(key, values[0])
    when :wait then @store.wait(*keys)
    when :multi_set then @store.multi_set(keys.zip(values).to_h)
    when :get then return quoted(@store[key])
    when :compare_set then return quoted(@store.compare_set(key, *values))
    when :multi_get then return quoted(@store.multi_get(*keys))
    when :add then return @store.add(key, command.number(:amount))
    when :has then return @store.key?(*keys)
    when :delete then return @store.delete(key)
    else return on_group(command)
    end
    nil
  end

  def move_to(group)
    @group = keep(group)
    [group.rank, group.size]
  end

  def move_to_part(part) = part ? [move_to(part), part.global_ranks.join(",")] : "none"

  def on_group(command)
    options = { backend: command[:backend], timeout: command.seconds(:timeout) }
    value = command[:value]
    root, tag, to = command.options(:root, :tag, :peer).values
    case command.name
    when :group then move_to(DDPFFI::Group.open(@store, **command.options(:rank, :size), **options))
    when :join then move_to(DDPFFI::Group.join(@store, **options))
    when :grow
      sleep 0.01 until (grown = @group.grow(@store))
      move_to(grown)
    when :shrink then [move_to(@group.shrink), @group.lost_ranks.join(",")]
    when :split then move_to_part(@group.split(command.number(:color), key: command.number(:key)))
    when :subgroup then move_to_part(@group.subgroup(command.numbers(:ranks)))
    when :abort then @group.abort
    when :close then @group.close
    when :all_gather_bytes then quoted(@group.all_gather_bytes(value))
    when :gather_bytes then quoted(@group.gather_bytes(value, root:))
    when :broadcast_bytes then quoted(@group.broadcast_bytes(value, root:))
    when :scatter_bytes then quoted(@group.scatter_bytes(command.all(:value), root:))
    when :send_bytes then @group.send_bytes(value, to:, tag:)
    when :recv_bytes then @group.recv_bytes(tag:).then { |got, sender| [quoted(got), sender] }
    when :shard then shard(command)
    else on_model(command)
    end
  end

  def shard(command)
    order = { shuffle: command[:shuffle] == "1", tail: command[:tail] }
    DDPFFI::Sampler.new(command.number(:samples), **command.options(:rank, :size, :seed), **order)
                   .indices(**command.options(:epoch, :start)).join(",")
  end

  def on_model(command)
    case command.name
    when :reducer then make_reducer(command)
    when :attach then @reducer.attach(@group) && [@values.values, @buffers.values]
    when :sync
      sync(command, command.numbers(:mark))
      [@gradients.values, @gradients.keys.map { |name| @reducer.gradient?(name) }]
    when :weight then (@reducer.weight = command[:value].to_f) && nil
    when :join_reducer then @reducer.join
    when :job
      options = { store: @store, backend: command[:backend], checkpoint: command[:checkpoint] }
      @job = keep(DDPFFI::Job.open(@values, **command.options(:rank, :size, :min_size), **options))
      [@job.steps, @values.values]
    when :step then step(command)
    when :on_one_rank then quoted(@job.on_one_rank { command[:value] })
    else raise ArgumentError, "unknown command #{command.name}"
    end
  end

  def make_reducer(command)
    @values, @buffers = { "p" => :out, "b" => :buffer }.map do |letter, key|
      command.tensors(key).each_with_index.to_h { |tensor, index| ["#{letter}#{index}", tensor] }
    end
    @gradients = @values.transform_values { |value| DDPFFI::Tensor.zeros(value.shape) }
    hooks = { "maximum" => ->(group, bucket) { group.all_reduce(bucket.buffer, :max) },
              "failing" => ->(_, _) { raise DDPFFI::CallbackError, "this hook fails" } }
    hook = hooks.fetch(command[:hook], command[:hook])
    @reducer = keep(DDPFFI::Reducer.new(@values, @gradients, @buffers, hook:))
    nil
  end

  def sync(command, marks)
    @gradients.values.zip(command.tensors(:in)) { |gradient, given| gradient.replace(given.to_a) }
    @reducer.mark_ready(*marks.map { |index| "p#{index}" }).sync
  end

  def step(command)
    @job.step do |group|
      @reducer.attach(group)
      sync(command, [0])
      @values["p0"].size.times { |index| @values["p0"][index] += @gradients["p0"][index] }
      raise DDPFFI::CallbackError, "this step fails" if command[:then] == "fail"

      @job.request_stop if command[:then] == "stop"
    end
    [@job.steps, @job.group.size, @values.values]
  end
end

def show(value)
  value.is_a?(DDPFFI::Tensor) ? "#{value.dtype}:#{value.bytes.unpack1("H*")}" : value
end

$stdout.sync = true
rank = Rank.new
$stdin.each_line do |line|
  puts [rank.run(line.strip)].flatten.compact.map { |value| show(value) }.join(" ")
rescue DDPFFI::Error => e
  puts "error #{e.code} #{e.ranks.join(",")} # #{e.message.tr("\n", " ")}"
end
