# make          build build/libblockquant.so, with the CUDA kernels if nvcc is found
# make demo     run `blockquant report` on built-in data
# make test     run the conformance suite
# make sanitize run the CPU's tests under ASan and UBSan, between guard pages
# make fuzz     fuzz the C ABI
# make bench    run the benchmarks
# make lint     check format, lint and types
# make format   format the Python and the C
# make install  install the library, its header and a pkg-config file under PREFIX
#
# CUDA_ARCHS    such as "80 90 100a"; the default is the cards present, else 90
# NVCC          the CUDA compiler; empty for a CPU-only library
# BUILD         where objects and the library go
# WERROR=1      make warnings errors

BUILD ?= build
PYTHON ?= python3
CFLAGS ?= -O3
NVCC ?= $(firstword $(shell command -v nvcc) $(wildcard $(CUDA_HOME)/bin/nvcc /usr/local/cuda/bin/nvcc))

ifeq ($(MAKELEVEL)$(filter -j%,$(MAKEFLAGS))$(filter clean,$(MAKECMDGOALS)),0)
MAKEFLAGS += -j$(shell getconf _NPROCESSORS_ONLN)
endif

LIBRARY := $(BUILD)/libblockquant.so
WARNINGS := -Wall -Wextra $(if $(WERROR),-Werror)

.PHONY: all install uninstall demo test bench lint format clean FORCE
.DELETE_ON_ERROR:
all: $(LIBRARY)

# ---- CPU ----

# The preprocessor turns each row of the table of instruction sets into assignments.
ISA_ROW := ROW(name, base, lanes, products, tiles, flags, ...)= \
	BASE.name = base; FLAGS.name = flags; TILES.name = tiles; \
	ISA_PARTS += name/integer BQ_IF(lanes, name/casts name/fusion name/tensor_core) BQ_IF(products, name/matmul);
define NEWLINE


endef
ISA_PARTS :=
$(eval $(subst ;,$(NEWLINE),$(shell echo 'BQ_ISAS(ROW)' | \
	$(CC) $(CFLAGS) -E -P -imacros native/cpu/isas/table.h '-D$(ISA_ROW)' - | grep '^ *BASE' | tr -d '"')))
isa_flags = $(if $(filter-out portable,$(1)),$(call isa_flags,$(BASE.$(1))) $(FLAGS.$(1)))

SOURCES := $(filter-out %/for_isa.c,$(sort $(shell find native -name '*.c')))
OBJECTS := $(ISA_PARTS:%=$(BUILD)/isas/%.o) $(SOURCES:%=$(BUILD)/%.o) $(BUILD)/embedded.o

# These follow CFLAGS because the bytes depend on them: no fused or reordered float operations.
REQUIRED_CFLAGS := -std=c11 -Inative -fno-fast-math -ffp-contract=off -fno-math-errno -fPIC \
	-fvisibility=hidden -pthread $(if $(NVCC),-DBQ_WITH_CUDA)
# No later flag wholly undoes -Ofast. Linking with fast math would add code that flushes subnormals
# in any process that loads the library.
override CFLAGS := $(CFLAGS:-Ofast=-O3)
REQUIRED_LDFLAGS := $(if $(filter -Ofast,$(CC) $(LDFLAGS)),-O3) -fno-fast-math -fno-unsafe-math-optimizations
LIBRARIES := -pthread -lm -ldl

# Ubuntu's default checks on memcpy keep the kernels' loops from being vectorized.
$(BUILD)/isas/%.o $(BUILD)/native/cpu/%.o: KERNEL_CFLAGS := -U_FORTIFY_SOURCE

$(BUILD)/%.c.o: %.c $(BUILD)/c.flags
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) $(REQUIRED_CFLAGS) $(KERNEL_CFLAGS) $(WARNINGS) -MMD -MP -c $< -o $@

