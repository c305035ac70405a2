// A *panel* is the part of one factor that a block holds in shared memory for one step.
//
// Of a factor's two dims, the product sums over the *inner* one, and the *outer* one stays. A panel
// keeps the order that the factor has in memory, so it consists of *lines* along either.
#pragma once

#include <cuda_pipeline.h>

#include "common/access.cuh"
#include "common/indices.cuh"

namespace serrate::jagged {

constexpr int kBmmThreads = 128;

#if __CUDA_ARCH__ >= 800
constexpr bool kIsAmpereOrLater = true;
#else
constexpr bool kIsAmpereOrLater = false;
#endif

// A matrix whose lines are dense.
struct Lines {  // [rust]
  const char* data;
  int64_t stride;        // The bytes from one line to the next.
  int64_t batch_stride;  // The bytes from one segment's matrix to the next, if each has its own.
  uint32_t alignment;    // This many bytes divide the address of every line.
};

__device__ inline uint32_t shared_address(const void* address) {
  return __cvta_generic_to_shared(address);
}

// Starts to copy `size` bytes, and fills the rest of `Bytes` with zeros.
template <int Bytes>
__device__ void copy_to_shared(char* target, const char* source, int size) {
  if constexpr (Bytes == 2 || !kIsAmpereOrLater) {
#pragma unroll
    for (int i = 0; i < Bytes; i += 2) {
      *reinterpret_cast<uint16_t*>(target + i) = load_or_zeros<uint16_t>(i < size, source + i);
    }
  } else if constexpr (Bytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)),
                 "l"(source), "r"(size));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(target)),
                 "l"(source), "n"(Bytes), "r"(size));
  }
}

// Calls `visit(line, byte)` for this thread's pieces of a tile. All are in one column.
template <int NumLines, int LineBytes, int PieceBytes, class Visit>
__device__ void for_each_piece(Visit visit) {
  constexpr int kPerLine = LineBytes / PieceBytes, kLinesAtOnce = kBmmThreads / kPerLine;
  constexpr int kUnrolled = PieceBytes == kMaxAccessBytes ? NumLines : 4;
#pragma unroll kUnrolled
  for (int first = 0; first < NumLines; first += kLinesAtOnce) {
    visit(int(first + threadIdx.x / kPerLine), int(threadIdx.x % kPerLine * PieceBytes));
  }
}

template <class T, int Outer, bool LinesAreInner>
struct Panel {
  static constexpr bool kLinesAreInner = LinesAreInner;
  static constexpr int kInner = 64 / sizeof(T);
  static constexpr int kNumLines = LinesAreInner ? Outer : kInner;
  static constexpr int kLineLength = LinesAreInner ? kInner : Outer;
  // It spreads the lines that a warp reads together over all banks.
  static constexpr int kGap = LinesAreInner ? 16 / sizeof(T) : 8;

  alignas(16) T lines[kNumLines][kLineLength + kGap];

  __device__ const T& at(int outer, int inner) const {
    return LinesAreInner ? lines[outer][inner] : lines[inner][outer];
  }

  __device__ static const char* address_in(const Lines& factor, int64_t outer, int64_t inner) {
    return LinesAreInner ? factor.data + outer * factor.stride + inner * sizeof(T)
                         : factor.data + inner * factor.stride + outer * sizeof(T);
  }

  // Starts to copy from `first` on, with zeros beyond the two sizes. The whole block calls this.
  __device__ void fetch(const Lines& factor, const char* first, int num_outer, int num_inner) {
    const int num_lines = LinesAreInner ? num_outer : num_inner;
    const int num_bytes = (LinesAreInner ? num_inner : num_outer) * sizeof(T);
    with_width<kMaxAccessBytes / sizeof(T)>(factor.alignment / sizeof(T), [&](auto width) {
      constexpr int kBytes = decltype(width)::value * sizeof(T);
      for_each_piece<kNumLines, kLineLength * sizeof(T), kBytes>([&](int line, int byte) {
        const int size = line < num_lines ? min(max(num_bytes - byte, 0), kBytes) : 0;
        copy_to_shared<kBytes>(reinterpret_cast<char*>(lines[line]) + byte,
                               first + line * factor.stride + byte, size);
      });
    });
  }
};

}  // namespace serrate::jagged
