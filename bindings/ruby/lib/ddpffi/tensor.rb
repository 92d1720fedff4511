# frozen_string_literal: true

module DDPFFI
  # Numbers in memory that never moves, which calls read and write with no copy. In place of a
  # Tensor, calls take any object whose `to_ddpffi` returns one that shares its memory.
  class Tensor
    # Each dtype's directive for Array#pack. Ruby has no numbers for the half types.
    DIRECTIVES = {
      int8: "c", int16: "s", int32: "l", int64: "q",
      uint8: "C", uint16: "S", uint32: "L", uint64: "Q",
      float32: "f", float64: "d", complex64: "f", complex128: "d", bool: "C",
      float16: nil, bfloat16: nil, complex32: nil
    }.freeze
    DTYPES = Native.choices("DDP_").slice(*DIRECTIVES.keys).freeze
    private_constant :DIRECTIVES, :DTYPES

    class << self
      # `shape` is a number or an array.
      def zeros(shape, dtype: :float32) = new(Array(shape), dtype)

      # Copies an array of numbers or booleans, which may be nested.
      def from(values, dtype: :float32) = zeros(shape_of(values), dtype:).replace(values)

      # Copies packed elements.
      def from_bytes(bytes, dtype:, shape: nil)
        shape ||= bytes.bytesize / zeros(0, dtype:).element_size
        zeros(shape, dtype:).tap { |tensor| tensor.bytes = bytes }
      end

      # Shares the memory of an FFI::Pointer, which must stay valid while `owner` lives. `strides`
      # are in elements. A strided tensor is only for calls, and cannot be read or written here.
      def wrap(pointer, shape, dtype:, strides: nil, owner: nil)
        new(Array(shape), dtype, pointer, strides, owner)
      end

      # The Tensor for an argument of a call.
      def convert(value)
        return value.to_ddpffi if value.respond_to?(:to_ddpffi)

        raise TypeError, "expected a DDPFFI::Tensor, not #{value.class}: see DDPFFI::Tensor.from"
      end

      private

      def shape_of(values)
        return [] unless values.is_a?(Array)

        inner = values.map { |value| shape_of(value) }.uniq
        raise InvalidArgumentError, "the rows have different lengths" if inner.size > 1

        [values.size, *inner.first]
      end
    end
    private_class_method :new

    attr_reader :shape, :dtype, :size, :element_size

    def initialize(shape, dtype, pointer = nil, strides = nil, owner = nil)
      unless shape.all? { |extent| extent.is_a?(Integer) && extent >= 0 }
        raise InvalidArgumentError, "#{shape.inspect} is not a shape"
      end
      raise InvalidArgumentError, "give a stride an axis" if strides && strides.size != shape.size

      number = Native.choose(DTYPES, dtype, "dtype")
      @shape = shape.dup.freeze
      @dtype = DTYPES.key(number)
      @size = shape.inject(1, :*)
      @element_size = ((number >> 8) & 0xff) / 8
      @strides = strides&.dup
      @owner = owner
      @memory = pointer || FFI::MemoryPointer.new(@size * @element_size)
      if !strides && @memory.size < @size * @element_size
        raise InvalidArgumentError, "#{@memory.size} bytes cannot hold #{@dtype}#{shape}"
      end

      describe(number)
    end

    def to_ddpffi = self

    # The elements in row-major order, packed.
    def bytes = size.zero? ? "".b : dense.get_bytes(0, size * element_size)

    def bytes=(packed)
      unless packed.bytesize == size * element_size
        raise InvalidArgumentError, "#{packed.bytesize} bytes do not fill #{dtype}#{shape}"
      end

      dense.put_bytes(0, packed) unless packed.empty?
    end

    # The elements in row-major order, in a flat array.
    def to_a = unpack(bytes)

    # Overwrites all elements.
    def replace(values) = tap { self.bytes = pack([values].flatten) }
    def fill(value) = tap { self.bytes = pack([value]) * size }

    # An element, by its place in row-major order.
    def [](index) = unpack(dense.get_bytes(offset_of(index), element_size)).first

    def []=(index, value)
      dense.put_bytes(offset_of(index), pack([value]))
    end

    # Whether both describe the same elements at the same addresses.
    def same_memory?(other) = place == other.place

    def inspect = "#<DDPFFI::Tensor #{dtype}#{shape}>"

    # The DdpTensor, for calls through Raw.
    attr_reader :descriptor

    def packed_descriptor = descriptor.to_ptr.get_bytes(0, Raw::DdpTensor.size)

    # Whether the memory is the library's, and so unfit for anything that outlasts a call.
    def lent? = false

    protected

    def place = [@memory.address, dtype, shape, @strides]

    private

    def initialize_copy(other)
      initialize(shape, dtype)
      self.bytes = other.bytes
    end

    def describe(number)
      @descriptor = Raw::DdpTensor.new
      @descriptor[:data] = @memory
      @descriptor[:dtype] = number
      @descriptor[:ndim] = shape.size
      @descriptor[:shape] = Native.numbers(shape)
      @descriptor[:strides] = Native.numbers(@strides) if @strides
    end

    def dense
      raise UnsupportedError, "a strided tensor is only for calls" if @strides

      @memory
    end

    def offset_of(index)
      unless (-size...size).cover?(index)
        raise IndexError, "index #{index} is outside #{size} elements"
      end

      index % size * element_size
    end

    def directive
      "#{DIRECTIVES[dtype] or raise UnsupportedError, "#{dtype} is only for `bytes`"}*"
    end

    def unpack(packed)
      numbers = packed.unpack(directive)
      case dtype
      when :bool then numbers.map { |number| number != 0 }
      when :complex64, :complex128 then numbers.each_slice(2).map { |parts| Complex(*parts) }
      else numbers
      end
    end

    def pack(values)
      case dtype
      when :float32, :float64 then values.pack(directive)
      when :complex64, :complex128 then values.flat_map(&:rect).pack(directive)
      else pack_exactly(values)
      end
    end

    # Array#pack would wrap around and truncate in silence.
    def pack_exactly(values)
      packed = (dtype == :bool ? values.map { |value| Native.flag(value) } : values).pack(directive)
      kept = unpack(packed)
      wrong = values.each_index.find { |index| kept[index] != values[index] }
      raise RangeError, "#{dtype} cannot hold #{values[wrong].inspect}" if wrong

      packed
    end
  end
end
