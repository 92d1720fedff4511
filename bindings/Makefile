# Builds and checks against the ddpffi that pkg-config finds.
OUT ?= $(abspath ../build/bindings)
PYTHON ?= python3
include toolchains.mk

MODULES := go conformance/go benchmark/go ../examples/embed/go
CRATES := rust conformance/rust benchmark/rust ../examples/embed/rust
LIBDIR = $(shell pkg-config --variable=libdir ddpffi)

.PHONY: ranks rank-go rank-rust benchmark lint lint-go lint-ruby lint-rust format

# The conformance suite's.
ranks: rank-go rank-rust

rank-go: | $(OUT)
	cd conformance/go && $(GO_BUILD) -o "$(OUT)/$@" .

rank-rust: | $(OUT)
	$(CARGO) build --manifest-path conformance/rust/Cargo.toml
	cp "$(CARGO_TARGET_DIR)/debug/$@" "$(OUT)"

benchmark: | $(OUT)
	$(CC) -O2 benchmark/call.c -o "$(OUT)/call-c" $$(pkg-config --cflags --libs ddpffi) -Wl,-rpath,$(LIBDIR)
	cd benchmark/go && $(GO_BUILD) -o "$(OUT)/call-go" .
	$(CARGO) build --release --manifest-path benchmark/rust/Cargo.toml
	cp "$(CARGO_TARGET_DIR)/release/call-rust" "$(OUT)"
	DDPFFI_LIBRARY=$(LIBDIR)/libddpffi.so.1 "$(PYTHON)" benchmark/run.py "$(OUT)"

lint: lint-go lint-ruby lint-rust

lint-go:
	! gofmt -d $(MODULES) 2>&1 | grep .
	for module in $(MODULES); do (cd $$module && go vet ./...) || exit; done

lint-ruby:
	rubocop --cache false --format simple . ../examples/embed

lint-rust:
	for crate in $(CRATES); do (cd $$crate && cargo fmt --check && \
	  $(CARGO) clippy --all-targets -- -D warnings) || exit; done

format:
	gofmt -w $(MODULES)
	for crate in $(CRATES); do (cd $$crate && cargo fmt) || exit; done
	rubocop --cache false --autocorrect --format simple . ../examples/embed

$(OUT):
	mkdir -p "$@"
