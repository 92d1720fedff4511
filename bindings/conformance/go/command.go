package main

import (
	"encoding/hex"
	"fmt"
	"strconv"
	"strings"
	"unsafe"

	"ddpffi"
)

// A command is a name, and the values of each key.
type command struct {
	name   string
	values map[string][]string
}

func parse(text string) command {
	words := strings.Fields(text)
	c := command{words[0], map[string][]string{}}
	for _, word := range words[1:] {
		key, value, _ := strings.Cut(word, "=")
		c.values[key] = append(c.values[key], value)
	}
	return c
}

func (c command) text(key string) string { return append(c.values[key], "")[0] }
func (c command) number(key string) int  { return append(c.numbers(key), 0)[0] }

func (c command) numbers(key string) []int { return split(c.text(key), ",") }

func (c command) float(key string) float64 { return must(strconv.ParseFloat(c.text(key), 64)) }

func (c command) bytes() (values [][]byte) {
	for _, value := range c.values["value"] {
		values = append(values, []byte(value))
	}
	return values
}

func (c command) arrays(key string) (arrays []array) {
	for _, value := range c.values[key] {
		parts := strings.Split(value, ":")
		arrays = append(arrays, makers[parts[0]](parts[0], must(hex.DecodeString(parts[2])), split(parts[1], "x")))
	}
	return arrays
}

func split(text, separator string) (numbers []int) {
	for _, word := range strings.Fields(strings.ReplaceAll(text, separator, " ")) {
		numbers = append(numbers, must(strconv.Atoi(word)))
	}
	return numbers
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// An array is a typed slice, seen as a tensor and as bytes.
type array struct {
	dtype  string
	slice  any
	tensor ddpffi.Tensor
	bytes  []byte
}

func (a array) String() string    { return fmt.Sprintf("%s:%x", a.dtype, a.bytes) }
func (a array) floats() []float32 { return a.slice.([]float32) }

func makeArray[T ddpffi.Element](dtype string, data []byte, shape []int) array {
	// The extra element gives even an empty array an address.
	values := make([]T, len(data)/int(unsafe.Sizeof(*new(T)))+1)
	bytes := unsafe.Slice((*byte)(unsafe.Pointer(&values[0])), len(data))
	copy(bytes, data)
	values = values[:len(values)-1]
	return array{dtype, values, ddpffi.Of(values, shape...), bytes}
}

var makers = map[string]func(string, []byte, []int) array{
	"int8": makeArray[int8], "int16": makeArray[int16], "int32": makeArray[int32], "int64": makeArray[int64],
	"uint8": makeArray[uint8], "uint16": makeArray[uint16], "uint32": makeArray[uint32], "uint64": makeArray[uint64],
	"float16": makeArray[ddpffi.Float16], "bfloat16": makeArray[ddpffi.BFloat16],
	"float32": makeArray[float32], "float64": makeArray[float64],
	"complex64": makeArray[complex64], "complex128": makeArray[complex128], "bool": makeArray[bool],
}

func tensorsOf(arrays []array) (tensors []ddpffi.Tensor) {
	for _, each := range arrays {
		tensors = append(tensors, each.tensor)
	}
	return tensors
}

// show writes a list as words.
func show[T any](values []T) string { return strings.Trim(fmt.Sprint(values), "[]") }

func commas(numbers []int) string { return strings.ReplaceAll(show(numbers), " ", ",") }

func quoted(values [][]byte, err error) (any, error) {
	var words []string
	for _, value := range values {
		words = append(words, "'"+string(value)+"'")
	}
	return show(words), err
}

func quotedOne(value []byte, err error) (any, error) { return quoted([][]byte{value}, err) }
