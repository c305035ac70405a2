#pragma once

#include <cstdint>

namespace serrate {

// This is MurmurHash3's finaliser, a permutation in which every bit depends on every other.
__device__ inline uint64_t mix(uint64_t bits) {
  bits = (bits ^ bits >> 33) * 0xff51afd7ed558ccd;
  bits = (bits ^ bits >> 33) * 0xc4ceb9fe1a85ec53;
  return bits ^ bits >> 33;
}

// This is its finaliser of 32 bits.
__device__ inline uint32_t mix_narrow(uint32_t bits) {
  bits = (bits ^ bits >> 16) * 0x85ebca6b;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35;
  return bits ^ bits >> 16;
}

// Maps mixed bits evenly to 0..size, without a division.
__device__ inline uint64_t scale_to(uint64_t hash, uint64_t size) { return __umul64hi(hash, size); }

// Returns the next slot of a hash table with linear probing.
__device__ inline uint64_t next_slot(uint64_t slot, uint64_t size) {
  return slot + 1 == size ? 0 : slot + 1;
}

}  // namespace serrate
