// Where the rows of a lookup are, and how they are stored.
//
// The pooling kernel knows a feature's table only as a Rows type:
//   Row locate(.., position) finds the row of the id at that position. Runs once per id.
//   Row::load<N>(column)     starts to read N columns of it, and returns a Fragment.
//   Fragment::add_to(sums)   decodes them, and adds them to N floats.
//   alignment()              is divisible by every N that the rows' addresses allow.
// Row{} is a row of zeros. So a placement or a cache is another `locate`, a per-sample weight is a
// field of Row, and a quantised table is another Fragment.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/access.cuh"
#include "common/indices.cuh"

namespace serrate::embedding {

// Rows of plain floats, 32 or 16 bits wide.
template <class Scalar>
struct FloatRow {
  static constexpr int kMaxWidth = kMaxAccessBytes / sizeof(Scalar);

  template <int N>
  struct Fragment {
    Word<sizeof(Scalar) * N> bits;

    __device__ void add_to(float (&sums)[N]) const {
      const auto values = bit_cast<Vector<Scalar, N>>(bits);
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i] += static_cast<float>(values.at[i]);
    }
  };

  const Scalar* data;

  template <int N>
  __device__ Fragment<N> load(uint32_t column) const {
    return data ? serrate::load<Fragment<N>>(data + column) : Fragment<N>{};
  }
};

// All tables in one flat buffer on the device.
struct DenseTables {
  const void* weights;
  int64_t num_weights;
  Indices weights_offsets;  // per feature, in elements
  Indices ids;
};

template <class Scalar>
struct DenseRows {
  using Tables = DenseTables;
  using Row = FloatRow<Scalar>;

  const Scalar* table;
  uint32_t dim;
  uint64_t num_rows;  // up to the end of the buffer, since we are not told where the table ends

  __device__ static DenseRows of(const Tables& tables, int64_t feature, uint32_t dim) {
    const uint64_t size = tables.num_weights;
    const uint64_t start = min(static_cast<uint64_t>(tables.weights_offsets[feature]), size);
    return {static_cast<const Scalar*>(tables.weights) + start, dim, (size - start) / max(dim, 1u)};
  }

  __device__ Row locate(const Tables& tables, int64_t position) const {
    const uint64_t id = tables.ids[position];
    return {id < num_rows ? table + id * dim : nullptr};
  }

  __device__ uint32_t alignment() const {
    return reinterpret_cast<uintptr_t>(table) / sizeof(Scalar) | dim;
  }
};

}  // namespace serrate::embedding
