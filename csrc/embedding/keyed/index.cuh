// The index of a keyed table: a hash table from id to row, with linear probing.
//
// Races decide which slot an id gets, and nothing that a user sees depends on that. The host keeps
// half of the slots empty. Whatever they hold, a search ends.
#pragma once

#include "common/access.cuh"
#include "common/hash.cuh"

namespace serrate::embedding {

// A slot with this row is empty, so that every id is valid. Below it, `kEmpty - n` stands for a
// *candidate*: an id that has been seen n times, which is too few for a row.
constexpr int32_t kEmpty = -1;  // [rust]

struct alignas(16) Slot {  // [rust: Pod]
  int64_t id;              // [rust: i64]
  int32_t row;
  uint32_t stamp;  // These are the low bits of the last step that used the id.
};

struct KeyIndex {  // [rust]
  Slot* slots;
  uint64_t size;  // It is from 1 to below 2^32.

  static constexpr uint32_t kNowhere = UINT32_MAX;

  struct Found {
    uint32_t number;
    Slot slot;
  };

  // An absent id is found nowhere, in an empty slot. Nobody may insert meanwhile.
  __device__ Found find(int64_t id) const {
    uint32_t number = scale_to(mix(id), size);
    for (uint32_t left = size; left > 0; --left, number = next_slot(number, size)) {
      const Slot slot = bit_cast<Slot>(__ldca(reinterpret_cast<const uint4*>(slots + number)));
      if (slot.row == kEmpty) break;
      if (slot.id == id) return {number, slot};
    }
    return {kNowhere, {id, kEmpty, 0}};
  }

  // The id must be absent, and no other thread may bring it.
  __device__ void insert(Slot entry) const {
    uint64_t number = scale_to(mix(entry.id), size);
    for (uint32_t left = size; left > 0; --left, number = next_slot(number, size)) {
      Slot& slot = slots[number];
      if (slot.row == kEmpty && atomicCAS(&slot.row, kEmpty, entry.row) == kEmpty) {
        slot.id = entry.id, slot.stamp = entry.stamp;
        return;
      }
    }
  }
};

}  // namespace serrate::embedding