# The stem is <instruction set>/<family>.
.SECONDEXPANSION:
$(BUILD)/isas/%.o: native/cpu/$$(*F)/for_isa.c $(BUILD)/c.flags
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) $(REQUIRED_CFLAGS) $(KERNEL_CFLAGS) $(WARNINGS) $(call isa_flags,$(*D)) \
		-DBQ_ISA=$(*D) '-DBQ_ISA_FILE="cpu/isas/$(*D).h"' '-DBQ_ISA_TILES=$(TILES.$(*D))' -MMD -MP -c $< -o $@

# ---- The kernel sources that NVRTC compiles. Neither this nor the planners need nvcc. ----

# Only what the entry can include is embedded, because the disk cache's key is a hash of all of it.
JIT_ENTRY := native/gpu/fusion/jit_entry.cuh
EMBEDDED := $(sort $(JIT_ENTRY) native/gpu/jit/std_shim.cuh $(filter native/%,$(shell \
	grep '^.include' $(JIT_ENTRY) | $(CC) -MM -MG -nostdinc -Inative -D__CUDACC_RTC__ -x c -)))

# NVRTC has no system headers, so the shim stands in for each of them.
$(BUILD)/embedded.c: $(EMBEDDED)
	@mkdir -p $(@D)
	@echo '#include <stddef.h>' > $@
	@echo 'const unsigned char bq_embedded_sources[] = {' >> $@
	@for path in $(EMBEDDED:native/%=%); do \
		printf '%s\000' $$path; \
		sed 's|^#include <.*|#include "gpu/jit/std_shim.cuh"|' native/$$path; \
		printf '\000'; \
	done | od -An -v -tu1 | sed 's/[0-9][0-9]*/&,/g' >> $@
	@echo '}; const size_t bq_embedded_size = sizeof bq_embedded_sources;' >> $@
	@echo 'const int bq_embedded_count = $(words $(EMBEDDED));' >> $@

$(BUILD)/embedded.o: $(BUILD)/embedded.c $(BUILD)/c.flags
	$(CC) $(CFLAGS) $(REQUIRED_CFLAGS) -c $< -o $@

# ---- CUDA ----

COMMA := ,
ifneq ($(NVCC),)
ifeq ($(origin CUDA_ARCHS),undefined)
PRESENT_ARCHS := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | \
	tr -d . | grep -E '^([89][0-9]|[0-9]{3})$$' | sort -nu)
# Blackwell's conversion instructions exist only in its "a" targets.
CUDA_ARCHS := $(or $(foreach arch,$(PRESENT_ARCHS),$(arch)$(if $(filter 1%,$(arch)),a)),90)
endif
# The last architecture is also embedded as PTX, which newer cards compile when they load it.
PTX_ARCH := $(patsubst %a,%,$(lastword $(CUDA_ARCHS)))
CODE_FLAGS := $(foreach arch,$(CUDA_ARCHS),-gencode arch=compute_$(arch),code=sm_$(arch)) \
	-gencode arch=compute_$(PTX_ARCH),code=compute_$(PTX_ARCH)
# These kernels are for sm_90a alone. For any other target they are empty, and are never launched.
$(BUILD)/native/gpu/matmul/wgmma_% $(BUILD)/native/gpu/matmul/skinny_%: CODE_FLAGS := \
	$(if $(filter 90 90a,$(CUDA_ARCHS)), \
	-gencode arch=compute_90a$(COMMA)code=sm_90a,-gencode arch=compute_80$(COMMA)code=compute_80)
REQUIRED_NVCCFLAGS := -std=c++17 -Inative -O3 --fmad=false --ftz=false --prec-div=true \
	$(addprefix -Xcompiler=,-fPIC -fvisibility=hidden -fno-exceptions $(WARNINGS)) \
	$(if $(WERROR),-Werror all-warnings)
