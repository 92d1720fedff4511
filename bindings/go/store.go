package ddpffi

import (
	"context"
	"runtime"
	"time"
	"unsafe"

	"ddpffi/raw"
)

// Store holds keys and values, through which ranks find each other.
type Store struct{ handle raw.DdpStore }

// StoreOptions may be nil, and a zero field means its default.
type StoreOptions struct {
	Timeout time.Duration // For connecting and for calls that wait. The default is 30 minutes.
	// The rest is for NewTCPStore.
	IsMaster       bool // Starts the server in this process.
	WorldSize      int  // How many stores will connect, the master's included.
	WaitForWorkers bool // Makes the master wait until WorldSize have connected.
	BindAddress    string
}

func (a *arguments) storeOptions(o *StoreOptions) *raw.DdpStoreOptions {
	if o == nil {
		return nil
	}
	return &raw.DdpStoreOptions{
		StructSize:     int64(unsafe.Sizeof(raw.DdpStoreOptions{})),
		TimeoutMs:      milliseconds(o.Timeout),
		WorldSize:      int64(o.WorldSize),
		BindAddress:    a.optionalText(o.BindAddress),
		IsMaster:       flag(o.IsMaster),
		WaitForWorkers: flag(o.WaitForWorkers),
	}
}

func newStore(handle raw.DdpStore, err error) (*Store, error) {
	if err != nil {
		return nil, err
	}
	store := &Store{handle}
	runtime.SetFinalizer(store, (*Store).Close)
	return store, nil
}

// NewTCPStore connects to the server at host:port, or starts it. A master takes a free port for 0.
func NewTCPStore(ctx context.Context, host string, port int, options *StoreOptions) (*Store, error) {
	var a arguments
	defer a.release()
	name, given := a.text(host), a.storeOptions(options)
	return newStore(await(ctx, &a, func(store *raw.DdpStore) raw.DdpError {
		return raw.Store_NewTCP(name, int64(port), given, store)
	}))
}

// NewFileStore keeps its values in a file, which the last of worldSize stores removes. Pass 0 if
// that number is unknown.
func NewFileStore(ctx context.Context, path string, worldSize int, options *StoreOptions) (*Store, error) {
	var a arguments
	defer a.release()
	name, given := a.text(path), a.storeOptions(options)
	return newStore(await(ctx, &a, func(store *raw.DdpStore) raw.DdpError {
		return raw.Store_NewFile(name, int64(worldSize), given, store)
	}))
}

// NewHashStore keeps its values in this process, for ranks that are goroutines.
func NewHashStore(options *StoreOptions) (*Store, error) {
	var a arguments
	defer a.release()
	given := a.storeOptions(options)
	return newStore(await(context.Background(), &a, func(store *raw.DdpStore) raw.DdpError {
		return raw.Store_NewHash(given, store)
	}))
}

// StoreFromURL opens the store that [GroupFromURL] would use.
func StoreFromURL(ctx context.Context, url string, rank, size int, options *StoreOptions) (*Store, error) {
	var a arguments
	defer a.release()
	name, given, place := a.text(url), a.storeOptions(options), []int64{int64(rank), int64(size)}
	return newStore(await(ctx, &a, func(store *raw.DdpStore) raw.DdpError {
		return raw.Store_NewFromURL(name, &place[0], &place[1], given, store)
	}))
}

// onKey makes a call that takes one key.
func onKey[T any](ctx context.Context, s *Store, key string, call func(*byte, *T) raw.DdpError) (T, error) {
	defer runtime.KeepAlive(s)
	var a arguments
	name := a.text(key)
	return await(ctx, &a, func(value *T) raw.DdpError { return call(name, value) })
}

// onKeys makes a call that takes a list of keys.
func onKeys[T any](ctx context.Context, s *Store, keys []string, call func(*uintptr, *T) raw.DdpError) (T, error) {
	defer runtime.KeepAlive(s)
	var a arguments
	defer a.release()
	names := a.texts(keys)
	return await(ctx, &a, func(value *T) raw.DdpError { return call(names, value) })
}

func dataOf(value []byte) unsafe.Pointer {
	// cgo checks the whole object that a slice is part of, which may hold Go pointers.
	return unsafe.Pointer(first(append([]byte(nil), value...)))
}

// WithPrefix returns the part of the store whose keys start with the prefix and a slash.
func (s *Store) WithPrefix(prefix string) (*Store, error) {
	return newStore(onKey(context.Background(), s, prefix, func(name *byte, store *raw.DdpStore) raw.DdpError {
		return raw.Store_NewPrefix(name, s.handle, store)
	}))
}

