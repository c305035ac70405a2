// A Multiplier is a thread's share of a block's square tile of the product. It has:
//   sums             its elements.
//   add(a, b, rows)  which adds the product of two panels. Only the first `rows` matter.
//   visit(f)         which calls f(row, column, sum) for each element.
// Each adds along the inner dim in an order that does not depend on the panels' layout.
#pragma once

#include "common/launch.cuh"
#include "common/number.cuh"
#include "jagged/bmm/panel.cuh"

namespace serrate::jagged {

// Short segments leave the last warps idle. Taking turns spreads the rest over the schedulers.
__device__ inline int rotated_warp() {
  return (threadIdx.x / kWarpSize + blockIdx.x) % (kBmmThreads / kWarpSize);
}

// A warp has 16 rows, of which each thread has four, and eight columns. It rounds as IEEE does.
template <class T, class A, class B>
struct ScalarMultiplier {
  static constexpr int kRows = 4, kColumns = 8, kDepth = 4;

  Wide<T> sums[kRows * kColumns] = {};

  __device__ void add(const A& a, const B& b, int num_rows) {
    if (first_row() >= num_rows) return;
#pragma unroll
    for (int inner = 0; inner < A::kInner; inner += kDepth) {
      Wide<T> left[kRows][kDepth], right[kColumns][kDepth];
      read(a, inner, row_of, left), read(b, inner, column_of, right);
#pragma unroll
      for (int k = 0; k < kDepth; ++k) {
#pragma unroll
        for (int i = 0; i < kRows * kColumns; ++i) {
          sums[i] = fma(left[i / kColumns][k], right[i % kColumns][k], sums[i]);
        }
      }
    }
  }

  template <class Visit>
  __device__ void visit(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kRows * kColumns; ++i) {
      visit(row_of(i / kColumns), column_of(i % kColumns), sums[i]);
    }
  }

 private:
  __device__ static int first_row() { return 16 * rotated_warp(); }

  // Neighbouring lanes take neighbouring lines, or neighbouring fours of one line.
  template <class Panel, int Lanes>
  __device__ static int spread(int lane, int i) {
    return Panel::kLinesAreInner ? lane + Lanes * i : 4 * (i / 4 * Lanes + lane) + i % 4;
  }
  __device__ static int row_of(int i) {
    return first_row() + spread<A, 4>(threadIdx.x % kWarpSize / 8, i);
  }
  __device__ static int column_of(int i) { return spread<B, 8>(threadIdx.x % 8, i); }

  template <class Panel, int Count>
  __device__ static void read(const Panel& panel, int inner, int (*outer_of)(int),
                              Wide<T> (&values)[Count][kDepth]) {
    struct alignas(sizeof(T) == 2 ? 8 : 16) Four {
      T at[4];
    };
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const T& first = Panel::kLinesAreInner ? panel.at(outer_of(i), inner)
                                             : panel.at(outer_of(i / 4 * 4), inner + i % 4);
      const Four four = reinterpret_cast<const Four&>(first);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        (Panel::kLinesAreInner ? values[i][j] : values[i / 4 * 4 + j][i % 4]) = widen(four.at[j]);
      }
    }
  }
};

// A warp has `Rows` rows and 64 columns, in fragments of 16 by 8. Float32 is rounded to TF32.
template <class T, class A, class B, int Rows>
struct TensorMultiplier {
  static constexpr int kDepth = 32 / sizeof(T), kRowFragments = Rows / 16, kColumnFragments = 8;

  float sums[kRowFragments * kColumnFragments * 4] = {};

  __device__ void add(const A& a, const B& b, int num_rows) {
    if (first_row() >= num_rows) return;
#pragma unroll
    for (int inner = 0; inner < A::kInner; inner += kDepth) {
      uint32_t left[kRowFragments][4], right[kColumnFragments / 2][4];
#pragma unroll
      for (int i = 0; i < kRowFragments; ++i) read<true>(a, first_row() + 16 * i, inner, left[i]);
#pragma unroll
      for (int j = 0; j < kColumnFragments / 2; ++j) {
        read<false>(b, first_column() + 16 * j, inner, right[j]);
      }
#pragma unroll
      for (int i = 0; i < kRowFragments * kColumnFragments; ++i) {
        const int column = i % kColumnFragments;
        multiply(left[i / kColumnFragments], right[column / 2] + column % 2 * 2, sums + 4 * i);
      }
    }
  }

  template <class Visit>
  __device__ void visit(Visit visit) const {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int i = 0; i < kRowFragments * kColumnFragments * 4; ++i) {
      const int fragment = i / 4;
      visit(first_row() + fragment / kColumnFragments * 16 + i % 4 / 2 * 8 + lane / 4,
            first_column() + fragment % kColumnFragments * 8 + lane % 4 * 2 + i % 2, sums[i]);
    }
  }

 private:
  static constexpr int kWarpsAcross = Rows == 16 ? 1 : 2;

  __device__ static int first_row() { return rotated_warp() / kWarpsAcross * Rows; }
  __device__ static int first_column() { return rotated_warp() % kWarpsAcross * 64; }

  // Reads the four quarters of 16 outer by kDepth inner elements, in the order that each side
  // needs.
  template <bool IsLeft, class Panel>
  __device__ static void read(const Panel& panel, int outer, int inner, uint32_t (&words)[4]) {
    const auto element = [&](int quarter, int across, int along) -> const T& {
      const int outer_half = IsLeft ? quarter % 2 : quarter / 2;
      const int inner_half = IsLeft ? quarter / 2 : quarter % 2;
      return panel.at(outer + outer_half * 8 + across, inner + inner_half * kDepth / 2 + along);
    };
    const int lane = threadIdx.x % kWarpSize;
    if constexpr (sizeof(T) == 4) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(words[i]) : "f"(element(i, lane / 4, lane % 4)));
      }
    } else if constexpr (Panel::kLinesAreInner) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                   : "r"(shared_address(&element(lane / 8, lane % 8, 0))));
    } else {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                   : "r"(shared_address(&element(lane / 8, 0, lane % 8))));
    }
  }

  __device__ static void multiply(const uint32_t* a, const uint32_t* b, float* c) {
#define SERRATE_MMA(shape, type)                                             \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
    if constexpr (std::is_same_v<T, float>) {
      SERRATE_MMA("m16n8k8", "tf32");
    } else if constexpr (std::is_same_v<T, __half>) {
      SERRATE_MMA("m16n8k16", "f16");
    } else {
      SERRATE_MMA("m16n8k16", "bf16");
    }
#undef SERRATE_MMA
  }
};

}  // namespace serrate::jagged
