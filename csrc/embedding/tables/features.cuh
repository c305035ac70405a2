// Finds the weights of each feature's table, for a lookup.
#pragma once

#include "common/indices.cuh"
#include "embedding/tables/table.cuh"

namespace serrate::embedding {

struct TableWeights {
  const uint8_t* data;
  uint64_t num_rows;
  uint64_t row_bytes;
  Format format;
  bool is_cached;
};

// A module has a descriptor for each feature. FBGEMM's ops have two tensors instead, which do not
// say where a table ends, so each reaches to the end of its buffer.
struct FeatureTables {  // [rust]
  Buffers buffers;
  const Table* descriptors;  // This is null for FBGEMM's ops.
  Indices placements;        // Without these, all of FBGEMM's tables are on the device.
  Indices weights_offsets;   // They count elements.
  Format format;

  __device__ TableWeights weights_of(int64_t feature, uint32_t dim) const {
    return descriptors ? described(descriptors[feature]) : placed(feature, dim);
  }

  // Reads what `weights_of` will, to bring it into the L1 cache. The bits mean nothing.
  __device__ int touch(uint32_t feature, uint32_t num_features) const {
    const bool exists = feature < num_features;
    if (!descriptors) return placements.touch(feature) ^ weights_offsets.touch(feature);
    // Most features have the table of their own number, or one near it.
    return load_or_zeros<int>(exists, descriptors + feature) ^
           load_or_zeros<int>(feature < buffers.num_own, buffers.own + feature);
  }

 private:
  // The rows that do not fit the buffer do not exist, so their ids are faults.
  __device__ TableWeights described(const Table& table) const {
    uint64_t num_rows = __ldg(&table.num_rows);
    const auto region = load<Region>(&table.parts[kWeights]);
    const auto [data, room] = buffers.from(region);
    if (num_rows * region.row_bytes > room) num_rows = room / region.row_bytes;
    return {data, num_rows, region.row_bytes, region.format, region.location == Location::kCached};
  }

  __device__ TableWeights placed(int64_t feature, uint32_t dim) const {
    const int64_t placement = placements.size > 0 ? placements[feature] : 0;
    const Buffer& buffer = placement == int64_t(Location::kDevice) ? buffers.device : buffers.host;
    const int shift = size_shift(format);
    const uint64_t size = buffer.num_bytes >> shift, row_bytes = row_bytes_of(format, dim);
    const uint64_t start = min(static_cast<uint64_t>(weights_offsets[feature]), size);
    const uint64_t num_rows = (size - start) / max(uint32_t(row_bytes >> shift), 1u);
    return {buffer.data + (start << shift), num_rows, row_bytes, format,
            placement == int64_t(Location::kCached)};
  }
};

}  // namespace serrate::embedding
