PYTHON ?= python3
BIN := .venv/bin
MODEL := ibm-granite/granite-3.1-1b-a400m-instruct
DEMO := granite-4bit
NATIVE := $(shell find cpp tests benchmarks examples -path cpp/ort/include -prune -o -name '*.cc' -print -o -name '*.cu' -print -o -name '*.h' -print)
CHECKS_PYTHON ?= $(abspath $(BIN))/python
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: cuda-packages install demo test test-slow lint

# Python files are used where they are; the native library is built again when its sources change.
install: .venv/installed
.venv/installed: pyproject.toml constraints.txt cpp/CMakeLists.txt $(filter cpp/%,$(NATIVE))
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/pip install --quiet --constraint constraints.txt --config-settings build-dir=build/install --editable ".[test,lint]"
	touch $@

# For the CUDA tests, which need no GPU: ONNX Runtime's provider, and NVIDIA's compiler and headers.
# They stay out of .venv, since onnxruntime-gpu would overwrite onnxruntime there.
UNPACK := $(PYTHON) -m pip install --quiet --no-deps --no-compile --constraint constraints.txt --target
cuda-packages: build/cuda/installed
build/cuda/installed: constraints.txt
	rm -rf build/cuda
	$(UNPACK) build/cuda/provider onnxruntime-gpu
	$(UNPACK) build/cuda/toolkit nvidia-cuda-cccl nvidia-cuda-crt nvidia-cuda-nvcc nvidia-cuda-runtime nvidia-nvvm
	cd build/cuda/toolkit/nvidia/cu13 && ln -s lib lib64 && ln -s libcudart.so.13 lib/libcudart.so
	touch $@

demo: install
	$(BIN)/qmoe export $(MODEL) -o $(DEMO) --force
	$(BIN)/qmoe run $(DEMO) "Explain in two sentences what a mixture-of-experts model is."
	$(BIN)/qmoe validate $(DEMO)

test: install
	$(PYTEST) -m "not slow"

# Every family, sanitizers and emulated CPUs. .ci/run lists the system packages that these need.
# In their own order the native builds start first, and they take the longest.
test-slow: install
	$(PYTEST) -m slow --no-loadscope-reorder

# Builds a preset of cpp/CMakePresets.json in build/, for tests/cpp/test_native.py.
checks-%:
	cmake -S cpp --preset $* -DPython_EXECUTABLE=$(CHECKS_PYTHON) --no-warn-unused-cli > /dev/null
	MAKEFLAGS= cmake --build build/$* --parallel 2 --target kernel_checks $(if $(filter asan,$*),qmoe)

# clang-tidy reads the unity sources. It finds unused using-declarations only in a main file, hence the grep.
lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/pyright
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	cmake -S cpp -B build/lint -DPython_EXECUTABLE=$(CHECKS_PYTHON) -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON > /dev/null
	{ sed -n 's/^ *"file": "\(.*\)".*/\1/p' build/lint/compile_commands.json; \
	  grep -rlE --include='*.cc' '^ *(using \w*::|namespace \w+ =)' cpp/ops cpp/system; } | \
	  xargs -d '\n' -P 2 -n 1 $(BIN)/clang-tidy --quiet -p build/lint
