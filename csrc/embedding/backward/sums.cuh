// Sums the gradients of a run: the entries that have one key, which the sort has brought together.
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
constexpr int kMaxTileSize = 256;  // [rust]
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

  // Adds the chunks `first..end` of level 0, through the larger chunks where they fill those.
  template <int RowsInFlight, int N>
  __device__ void add_chunks(Crew crew, Slice<N> slice, uint32_t first, uint32_t end,
                             Eight<float>& sums) const {
#pragma unroll 1
    for (uint32_t level = 0; first < end; ++level) {
      const auto source_of = [&](uint32_t chunk) {
        return GradientSource{chunk << level * kFanInShift, 1};
      };
      const auto read = [&](uint32_t chunk, auto& row) {
        slice.read(sum_of(0, chunk), row, [](auto* at) { return __ldg(at); });
      };
      add<float, RowsInFlight, N>(crew, take_ends(level + 1, first, end), source_of, read,
                                  unchanged, sums);
    }
  }

  template <int RowsInFlight, int N, class Items, class SourceOf>
  __device__ void add_entries(Crew crew, Slice<N> slice, Items items, SourceOf source_of,
                              float limit, Eight<float>& sums) const {
    with_float(gradient.format, [&](auto scalar) {
      using Scalar = decltype(scalar);
      const auto read = [&](uint32_t vector, auto& row) { gradient.read(slice, vector, row); };
      // Clipping has a loop of its own, because it would double the instructions of the usual one.
      const auto clip = [&](float value) { return OutputGradient::clip(value, limit); };
      if (limit < INFINITY) return add<Scalar, 1, N>(crew, items, source_of, read, clip, sums);
      add<Scalar, RowsInFlight, N>(crew, items, source_of, read, unchanged, sums);
    });
  }

  // Adds one entry, without the instructions of a loop.
  template <int N>
  __device__ void add_entry(Slice<N> slice, GradientSource source, float limit,
                            Eight<float>& sums) const {
    Eight<float> row = with_float(gradient.format, [&](auto scalar) {
      typename Slice<N>::template Packed<decltype(scalar)> packed;
      gradient.read(slice, source.vector, packed);
      finish_issuing_loads();
      const auto stored = packed.unpack();
      Eight<float> values;
#pragma unroll
      for (int j = 0; j < kColumnsPerMember; ++j) values.at[j] = stored.at[j];
      return values;
    });
    if (limit < INFINITY) {
#pragma unroll
      for (float& value : row.at) value = OutputGradient::clip(value, limit);
    }
#pragma unroll
    for (int j = 0; j < kColumnsPerMember; ++j) {
      sums.at[j] = fmaf(source.factor, row.at[j], sums.at[j]);
    }
  }

 private:
  __device__ static float unchanged(float value) { return value; }

  // Adds those of the items whose turn falls to this team of the crew.
  template <class Scalar, int RowsInFlight, int N, class Items, class SourceOf, class Read,
            class Adjust>
  __device__ static void add(Crew crew, Items items, SourceOf source_of, Read read, Adjust adjust,
                             Eight<float>& sums) {
    typename Slice<N>::template Packed<Scalar> rows[RowsInFlight];
#pragma unroll 1
    for (uint32_t next = crew.rank() * RowsInFlight; next < items.count;
         next += RowsInFlight << crew.shift) {
      const auto exists = [&](int i) { return i == 0 || items.has(next + i); };
      GradientSource sources[RowsInFlight];
#pragma unroll
      for (int i = 0; i < RowsInFlight; ++i) {
        sources[i] = source_of(items[exists(i) ? next + i : next]);
      }
#pragma unroll
      for (int i = 0; i < RowsInFlight; ++i) {
        if (exists(i)) read(sources[i].vector, rows[i]);
      }
      finish_issuing_loads();
#pragma unroll
      for (int i = 0; i < RowsInFlight && exists(i); ++i) {
        const Eight<Scalar> row = rows[i].unpack();
#pragma unroll
        for (int j = 0; j < kColumnsPerMember; ++j) {
          sums.at[j] = fmaf(sources[i].factor, adjust(row.at[j]), sums.at[j]);
        }
      }
    }
  }
};

}  // namespace serrate::embedding
