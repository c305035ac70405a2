// MurmurHash64A, with a seed of 0.
#pragma once

#include "features/farm.cuh"

namespace serrate::features {

constexpr uint64_t kMurmurMul = 0xc6a4a7935bd1e995;  // [rust: u64]

class Murmur {
 public:
  __device__ static uint64_t of(const String& string) {
    uint64_t hash = string.length * kMurmurMul;
    const uint64_t rest = string.for_each_word([&](uint64_t word) { hash = with(hash, word); });
    if (string.length & (kWordBytes - 1)) hash = (hash ^ rest) * kMurmurMul;
    return finished(hash);
  }

  __device__ static uint64_t of_pair(uint64_t first, uint64_t second) {
    return finished(with(with(2 * kWordBytes * kMurmurMul, first), second));
  }

 private:
  __device__ static uint64_t with(uint64_t hash, uint64_t word) {
    return (hash ^ shift_mix(word * kMurmurMul) * kMurmurMul) * kMurmurMul;
  }

  __device__ static uint64_t finished(uint64_t hash) {
    return shift_mix(shift_mix(hash) * kMurmurMul);
  }
};

}  // namespace serrate::features
