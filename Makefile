# PYTHON=... uses an interpreter of your own, which has pyproject.toml's packages, in place of .venv.
PYTHON ?= $(CURDIR)/.venv/bin/python
JOBS ?= $(shell nproc)
CMAKE_FLAGS ?=

CONFIGURE = cmake -S . -G Ninja --log-level=WARNING $(CMAKE_FLAGS)
IN_TREE = PYTHONPATH=$(CURDIR)/build/dev/python:$(CURDIR)/packages/deep_ep
PYTEST = $(IN_TREE) $(PYTHON) -m pytest -q
VENV = $(if $(filter $(CURDIR)/.venv/%,$(PYTHON)),.venv/ready)

# tests/install builds the wheel from a copy of the tree, and takes from this cache what build/dev has compiled.
export CCACHE_DIR ?= $(CURDIR)/build/ccache
export CCACHE_BASEDIR = $(CURDIR)
export CMAKE_FLAGS
# Without its depend mode, ccache overlooks a change to code that only the second CUDA architecture compiles.
CACHED = -DCMAKE_CXX_COMPILER_LAUNCHER=ccache '-DCMAKE_CUDA_COMPILER_LAUNCHER=env;CCACHE_DEPEND=1;ccache'

.PHONY: demo configure build test test-native test-python test-gpu test-gin memcheck sanitize lint clean

demo:
	scripts/install-packages build
	$(CONFIGURE) -B build/demo
	cmake --build build/demo -j $(JOBS) --target moeferry_cli
	build/demo/bin/moeferry selftest
	build/demo/bin/moeferry bench --tokens 128

.venv/ready: pyproject.toml
	scripts/install-packages test
	scripts/make-venv
	touch $@

configure: $(VENV)
	scripts/install-packages test
	$(CONFIGURE) -B build/dev -DMOEFERRY_TESTS=ON -DMOEFERRY_PYTHON=ON -DPython_EXECUTABLE=$(PYTHON) $(CACHED)

build: configure
	cmake --build build/dev -j $(JOBS)

# Tests that need a GPU run too if there is one, and otherwise say that they were skipped.
test: test-native test-python

test-native: build
	ctest --test-dir build/dev --output-on-failure -j 2

test-python: build
	$(PYTEST)

test-gpu: build
	build/dev/bin/moeferry selftest --device cuda
	build/dev/bin/moeferry_conformance --gtest_filter='Cuda*'
	build/dev/bin/failure_test --gtest_filter='*Gpu*'
	$(PYTEST) -m cuda

test-gin: build
	$(IN_TREE) PYTHON=$(PYTHON) tests/gin/run build/dev/bin

# Under the checker, NCCL takes over 30 s to load its kernels.
MEMCHECK = MOEFERRY_TEST_EXACT_BUFFERS=1 MOEFERRY_TIMEOUT=150 compute-sanitizer --target-processes all --error-exitcode 1

# NCCL's set-up probes kernels that were built for other GPUs, and each probe would count as an error of the API.
memcheck: build
	$(MEMCHECK) build/dev/bin/moeferry_conformance --gtest_filter='Cuda*.Memcheck*-CudaNodes.*'
	$(MEMCHECK) --report-api-errors no build/dev/bin/moeferry_conformance --gtest_filter='CudaNodes.Memcheck*'

sanitize: sanitize-address sanitize-thread

sanitize-address: SANITIZERS = address,undefined
sanitize-thread: SANITIZERS = thread
sanitize-%:
	scripts/install-packages test
	$(CONFIGURE) -B build/$* -DMOEFERRY_TESTS=ON -DMOEFERRY_CUDA=OFF -DMOEFERRY_COMMAND=OFF \
	  -DMOEFERRY_SANITIZE=$(SANITIZERS)
	$(NICE) cmake --build build/$* -j $(JOBS)
	ctest --test-dir build/$* --output-on-failure -j 2

lint: configure
	scripts/install-packages lint
	scripts/lint build/dev $(PYTHON)

clean:
	rm -rf build
