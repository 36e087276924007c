PREFIX ?= /usr/local
TERNEL_CACHE ?= $(HOME)/.cache/ternel
# Users' paths reach the recipes as environment variables, so that the shell never parses them.
export PREFIX DESTDIR TERNEL_CACHE MODEL HOST HOST_SOURCE SEED LLAMA_CPP_DIR

VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
SONAME := libternel.so.0
# The build that `install-files` installs.
BUILD_DIRECTORY := target/install/release
# Runs a command with the Python tools, cmake and ninja on its path.
WITH_TOOLS := PATH="$$TERNEL_CACHE/venv/bin:$$PATH"

.PHONY: build tools demo test-kernels test test-emulated test-avx512 test-full test-host harness lint lint-workflow \
	header bench bench-quick bench-arm installable install install-files uninstall dist

build:
	cargo build --release

tools:
	@cmp -s tools/requirements.txt "$$TERNEL_CACHE/venv/requirements.txt" || { \
		echo "==> installing the Python tools, once" && \
		python3 -m venv "$$TERNEL_CACHE/venv" && \
		"$$TERNEL_CACHE/venv/bin/python3" -m pip install -q -r tools/requirements.txt && \
		cp tools/requirements.txt "$$TERNEL_CACHE/venv/"; }

demo: build tools
	@$(WITH_TOOLS) python3 tools/demo.py "$$MODEL"

test-kernels:
	cargo test --release --no-default-features --features trial --lib --test kernels

test: tools
	@echo "==> 1 of 3: the kernels unoptimized, with overflow checks"
	cargo test --config profile.dev.package.ternel.opt-level=0 --no-default-features --features trial --lib --test kernels
	@echo "==> 2 of 3: the kernels, the C API and the command"
	cargo test --release
	@echo "==> 3 of 3: real hosts, which are built as the tests first need them"
	$(WITH_TOOLS) cargo test --release --test hosts --test isas

test-emulated: test-avx512
	tools/run-matching-tests --release --test isas -- --ignored
	$(WITH_TOOLS) tools/run-matching-tests --release --test hosts -- --ignored arm::quick::

test-avx512: tools
	$(WITH_TOOLS) tools/run-matching-tests --release --test hosts -- --ignored avx512::

test-full: test
	$(WITH_TOOLS) cargo test --release --test hosts --test isas -- --ignored

lint: tools
	cargo fmt --check
	cargo clippy --all-targets --test hosts --test isas -- -D warnings
	cargo clippy --no-default-features -- -D warnings
	$(WITH_TOOLS) shellcheck .ci/run tools/run-matching-tests
	$(WITH_TOOLS) ruff format --check
	$(WITH_TOOLS) ruff check
	$(WITH_TOOLS) mypy tools benches packaging

lint-workflow: tools
	actionlint="$$(cd tools && $(WITH_TOOLS) python3 -c \
		'import cache; print(cache.install_conda_packages("actionlint", "actionlint"))')/bin/actionlint" && \
		$(WITH_TOOLS) "$$actionlint"

test-host: harness tools
	$(WITH_TOOLS) python3 tools/check_host.py "$$HOST"

harness: build
	$(CC) -std=c11 -O2 -ffp-contract=off -Iinclude c_tests/harness.c target/release/libternel.a \
		-lpthread -ldl -lm -o target/harness
	target/harness "$$HOST" $$SEED

header:
	TERNEL_WRITE_HEADER=1 tools/run-matching-tests --test c_api -- header_is_current

bench: build tools
	$(WITH_TOOLS) cargo bench --bench rows --bench shares
	$(WITH_TOOLS) PYTHONPATH=tools python3 benches/sweep.py
	$(WITH_TOOLS) PYTHONPATH=tools python3 benches/whole_models.py

bench-quick: build tools
	$(WITH_TOOLS) PYTHONPATH=tools python3 benches/sweep.py --quick

bench-arm: tools
	$(WITH_TOOLS) PYTHONPATH=tools python3 benches/arm.py

# A separate build: the library has a soname, and the command loads it instead of embedding a copy.
installable: target/install/release/ternel
target/install/release/ternel: Cargo.toml Cargo.lock build.rs $(shell find src -name '*.rs')
	TERNEL_SONAME=$(SONAME) cargo build --release --locked --no-default-features --features cli --target-dir target/install
	touch $@

TEMPLATES := pkgconfig/ternel.pc cmake/ternel/ternel-config.cmake cmake/ternel/ternel-config-version.cmake
ROOT := "$$DESTDIR$$PREFIX"

install: installable
	$(MAKE) install-files

install-files:
	install -D -m 755 $(BUILD_DIRECTORY)/ternel $(ROOT)/bin/ternel
	install -D -m 755 $(BUILD_DIRECTORY)/libternel.so $(ROOT)/lib/libternel.so.$(VERSION)
	install -D -m 644 $(BUILD_DIRECTORY)/libternel.a $(ROOT)/lib/libternel.a
	install -D -m 644 include/ternel.h $(ROOT)/include/ternel.h
	ln -sf libternel.so.$(VERSION) $(ROOT)/lib/$(SONAME)
	ln -sf $(SONAME) $(ROOT)/lib/libternel.so
	for file in $(TEMPLATES); do \
		sed 's/@VERSION@/$(VERSION)/; s/@SONAME@/$(SONAME)/' include/$${file##*/}.in | \
		install -D -m 644 /dev/stdin $(ROOT)/lib/$$file || exit; \
	done

uninstall:
	rm -f $(ROOT)/bin/ternel $(ROOT)/include/ternel.h \
		$(addprefix $(ROOT)/lib/,libternel.a libternel.so $(SONAME) libternel.so.$(VERSION) $(TEMPLATES))
	[ ! -d $(ROOT)/lib/cmake/ternel ] || rmdir $(ROOT)/lib/cmake/ternel

dist: tools
	$(WITH_TOOLS) PYTHONPATH=tools python3 packaging/dist.py
