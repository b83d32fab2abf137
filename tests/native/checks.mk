# Checks of the C++ that need other builds of it. Each build goes in its own folder under build/.

.PHONY: sanitize test-arm test-clang test-disassembly

HEADERS := $(wildcard csrc/*.h csrc/kernels/*.h)
OBJECTS := $(patsubst csrc/%.cpp,%.o,$(wildcard csrc/*.cpp))
NATIVE_FLAGS := -std=c++17 -ffp-contract=fast -fno-math-errno -Wno-psabi -Wall
EXTENSION := simkernels/backends/cpu/_kernels.so
# How many cases the fuzz draws for each kernel. Case i is the same in every run.
CASES ?= 100

# $(call copy_package,FOLDER) puts the Python files beside an extension, to shadow the checkout's.
copy_package = tar -c --exclude '*.so' --exclude __pycache__ simkernels | tar -x -C $(1)
pytest_in = PYTHONPATH=$(1) $(BIN)/python -P -m pytest
# $(call build_extension,FOLDER) builds as `pip install` does, and keeps the objects.
build_extension = $(BIN)/python setup.py -q build_ext --build-lib $(1) --build-temp $(1)

# Needs GCC on Linux. setup.py would add -O3, and -fwrapv, which hides overflow from UBSan.
SANITIZERS := -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all

build/sanitize/%.o: csrc/%.cpp $(HEADERS)
	@mkdir -p $(@D)
	g++ $(NATIVE_FLAGS) $(SANITIZERS) -O1 -g1 -fPIC -fvisibility=hidden -DSK_EMULATE_AVX512 \
		-D_GLIBCXX_ASSERTIONS $$($(BIN)/python -m pybind11 --includes) -c $< -o $@

build/sanitize/$(EXTENSION): $(addprefix build/sanitize/,$(OBJECTS))
	@mkdir -p $(@D)
	g++ $(SANITIZERS) -shared $^ -o $@

# ASan must find libstdc++ at start-up to follow exceptions. Bytes of 255 make unset floats NaN.
sanitize: $(VENV)/.dev build/sanitize/$(EXTENSION)
	$(call copy_package,build/sanitize)
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:malloc_fill_byte=255:max_malloc_fill_size=16777216 \
	UBSAN_OPTIONS=print_stacktrace=1 SIMKERNELS_FUZZ_CASES=$(CASES) \
		$(call pytest_in,build/sanitize) -v --capture=sys tests/test_fuzz.py \
		tests/native/check_large.py

# Needs Debian's g++-aarch64-linux-gnu and qemu-user.
ARM_CXX ?= aarch64-linux-gnu-g++

build/arm/%.o: csrc/%.cpp $(HEADERS)
	@mkdir -p $(@D)
	$(ARM_CXX) $(NATIVE_FLAGS) -O3 -c $< -o $@

build/arm/server: tests/native/server.cpp build/arm/target_baseline.o build/arm/threads.o
	$(ARM_CXX) $(NATIVE_FLAGS) -O1 -static -pthread -Icsrc $^ -o $@

test-arm: $(VENV)/.dev $(VENV)/.built build/arm/server
	$(BIN)/pytest tests/native/check_arm.py

test-clang: $(VENV)/.dev
	CC=clang CXX=clang++ $(call build_extension,build/clang)
	$(call copy_package,build/clang)
	$(call pytest_in,build/clang) tests/test_tile_edges.py tests/test_fuzz.py -k "cpu or fuzz"

# Needs x86-64 and objdump, but not a processor with AVX-512.
test-disassembly: $(VENV)/.dev
	$(call build_extension,build/disassembly)
	$(BIN)/pytest tests/native/check_disassembly.py
