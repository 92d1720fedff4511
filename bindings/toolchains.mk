# How the programs that use the packages are built.
export CARGO_TARGET_DIR ?= $(abspath $(dir $(lastword $(MAKEFILE_LIST)))../build/cargo)
CARGO_TARGET_DIR := $(CARGO_TARGET_DIR)
CARGO := MAKEFLAGS= cargo --offline --quiet
# Go's cache does not notice when pkg-config's answer changes, but it does notice these flags.
export CGO_CFLAGS := -O2 $(shell pkg-config --silence-errors --cflags --libs-only-L ddpffi)
GO_BUILD := CGO_ENABLED=1 go build -buildvcs=false