# nvcc may be a wrapper script, so ask it where its toolkit is.
CUDA_ROOT := $(shell $(NVCC) --dryrun -x cu -c /dev/null 2>&1 | sed -n 's/^.. TOP=//p')
OBJECTS := $(patsubst %,$(BUILD)/%.o,$(sort $(shell find native -name '*.cu'))) $(OBJECTS)
LIBRARIES += -L$(CUDA_ROOT)/lib64 -L$(CUDA_ROOT)/lib -lcudart_static -lstdc++ -lrt
endif

$(BUILD)/%.cu.o: %.cu $(BUILD)/cuda.flags
	@mkdir -p $(@D)
	$(NVCC) $(NVCCFLAGS) $(REQUIRED_NVCCFLAGS) $(CODE_FLAGS) -MMD -MP -c $< -o $@

# ---- The library ----

version_part = $(shell sed -n 's/^.define BQ_VERSION_$(1) //p' native/blockquant.h)
VERSION := $(call version_part,MAJOR).$(call version_part,MINOR)
SONAME := libblockquant.so.$(basename $(VERSION))

# Its worker threads outlive a dlclose, so it is never unloaded.
$(LIBRARY): $(OBJECTS) native/exports.map
	$(CC) $(LDFLAGS) $(REQUIRED_LDFLAGS) -shared \
		-Wl,-soname,$(SONAME),--version-script=native/exports.map,-z,nodelete \
		$(OBJECTS) $(LIBRARIES) -o $@.new
	@mv $@.new $@
	@test $(@F) = $(SONAME) || ln -sf $(@F) $(@D)/$(SONAME)
	@echo "Built $@: $(if $(NVCC),CPU kernels and CUDA kernels for $(CUDA_ARCHS:%=sm_%),CPU kernels only (no nvcc))"

# A flags file changes only with its command line, and then its objects are rebuilt.
COMMAND_c = $(CC) $(CFLAGS) $(REQUIRED_CFLAGS) $(WARNINGS) $(LDFLAGS)
COMMAND_cuda = $(NVCC) $(NVCCFLAGS) $(REQUIRED_NVCCFLAGS) $(CUDA_ARCHS)
$(BUILD)/c.flags $(BUILD)/cuda.flags: $(BUILD)/%.flags: FORCE
	@mkdir -p $(@D)
	@echo '$(COMMAND_$*)' | cmp -s - $@ || echo '$(COMMAND_$*)' > $@

-include $(OBJECTS:.o=.d)

PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
INCLUDEDIR ?= $(PREFIX)/include

install: $(LIBRARY)
	install -d "$(DESTDIR)$(INCLUDEDIR)" "$(DESTDIR)$(LIBDIR)/pkgconfig"
	install -m 644 native/blockquant.h "$(DESTDIR)$(INCLUDEDIR)"
	install -m 755 $(LIBRARY) "$(DESTDIR)$(LIBDIR)/libblockquant.so.$(VERSION)"
	ln -sf libblockquant.so.$(VERSION) "$(DESTDIR)$(LIBDIR)/$(SONAME)"
	ln -sf $(SONAME) "$(DESTDIR)$(LIBDIR)/libblockquant.so"
	printf '%s\n' "libdir=$$(realpath -ms "$(LIBDIR)")" \
		"includedir=$$(realpath -ms "$(INCLUDEDIR)")" '' 'Name: blockquant' \
		'Description: Block-scaled quantization on CPUs and NVIDIA GPUs' 'Version: $(VERSION)' \
		'Cflags: -I"$${includedir}"' 'Libs: -L"$${libdir}" -lblockquant' \
		| install -m 644 /dev/stdin "$(DESTDIR)$(LIBDIR)/pkgconfig/blockquant.pc"

uninstall:
	rm -f "$(DESTDIR)$(INCLUDEDIR)/blockquant.h" "$(DESTDIR)$(LIBDIR)/pkgconfig/blockquant.pc" \
		$(foreach name,libblockquant.so $(SONAME) libblockquant.so.$(VERSION),"$(DESTDIR)$(LIBDIR)/$(name)")

clean:
	rm -rf $(BUILD)

include tasks.mk
