# frozen_string_literal: true

module DDPFFI
  # Keys and values, through which ranks find each other. Values are binary strings. `timeout` is in
  # seconds, for connecting and for calls that wait, and defaults to 30 minutes.
  class Store < Resource
    FREE = :Store_Free

    class << self
      # Connects to the server at host:port, or starts it if `master`, on a free port for 0. With
      # `wait_for`, the master waits until so many stores have connected, its own included.
      def tcp(host, port, master: false, wait_for: nil, bind_address: nil, timeout: nil, &user)
        given = options(timeout, is_master: Native.flag(master), world_size: wait_for,
                                 wait_for_workers: Native.flag(wait_for),
                                 bind_address: Native.text(bind_address))
        create(user) { |store| Raw.Store_NewTCP(Native.text(host), port, given, store) }
      end

      # Keeps its values in a file, which the last of `world_size` stores removes.
      def file(path, world_size: 0, timeout: nil, &user)
        given = options(timeout)
        create(user) { |store| Raw.Store_NewFile(Native.text(path), world_size, given, store) }
      end

      # Keeps its values in this process, for ranks that are threads.
      def in_memory(timeout: nil, &user)
        create(user) { |store| Raw.Store_NewHash(options(timeout), store) }
      end

      # The store that Group.from_url would use.
      def from_url(url, rank: -1, size: -1, timeout: nil, &user)
        place = [rank, size].map { |number| Native.numbers([number]) }
        given = options(timeout)
        create(user) { |store| Raw.Store_NewFromURL(Native.text(url), *place, given, store) }
      end

      # The part of `parent` whose keys start with the prefix and a slash.
      def prefix(prefix, parent, &user)
        create(user) { |store| Raw.Store_NewPrefix(Native.text(prefix), parent.handle, store) }
      end

      private

      def options(timeout, **rest)
        Native.options(Raw::DdpStoreOptions, timeout_ms: Native.milliseconds(timeout), **rest)
      end
    end
    private_class_method :new

    def initialize(handle)
      super()
      own(handle)
    end

    def set(key, value) = multi_set(key => value)

    # Waits for the key.
    def get(key) = BlockingCall.value { |value| Raw.Store_get(handle, Native.text(key), value) }

    alias []= set
    alias [] get

    def append(key, value)
      BlockingCall.run { Raw.Store_append(handle, Native.text(key), *sized(value)) }
    end

    # Adds to a counter, which starts at 0, and returns the total.
    def add(key, amount)
      BlockingCall.result(:int64) { |total| Raw.Store_add(handle, Native.text(key), amount, total) }
    end

    # Stores `desired` if the key holds `expected`, or is missing and `expected` is empty. Returns
    # what the key holds afterwards, or `expected` if it is still missing.
    def compare_set(key, expected, desired)
      BlockingCall.value do |current|
        Raw.Store_compare_set(handle, Native.text(key), *sized(expected), *sized(desired), current)
      end
    end

    # Returns whether the key existed.
    def delete(key)
      BlockingCall.result(:int32) { |had| Raw.Store_delete_key(handle, Native.text(key), had) } != 0
    end

    # Waits until all the keys exist.
    def wait(*keys, timeout: nil)
      names = Native::List.texts(keys)
      BlockingCall.run { Raw.Store_wait(handle, names, names.size, Native.milliseconds(timeout)) }
    end

    # Whether all the keys exist.
    def key?(*keys)
      names = Native::List.texts(keys)
      BlockingCall.result(:int32) { |exist| Raw.Store_check(handle, names, names.size, exist) } != 0
    end

    # Waits for the keys, and returns their values.
    def multi_get(*keys)
      names = Native::List.texts(keys)
      BlockingCall.values(names.size) { |all| Raw.Store_multi_get(handle, names, names.size, all) }
    end

    def multi_set(entries)
      keys, values = entries.to_a.then { |pairs| [pairs.map(&:first), pairs.map(&:last)] }
      names = Native::List.texts(keys)
      slices = Native::List.slices(values)
      BlockingCall.run { Raw.Store_multi_set(handle, names, slices, names.size) }
    end

    # The number of keys.
    def size = BlockingCall.result(:int64) { |count| Raw.Store_num_keys(handle, count) }

    def timeout = Native.number(:Store_timeout, handle) / 1000.0

    def timeout=(seconds)
      Native.check(Direct.Store_set_timeout(handle, Native.milliseconds(seconds)))
    end

    # The server's port, for a TCP store.
    def port = Native.number(:Store_port, handle)

    private

    def sized(value)
      bytes = Native::List.bytes_of(value)
      [FFI::MemoryPointer.new(bytes.bytesize).put_bytes(0, bytes), bytes.bytesize]
    end
  end
end
