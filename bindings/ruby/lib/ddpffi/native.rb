# frozen_string_literal: true

module DDPFFI
  # Conversions between Ruby's values and the C ABI's.
  module Native
    ERRORS = Error.subclasses.to_h { |kind| [kind::CODE, kind] }.freeze
    MAX_INT64 = (2**63) - 1

    module_function

    # Raises and frees the library's error. If `cause` is what made it, that is raised instead.
    def check(handle, cause = nil)
      return if handle.zero?

      error = take_error(handle)
      raise cause if cause && code_of(cause) == error.code

      raise error
    end

    def take_error(handle)
      ERRORS.fetch(Direct.Error_code(handle), InternalError).new(
        utf8(Direct.Error_message(handle)),
        ranks: Array.new(Direct.Error_rank_count(handle)) { |i| Direct.Error_rank(handle, i) },
        operation: utf8(Direct.Error_operation(handle)),
        errno: Direct.Error_errno(handle).nonzero?,
        bystander: Direct.Error_is_bystander(handle) != 0
      )
    ensure
      Direct.Error_Free(handle)
    end

    def code_of(exception) = exception.is_a?(Error) ? exception.code : Raw::DDP_ERROR_CALLBACK
    def new_error(exception) = Direct.Error_New(code_of(exception), reason(exception))
    def interruption = Direct.Error_New(Raw::DDP_ERROR_INTERRUPTED, "interrupted")

    def reason(exception)
      text = exception.message.b.tr("\0", " ")
      exception.is_a?(Error) ? text : "#{exception.class}: #{text}"
    end

    def utf8(text) = text.force_encoding(Encoding::UTF_8).scrub

    # Calls a function that never waits, and whose last parameter receives a value of this type.
    def result(type, name, *arguments)
      place = FFI::MemoryPointer.new(type)
      check(Direct.public_send(name, *arguments, place))
      place.read(type)
    end

    def number(...) = result(:int64, ...)
    def truth(...) = result(:int32, ...) != 0
    def rank_or_nil(...) = number(...).then { |rank| rank unless rank.negative? }
    def flag(value) = value ? 1 : 0

    # Copies the library's bytes, and frees them.
    def take_bytes(handle)
      view = Raw::DdpSlice.new
      check(Direct.Bytes_view(handle, view))
      view[:size].zero? ? "".b : view[:data].read_bytes(view[:size])
    ensure
      Direct.Error_Free(Direct.Bytes_Free(handle))
    end

    # Seconds, or nil for the default. It rounds up, because 0 is the ABI's default.
    def milliseconds(seconds)
      return 0 if seconds.nil?
      unless seconds.is_a?(Numeric) && seconds >= 0
        raise InvalidArgumentError, "a timeout must be 0 or more seconds, not #{seconds.inspect}"
      end

      [seconds * 1000, MAX_INT64].min.ceil.clamp(1, MAX_INT64)
    end

    # The header's constants that start with a prefix, by the rest of their names in lower case.
    def choices(prefix)
      names = Raw.constants.map(&:to_s).select { |name| name.start_with?(prefix) }
      names.to_h { |name| [name.delete_prefix(prefix).downcase.to_sym, Raw.const_get(name)] }.freeze
    end

    def choose(choices, name, what)
      choices[name] || choices.fetch(name.to_s.strip.downcase.to_sym) do
        raise InvalidArgumentError,
              "unknown #{what} #{name.inspect}: use #{choices.keys.sort.join(", ")}"
      end
    end

    # A struct keeps alive what its pointers were set to.
    def options(kind, **fields)
      struct = kind.new
      struct[:struct_size] = kind.size
      fields.each { |name, value| struct[name] = value unless value.nil? }
      struct
    end

    # A copy that neither the collector nor another thread can move or change.
    def text(value)
      return if value.nil?

      string = value.respond_to?(:to_path) ? value.to_path : value.to_s
      raise InvalidArgumentError, "#{string.inspect} contains a NUL" if string.b.include?("\0")

      FFI::MemoryPointer.from_string(string)
    end

    # Converts a hash's values to tensors that the library may keep.
    def lasting(values)
      tensors = values.transform_values { |value| Tensor.convert(value) }
      raise InvalidArgumentError, "a bucket's tensor cannot be kept" if tensors.values.any?(&:lent?)

      tensors
    end

    def numbers(values) = FFI::MemoryPointer.new(:int64, values.size).write_array_of_int64(values)

    # An array of structs or pointers, which keeps alive what they point to.
    class List
      attr_reader :size, :to_ptr

      def self.texts(values)
        copies = values.map { |value| Native.text(value) }
        new(copies.map { |copy| [copy ? copy.address : 0].pack("J") }, copies)
      end

      def self.slices(values)
        strings = values.map { |value| bytes_of(value) }
        all = FFI::MemoryPointer.new(strings.sum(&:bytesize))
        offset = 0
        slices = strings.map do |string|
          all.put_bytes(offset, string)
          [all.address + offset, string.bytesize].pack("Jq").tap { offset += string.bytesize }
        end
        new(slices, all)
      end

      def self.bytes_of(value)
        String.try_convert(value)&.b or raise TypeError, "expected a String, not #{value.class}"
      end

      def self.tensors(tensors) = new(tensors.map(&:packed_descriptor), tensors)

      # A nil tensor gives a NULL pointer.
      def self.named(tensors)
        names = tensors.keys.map { |name| Native.text(name.to_s) }
        structs = names.zip(tensors.values).map do |name, tensor|
          [name.address, tensor&.packed_descriptor].pack("Ja#{Raw::DdpTensor.size}")
        end
        new(structs, [names, tensors.values])
      end

      def initialize(items, targets)
        bytes = items.join
        @size = items.size
        @targets = targets
        @to_ptr = FFI::MemoryPointer.new(bytes.bytesize).put_bytes(0, bytes)
      end
    end
  end
  private_constant :Native
end
