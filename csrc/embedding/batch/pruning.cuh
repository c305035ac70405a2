// A pruned table has rows for only some of its ids, and a *map* that finds them.
//
// An array map has each id's row. A hashed one has pairs of an id and its row, with linear probing.
// In both, -1 means none. Whatever they hold, a search stays inside the map, and ends.
#pragma once

#include "common/hash.cuh"
#include "common/indices.cuh"
#include "embedding/batch/rows.cuh"

namespace serrate::embedding {

// One feature's part of all maps. If it is empty, the table is not pruned.
struct MapRange {
  int64_t first;
  uint64_t size;
};

struct Pruning {    // [rust: Default]
  Indices entries;  // A pair is two of these.
  Indices firsts;   // Each feature has one of these two, unless no table is pruned.
  Indices ends;
  bool is_hashed;

  __device__ MapRange of(int64_t feature) const {
    if (firsts.size == 0) return {};
    const int64_t end = clamp(ends[feature], entries.size >> is_hashed);
    const int64_t first = clamp(firsts[feature], end);
    return {first, uint64_t(end - first)};
  }

  __device__ int64_t row_of(MapRange map, int64_t id) const {
    if (map.size == 0) return id;
    if (is_hashed) return search(map, id);
    return uint64_t(id) < map.size ? entries[map.first + id] : kNoRow;
  }

 private:
  __device__ __noinline__ int64_t search(MapRange map, int64_t id) const {
    // FBGEMM's module hashes int32, so an id that fits does not depend on its dtype.
    uint64_t slot = (id == int32_t(id) ? mix_narrow(id) : mix(id)) % map.size;
    for (uint64_t left = map.size; left > 0; --left, slot = next_slot(slot, map.size)) {
      const int64_t held = entries[2 * (map.first + slot)];
      if (held == kPadding) break;
      if (held == id) return entries[2 * (map.first + slot) + 1];
    }
    return kNoRow;
  }
};

}  // namespace serrate::embedding
