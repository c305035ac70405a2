// Sums the gradients of a run: the sorted entries that have one key.
//
// A run may be one entry, or all of them. So before the runs are summed, the list is cut into
// chunks, and a chunk that lies inside one run is summed on its own. So is a chunk of such chunks,
// and so on. With chunks of 4, the run 3..22 is then
//   entry 3,  the chunks 4..8, 8..12, 12..16 and 16..20,  entries 20 and 21.
// No team adds more than two chunks' worth on each level, however hot its row is. Nothing waits,
// and nothing is atomic: the order of the additions follows from the ids, so the bits repeat.
#pragma once

#include "embedding/backward/gradient.cuh"
#include "embedding/batch/entries.cuh"
#include "embedding/tables/team.cuh"

namespace serrate::embedding {

// A block of the update owns the runs that begin in a tile of at most this many entries.
constexpr int kMaxTileSize = 128;  // [rust]
// A chunk of the next level is made of 2^kFanInShift chunks.
constexpr int kFanInShift = 5;  // [rust: u32]

// The items of a run on one level: `count` from `first` on, with a gap after `num_before_gap`.
struct Ends {
  uint32_t first;
  uint32_t count;
  uint32_t num_before_gap = 0;
  uint32_t gap = 0;

  __device__ bool has(uint32_t i) const { return i < count; }
  __device__ uint32_t operator[](uint32_t i) const {
    return first + i + (i < num_before_gap ? 0 : gap);
  }
};

// The entries of a chunk. They fill every batch of loads.
struct Chunk {
  uint32_t first;
  uint32_t count;

  __device__ bool has(uint32_t) const { return true; }
  __device__ uint32_t operator[](uint32_t i) const { return first + i; }
};

struct RunSums {  // [rust]
  EntryList entries;
  OutputGradient gradient;
  float* chunk_sums;     // Each chunk of level 0 has a row, which is set if it is inside a run.
  uint32_t stride;       // Those rows are this many floats apart.
  uint32_t chunk_shift;  // Such a chunk has 2^chunk_shift entries.
  uint32_t num_levels;

  __host__ __device__ uint32_t entries_shift(uint32_t level) const {
    return chunk_shift + level * kFanInShift;
  }

  __host__ __device__ uint32_t num_chunks(uint32_t level) const {
    return entries.keys.size >> entries_shift(level);
  }

  // Returns the key of the run that a chunk lies in, or `none`.
  __device__ int64_t key_of(uint32_t level, uint32_t chunk, int64_t none) const {
    if (chunk >= num_chunks(level)) return none;
    const int64_t key = entries.keys[chunk << entries_shift(level)];
    return key == entries.keys[((chunk + 1) << entries_shift(level)) - 1] ? key : none;
  }

  // A chunk's sum overwrites that of its first child, which nobody else needs.
  __device__ float* sum_of(uint32_t level, uint32_t chunk) const {
    return chunk_sums + uint64_t{chunk << level * kFanInShift} * stride;
  }

  template <int RowsInFlight, int N>
  __device__ Eight<float> sum_run(Slice<N> slice, uint32_t first, uint32_t end, float limit) const {
    Eight<float> sums = {};
    add_entries<RowsInFlight>(slice, take_ends(0, first, end), limit, sums);
#pragma unroll 1
    for (uint32_t level = 0; first < end; ++level) {
      const auto locate = [&](uint32_t chunk) { return Term<float>{sum_of(level, chunk), 1}; };
      add<float, RowsInFlight>(slice, take_ends(level + 1, first, end), sums, locate, unchanged);
    }
    return sums;
  }

  template <int RowsInFlight, int N, class Items>
  __device__ void add_entries(Slice<N> slice, Items items, float limit, Eight<float>& sums) const {
    with_float(gradient.format, [&](auto scalar) {
      using Scalar = decltype(scalar);
      const auto locate = [&](uint32_t position) {
        const auto [vector, factor] = entries.source(position);
        return Term<Scalar>{static_cast<const Vector<Scalar, N>*>(gradient.data)[vector].at,
                            factor};
      };
      // Clipping has a loop of its own, because it would double the instructions of the usual one.
      const auto clip = [&](float value) { return OutputGradient::clip(value, limit); };
      if (limit < INFINITY) return add<Scalar, 1>(slice, items, sums, locate, clip);
      add<Scalar, RowsInFlight>(slice, items, sums, locate, unchanged);
    });
  }

 private:
  template <class Scalar>
  struct Term {
    const Scalar* row;
    float factor;
  };

  __device__ static float unchanged(float value) { return value; }

  // Returns the items of `first..end` that fill no chunk of `level`, and leaves those chunks.
  __device__ Ends take_ends(uint32_t level, uint32_t& first, uint32_t& end) const {
    const Ends all = {first, end - first};
    const uint32_t shift = level >= num_levels ? 31 : level == 0 ? chunk_shift : kFanInShift;
    first = (first + (1u << shift) - 1) >> shift;
    end >>= shift;
    if (first >= end) return all;
    const uint32_t gap = (end - first) << shift;
    return {all.first, all.count - gap, (first << shift) - all.first, gap};
  }

  template <class Scalar, int RowsInFlight, int N, class Items, class Locate, class Adjust>
  __device__ static void add(Slice<N> slice, Items items, Eight<float>& sums, Locate locate,
                             Adjust adjust) {
    typename Slice<N>::template Packed<Scalar> rows[RowsInFlight];
#pragma unroll 1
    for (uint32_t done = 0; done < items.count; done += RowsInFlight) {
      const auto exists = [&](int i) { return i == 0 || items.has(done + i); };
      Term<Scalar> terms[RowsInFlight];
#pragma unroll
      for (int i = 0; i < RowsInFlight; ++i) terms[i] = locate(items[exists(i) ? done + i : done]);
#pragma unroll
      for (int i = 0; i < RowsInFlight; ++i) {
        if (exists(i)) slice.read(terms[i].row, rows[i], [](auto* at) { return __ldg(at); });
      }
      finish_issuing_loads();
#pragma unroll
      for (int i = 0; i < RowsInFlight && exists(i); ++i) {
        const Eight<Scalar> row = rows[i].unpack();
#pragma unroll
        for (int j = 0; j < kColumnsPerMember; ++j) {
          sums.at[j] = fmaf(terms[i].factor, adjust(row.at[j]), sums.at[j]);
        }
      }
    }
  }
};

}  // namespace serrate::embedding