// Close frees the store. Groups that formed through it go on working.
func (s *Store) Close() error {
	runtime.SetFinalizer(s, nil)
	return check(raw.Store_Free(s.handle))
}

// Set stores a value.
func (s *Store) Set(ctx context.Context, key string, value []byte) error {
	_, err := onKey(ctx, s, key, func(name *byte, _ *struct{}) raw.DdpError {
		return raw.Store_set(s.handle, name, dataOf(value), count(value))
	})
	return err
}

// Append adds bytes to the end of a value.
func (s *Store) Append(ctx context.Context, key string, value []byte) error {
	_, err := onKey(ctx, s, key, func(name *byte, _ *struct{}) raw.DdpError {
		return raw.Store_append(s.handle, name, dataOf(value), count(value))
	})
	return err
}

// Get waits for the key, and returns its value.
func (s *Store) Get(ctx context.Context, key string) ([]byte, error) {
	return takeOne(onKey(ctx, s, key, func(name *byte, value *raw.DdpBytes) raw.DdpError {
		return raw.Store_get(s.handle, name, value)
	}))
}

// Add adds to a counter, which starts at 0, and returns the total.
func (s *Store) Add(ctx context.Context, key string, amount int64) (int64, error) {
	return onKey(ctx, s, key, func(name *byte, total *int64) raw.DdpError {
		return raw.Store_add(s.handle, name, amount, total)
	})
}

// CompareSet stores desired if the key holds expected, or is missing and expected is empty. It
// returns what the key holds afterwards, or expected if it is still missing.
func (s *Store) CompareSet(ctx context.Context, key string, expected, desired []byte) ([]byte, error) {
	return takeOne(onKey(ctx, s, key, func(name *byte, current *raw.DdpBytes) raw.DdpError {
		return raw.Store_compare_set(s.handle, name, dataOf(expected), count(expected),
			dataOf(desired), count(desired), current)
	}))
}

// Delete removes a key, and reports whether it existed.
func (s *Store) Delete(ctx context.Context, key string) (bool, error) {
	existed, err := onKey(ctx, s, key, func(name *byte, existed *int32) raw.DdpError {
		return raw.Store_delete_key(s.handle, name, existed)
	})
	return existed != 0, err
}

// Wait waits until all the keys exist.
func (s *Store) Wait(ctx context.Context, keys ...string) error {
	_, err := onKeys(ctx, s, keys, func(names *uintptr, _ *struct{}) raw.DdpError {
		return raw.Store_wait(s.handle, names, count(keys), 0)
	})
	return err
}

// Has reports whether all the keys exist.
func (s *Store) Has(ctx context.Context, keys ...string) (bool, error) {
	exist, err := onKeys(ctx, s, keys, func(names *uintptr, exist *int32) raw.DdpError {
		return raw.Store_check(s.handle, names, count(keys), exist)
	})
	return exist != 0, err
}

// MultiGet waits for the keys, and returns their values.
func (s *Store) MultiGet(ctx context.Context, keys ...string) ([][]byte, error) {
	values := make([]raw.DdpBytes, len(keys))
	_, err := onKeys(ctx, s, keys, func(names *uintptr, _ *struct{}) raw.DdpError {
		return raw.Store_multi_get(s.handle, names, count(keys), first(values))
	})
	return takeAll(values, err)
}

// MultiSet stores several values at once.
func (s *Store) MultiSet(ctx context.Context, entries map[string][]byte) error {
	var keys []string
	var values [][]byte
	for key, value := range entries {
		keys, values = append(keys, key), append(values, value)
	}
	var a arguments
	defer a.release()
	_, err := onKeys(ctx, s, keys, func(names *uintptr, _ *struct{}) raw.DdpError {
		return raw.Store_multi_set(s.handle, names, a.slices(values...), count(keys))
	})
	return err
}

// Len returns the number of keys.
func (s *Store) Len(ctx context.Context) (int, error) {
	defer runtime.KeepAlive(s)
	keys, err := await(ctx, &arguments{}, func(keys *int64) raw.DdpError { return raw.Store_num_keys(s.handle, keys) })
	return int(keys), err
}

// SetTimeout sets how long the store's calls wait.
func (s *Store) SetTimeout(timeout time.Duration) error {
	defer runtime.KeepAlive(s)
	return check(raw.Store_set_timeout(s.handle, milliseconds(timeout)))
}

// Port returns the server's port, for a TCP store.
func (s *Store) Port() (int, error) {
	defer runtime.KeepAlive(s)
	return number(func(port *int64) raw.DdpError { return raw.Store_port(s.handle, port) })
}
