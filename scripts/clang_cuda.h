#pragma once

// Declares what nvcc has and clang's CUDA headers lack, so that clang-tidy can read the kernels.

template <class T>
__device__ void __stwb(T* address, T value);  // NOLINT(bugprone-reserved-identifier)

// NCCL's headers use it.
#define typeof __typeof__  // NOLINT(readability-identifier-naming)
