# frozen_string_literal: true

require "fileutils"
require "tempfile"

module DDPFFI
  # A file with a torch.rb model, its optimizer and its schedule. Every rank calls each method, and
  # only rank 0 touches the file. torch.rb has no `state_dict` for the last two, so this reads their
  # instance variables.
  class Checkpoint
    SCHEDULE = %w[@base_lrs @last_epoch @step_count].freeze
    private_constant :SCHEDULE

    def initialize(path, group, model:, optimizer: nil, scheduler: nil)
      @path = File.path(path)
      @group = group
      @model = model.is_a?(DistributedDataParallel) ? model.model : model
      @optimizer = optimizer
      @scheduler = scheduler
    end

    # Saves the state with `progress`, such as `epoch: 3`. If that fails or is cut short, the
    # earlier file remains.
    def save(**progress)
      on_rank0("write") do
        partial = "#{@path}.#{Process.pid}.partial"
        Torch.save(contents.merge("progress" => progress.transform_keys(&:to_s)), partial)
        File.open(partial, &:fsync)
        File.rename(partial, @path)
        ""
      ensure
        FileUtils.rm_f(partial)
      end
      nil
    end

    # Loads the state, and returns its `progress`, or nil if there is no file. A file that is
    # damaged or does not fit changes nothing.
    def load
      bytes = on_rank0("read") { File.exist?(@path) ? "+#{File.binread(@path)}" : "" }
      return if bytes.empty?

      saved = parse(bytes.byteslice(1..))
      @model.load_state_dict(saved["model"])
      restore_optimizer(saved["optimizer"]) if @optimizer
      saved["scheduler"]&.each { |name, value| @scheduler.instance_variable_set(name, value) }
      saved["progress"].transform_keys(&:to_sym)
    end

    private

    # Returns the block's string on all ranks, or raises on all.
    def on_rank0(verb)
      reply = begin
        @group.rank.zero? ? "+".b + yield.b : ""
      rescue StandardError => e
        "-cannot #{verb} #{@path}: #{e.message}"
      end
      reply = @group.broadcast_bytes(reply)
      raise SystemError.new(Native.utf8(reply[1..]), ranks: [0]) if reply.start_with?("-")

      reply.byteslice(1..)
    end

    def optimizer_state = @optimizer.instance_variable_get(:@state)

    def contents
      groups = @optimizer&.param_groups&.map do |group|
        states = group[:params].map do |each|
          optimizer_state.fetch(each, {}).transform_keys(&:to_s)
        end
        group.merge(params: states).transform_keys(&:to_s)
      end
      schedule = @scheduler && SCHEDULE.to_h do |name|
        [name, @scheduler.instance_variable_get(name)]
      end
      { "model" => @model.state_dict.compact.transform_values(&:detach), "optimizer" => groups,
        "optimizer_class" => @optimizer&.class&.name, "scheduler" => schedule }
    end

    def form_of(contents)
      { "model" => contents["model"].transform_values(&:shape),
        "optimizer" => [contents["optimizer_class"],
                        contents["optimizer"]&.map { |group| group["params"].size }],
        "scheduler" => contents["scheduler"]&.keys }
    end

    def parse(bytes)
      saved, form = Tempfile.create("ddpffi", binmode: true) do |file|
        file.write(bytes)
        file.flush
        Torch.load(file.path).then { |loaded| [loaded, form_of(loaded)] }
      rescue StandardError => e
        raise InvalidArgumentError, "#{@path} is damaged, or is no checkpoint: #{e.message[0, 200]}"
      end
      part, = form_of(contents).find { |name, own| own != form[name] }
      raise MismatchError, "#{@path} is for another #{part}" if part

      saved
    end

    def restore_optimizer(groups)
      optimizer_state.clear
      @optimizer.param_groups.zip(groups) do |group, saved|
        group[:params].zip(saved["params"]) do |parameter, state|
          optimizer_state[parameter] = state.transform_keys(&:to_sym)
        end
        group.merge!(saved.except("params").transform_keys(&:to_sym))
      end
    end
  end
end
