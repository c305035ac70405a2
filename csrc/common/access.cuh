// Loads and stores of 1 to 16 bytes, each a single instruction with a cache policy.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

namespace serrate {

// The bytes in the widest load or store of one GPU thread.
constexpr int kMaxAccessBytes = 16;  // [rust]

template <class T, int N>
struct alignas(sizeof(T) * N) Vector {
  T at[N];
};

// The built-in type that has this many bytes.
template <int Bytes>
using Word = std::conditional_t<
    Bytes == 1, uint8_t,
    std::conditional_t<
        Bytes == 2, uint16_t,
        std::conditional_t<Bytes == 4, uint32_t, std::conditional_t<Bytes == 8, uint2, uint4>>>>;

template <class To, class From>
__device__ To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Loads through the read-only cache, so no thread of the kernel may write this memory.
template <class T>
__device__ T load(const void* address) {
  return bit_cast<T>(__ldg(static_cast<const Word<sizeof(T)>*>(address)));
}

// Reads nothing unless `is_wanted`.
template <class T>
__device__ T load_or_zeros(bool is_wanted, const void* address) {
  using Bits = Word<sizeof(T)>;
  return bit_cast<T>(is_wanted ? load<Bits>(address) : Bits{});
}

// Loads byte by byte. A memcpy would not do: the compiler merges it with an aligned access nearby.
template <class T>
__device__ T load_unaligned(const uint8_t* address) {
  uint8_t bytes[sizeof(T)];
#pragma unroll
  for (int i = 0; i < sizeof(T); ++i) bytes[i] = __ldg(address + i);
  return bit_cast<T>(bytes);
}

// Loads memory that is read once, whose cache lines are then the first to be evicted.
template <class T>
__device__ T load_streaming(const void* address) {
  return bit_cast<T>(__ldcs(static_cast<const Word<sizeof(T)>*>(address)));
}

// Stores output without evicting data that will be read again.
template <class T>
__device__ void store_streaming(void* address, T value) {
  __stcs(static_cast<Word<sizeof(T)>*>(address), bit_cast<Word<sizeof(T)>>(value));
}

// Asks for a sector to be brought into the L2 cache.
__device__ inline void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Issues every load above it before anything below it. Left alone, ptxas often splits a batch
// of loads and waits for the first half. It moves nothing past this one instruction, which only
// bumps a profiler's counter.
__device__ inline void finish_issuing_loads() { asm volatile("pmevent 0;"); }

template <int Value>
using Constant = std::integral_constant<int, Value>;

// Calls `function` with the largest of Width, Width / 2, .., 1 that divides `multiple`, as a
// compile-time constant.
#pragma nv_exec_check_disable
template <int Width, class Function>
__host__ __device__ auto with_width(uint32_t multiple, Function&& function) {
  if constexpr (Width > 1) {
    if (multiple % Width != 0) return with_width<Width / 2>(multiple, function);
  }
  return function(Constant<Width>{});
}

}  // namespace serrate
