#pragma once

#include <cstdint>

namespace serrate {

// Ids or offsets, int32 or int64, at any stride. The width is a flag, not a template parameter:
// it costs one predicated load, and halves the number of kernels.
struct Indices {  // [rust: private, Default]
  const char* data;
  int64_t stride_bytes;
  int64_t size;
  bool is_int64;

  __device__ int64_t operator[](int64_t position) const {
    const char* address = data + position * stride_bytes;
    return is_int64 ? __ldg(reinterpret_cast<const int64_t*>(address))
                    : __ldg(reinterpret_cast<const int32_t*>(address));
  }

  // Brings an entry into the L1 cache, if there is such an entry. The bits mean nothing.
  __device__ int touch(uint32_t position) const {
    return position < size ? __ldg(reinterpret_cast<const int*>(data + position * stride_bytes))
                           : 0;
  }
};

// Ids or offsets that a kernel writes.
struct MutableIndices {  // [rust: private, Default]
  char* data;
  int64_t stride_bytes;
  int64_t size;
  bool is_int64;

  __device__ int64_t operator[](int64_t position) const {
    const char* address = data + position * stride_bytes;
    return is_int64 ? *reinterpret_cast<const int64_t*>(address)
                    : *reinterpret_cast<const int32_t*>(address);
  }

  // The entries must be of this type's width.
  template <class T>
  __device__ T* address_of(int64_t position) const {
    return reinterpret_cast<T*>(data + position * stride_bytes);
  }

  __device__ void set(int64_t position, int64_t value) const {
    char* address = data + position * stride_bytes;
    if (is_int64) {
      *reinterpret_cast<int64_t*>(address) = value;
    } else {
      *reinterpret_cast<int32_t*>(address) = value;
    }
  }
};

// Forces a value from a user into 0..limit.
__device__ inline int64_t clamp(int64_t value, int64_t limit) {
  return min(max(value, int64_t{0}), limit);
}

}  // namespace serrate
