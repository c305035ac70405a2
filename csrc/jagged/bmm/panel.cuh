// A *panel* is the part of one factor that a block holds in shared memory for one step.
//
// Of a factor's two dims, the product sums over the *inner* one, and the *outer* one stays. A panel
// keeps the order that the factor has in memory, so it consists of *lines* along either.
#pragma once

#include <cuda_pipeline.h>

#include <algorithm>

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
};

__device__ inline uint32_t shared_address(const void* address) {
  return __cvta_generic_to_shared(address);
}

// Starts to copy a piece, or zeros if it is not wanted.
template <int Bytes>
__device__ void copy_to_shared(char* target, const char* source, bool is_wanted) {
  if constexpr (Bytes == 2 || !kIsAmpereOrLater) {
    *reinterpret_cast<Word<Bytes>*>(target) = load_or_zeros<Word<Bytes>>(is_wanted, source);
  } else if constexpr (Bytes == 16) {
    asm volatile(
        "{.reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, "
        "skip;}" ::"r"(shared_address(target)),
        "l"(source), "r"(uint32_t{is_wanted}));
  } else {
    asm volatile(
        "{.reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async.ca.shared.global [%0], [%1], %3, "
        "skip;}" ::"r"(shared_address(target)),
        "l"(source), "r"(uint32_t{is_wanted}), "n"(Bytes));
  }
}

// A thread's pieces of a tile. They are in one column, `kStep` lines apart.
template <int NumLines, int LineBytes, int PieceBytes>
struct Pieces {
  static constexpr int kPerLine = LineBytes / PieceBytes, kStep = kBmmThreads / kPerLine;
  static constexpr int kUnrolled = std::min(NumLines / kStep, PieceBytes > 2 ? 16 : 8);

  int line = threadIdx.x / kPerLine;
  int byte = threadIdx.x % kPerLine * PieceBytes;

  // Calls `visit(line, address)`, for a matrix in which the tile begins at `first`.
  template <class Byte, class Visit>
  __device__ void for_each(Byte* first, int64_t stride, Visit visit) const {
    Byte* address = first + (line * stride + byte);
#pragma unroll kUnrolled
    for (int done = 0; done < NumLines; done += kStep, address += kStep * stride) {
      visit(line + done, address);
    }
  }
};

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
  template <int PieceBytes>
  __device__ void fetch(const Lines& factor, const char* first, int num_outer, int num_inner) {
    const Pieces<kNumLines, kLineLength * sizeof(T), PieceBytes> pieces;
    const bool is_in_line = pieces.byte < (LinesAreInner ? num_inner : num_outer) * int{sizeof(T)};
    const int num_lines = !is_in_line ? 0 : LinesAreInner ? num_outer : num_inner;
    pieces.for_each(first, factor.stride, [&](int line, const char* source) {
      char* target = reinterpret_cast<char*>(lines[line]) + pieces.byte;
      copy_to_shared<PieceBytes>(target, source, line < num_lines);
    });
  }
};

}  // namespace serrate::jagged
