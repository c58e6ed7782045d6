# Tasks that need Python. Each installs what it needs into VENV, and runs the checkout's own code.
#
# VENV          the environment, made if it is missing; empty to use PYTHON's packages as they are
# EXTRAS        more of pyproject.toml's extras to install, such as "torch peers"
# PYTEST_FLAGS  such as "-k nvfp4", or "-m ''" to include the slow tests
# FUZZ_SECONDS  how long `make fuzz` runs
# FUZZ_FLAGS    libFuzzer's options instead, or the file of an input to run again

VENV ?= .venv
TOOLS := $(if $(VENV),$(VENV)/bin/)
INTERPRETER := $(if $(VENV),$(TOOLS)python,$(PYTHON))
RUN := PYTHONPATH=spec:bindings BLOCKQUANT_LIBRARY=$(LIBRARY) $(INTERPRETER)
C_FILES = $(shell find native $(wildcard conformance benchmarks examples) -name target -prune -o \
	\( -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh' \) -print)
BENCHMARKS ?= cpu_casts cpu_fusion cpu_matmul cpu_tensor_cores gpu_casts gpu_everyday \
	gpu_fusion gpu_host_time gpu_matmul matmul convert explain models

# One target for all the goals' extras, so that two pips never run at once.
NEEDED := $(sort $(EXTRAS) $(if $(filter test sanitize,$(MAKECMDGOALS)),test) \
	$(if $(filter lint format,$(MAKECMDGOALS)),lint))
ENVIRONMENT := $(if $(VENV),$(VENV)/installed$(subst $() ,,$(NEEDED:%=-%)))

$(ENVIRONMENT): pyproject.toml
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet 'tomli; python_version < "3.11"'
	$(VENV)/bin/python .ci/requirements.py $(NEEDED) > $@.txt
	$(VENV)/bin/pip install --quiet --requirement $@.txt
	@mv $@.txt $@

demo: $(LIBRARY) $(ENVIRONMENT)
	$(RUN) -m blockquant report --demo

# Tests that run make themselves must not inherit this run's variables and job slots.
pytest_on = env -u MAKEFLAGS -u MAKELEVEL -u MFLAGS BLOCKQUANT_LIBRARY=$(abspath $(1)) \
	$(INTERPRETER) -m pytest --numprocesses auto --maxprocesses 8

test: $(LIBRARY) $(ENVIRONMENT)
	$(call pytest_on,$(LIBRARY)) $(PYTEST_FLAGS)

bench: $(LIBRARY) $(ENVIRONMENT)
	@status=0; for name in $(BENCHMARKS); do \
		echo "== benchmarks/$$name.py"; $(RUN) benchmarks/$$name.py || status=1; \
	done; exit $$status

lint: $(ENVIRONMENT)
	$(TOOLS)ruff check
	$(TOOLS)ruff format --check
	$(TOOLS)mypy
	@$(TOOLS)clang-format --dry-run --Werror $(C_FILES)

format: $(ENVIRONMENT)
	$(TOOLS)ruff check --select I --fix
	$(TOOLS)ruff format
	@$(TOOLS)clang-format -i $(C_FILES)

# ---- Sanitizers ----

.PHONY: sanitize fuzz
SANITIZERS := -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all
SANITIZED_CFLAGS := -O2 -g1 -DBQ_SMALL_CODE $(SANITIZERS)

$(BUILD)/sanitize/libblockquant.so: FORCE
	@$(MAKE) --silent BUILD=$(@D) NVCC= CC=gcc CFLAGS="$(SANITIZED_CFLAGS)" LDFLAGS="$(SANITIZERS)"

# Python is not instrumented, so ASan is preloaded, with the C++ library whose `throw` it wraps.
# Output is not captured, since a report ends the process.
# gcc 13 misaligns AVX-512's locals in the frames that it makes to detect a use after return.
ASAN_SETTINGS := detect_leaks=0:detect_stack_use_after_return=0:allocator_may_return_null=1
SANITIZER_ENVIRONMENT = ASAN_OPTIONS=$(ASAN_SETTINGS):abort_on_error=1 \
	UBSAN_OPTIONS=print_stacktrace=1:abort_on_error=1 \
	LD_PRELOAD="$(shell gcc -print-file-name=libasan.so) libstdc++.so.6"

KERNEL_TESTS := $(addprefix conformance/,api gpu operations products records tools)
fenced_tests = EXAMPLES=$${EXAMPLES:-30} $(call pytest_on,$(1)) --fence=$(2) --capture=sys \
	-m 'not gpu and not slow' $(KERNEL_TESTS) $(PYTEST_FLAGS)

sanitize: $(BUILD)/sanitize/libblockquant.so $(LIBRARY) $(ENVIRONMENT)
	$(SANITIZER_ENVIRONMENT) $(call fenced_tests,$<,end) conformance/pitfalls --ignore-glob='*torch*'
	$(call fenced_tests,$(LIBRARY),start)

FUZZ := $(BUILD)/fuzz
FUZZ_SECONDS ?= 60
FUZZ_FLAGS ?= -max_total_time=$(FUZZ_SECONDS)

# Only the library's coverage guides the search. Tracing its comparisons would only slow it, since
# the target draws the limits itself.
$(FUZZ)/libblockquant.so: FORCE
	@$(MAKE) --silent BUILD=$(@D) NVCC= CC=clang LDFLAGS= \
		CFLAGS="$(SANITIZED_CFLAGS) -fsanitize=fuzzer-no-link -fno-sanitize-coverage=trace-cmp"

FUZZ_OBJECTS := $(patsubst conformance/fuzz/%.c,$(FUZZ)/target/%.o,$(wildcard conformance/fuzz/*.c))
-include $(FUZZ_OBJECTS:.o=.d)

$(FUZZ)/target/%.o: conformance/fuzz/%.c
	@mkdir -p $(@D)
	clang -std=c11 -Inative -O2 -g1 -ffp-contract=off $(WARNINGS) -Wno-unused-parameter \
		-Wno-missing-field-initializers -MMD -MP -c $< -o $@

$(FUZZ)/fuzzer: $(FUZZ_OBJECTS) $(FUZZ)/libblockquant.so
	clang $(SANITIZERS) -fsanitize=fuzzer $^ -Wl,-rpath,'$$ORIGIN' -lm -o $@

# Counting how often an edge is taken would only lead to large shapes.
fuzz: $(FUZZ)/fuzzer
	UBSAN_OPTIONS=print_stacktrace=1 $< -artifact_prefix=$(FUZZ)/ -timeout=60 \
		-max_len=512 -use_counters=0 $(FUZZ_FLAGS)
