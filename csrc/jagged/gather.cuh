// A *gather* is the read behind every change of layout: each unit of the output is a unit of the
// source, or padding. A block owns a tile of the output, and asks a locator where its spans come
// from.
//
// A thread owns *packets*, which are 16 aligned bytes of the output. It fetches a packet in units
// as wide as the source's rows are aligned to, and stores it at once, even where it spans several
// rows. All of a thread's loads are issued before its first store, and every output byte is written
// exactly once.
#pragma once

#include "jagged/locators.cuh"

namespace serrate::jagged {

struct GatherArgs {  // [rust]
  const char* source;
  char* output;  // It is aligned to a packet.
  OutputShape shape;
  int64_t unit_stride;  // The bytes from one unit of a span to the next, in the source.
  uint32_t padding[4];  // [rust: [u8; 16]] The padding element, repeated.
  AnyLocator locator;
  uint32_t unit_bytes;  // It divides the address of every unit in the source.

  template <class Unit>
  __device__ Unit padding_as() const {
    Unit unit;
    memcpy(&unit, padding, sizeof(Unit));
    return unit;
  }
};

// The packets of a tile that one thread owns.
template <class Unit>
struct Packets {
  // On an H100, two packets hide a search up to 5% worse, and four pad 1% slower.
  static constexpr int kCount = 3;
  static constexpr int kUnitsEach = kMaxAccessBytes / sizeof(Unit);
  static constexpr int kUnitsPerTile = kTileThreads * kCount * kUnitsEach;

  using Packet = Vector<Unit, kUnitsEach>;

  Packet at[kCount];

  // Calls `load_unit` with the index of each unit in the tile.
  template <class LoadUnit>
  __device__ static Packets of_units(const Tile& tile, LoadUnit load_unit) {
    Packets packets;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (first_unit(i) >= tile.num_units) continue;
#pragma unroll
      for (int k = 0; k < kUnitsEach; ++k) {
        // The output may end inside a packet.
        packets.at[i].at[k] = load_unit(min(first_unit(i) + k, tile.num_units - 1));
      }
    }
    return packets;
  }

  __device__ static Packets gathered(const Origins& origins, const GatherArgs& gather) {
    const auto padding = gather.padding_as<Unit>();
    return of_units(origins.tile,
                    [&](uint32_t unit) { return origins.load(gather.source, unit, padding); });
  }

  // Loads from an array that is laid out like the output.
  __device__ static Packets loaded(const Tile& tile, const char* array) {
    const Unit* units = reinterpret_cast<const Unit*>(array) + tile.first_unit;
    if (kUnitsEach > 1 && tile.num_units % kUnitsEach != 0) {
      return of_units(tile, [&](uint32_t unit) { return load<Unit>(units + unit); });
    }
    Packets packets;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (first_unit(i) < tile.num_units) packets.at[i] = load<Packet>(units + first_unit(i));
    }
    return packets;
  }

  __device__ void store(const Tile& tile, char* output) const {
    Unit* units = reinterpret_cast<Unit*>(output) + tile.first_unit;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (first_unit(i) + kUnitsEach <= tile.num_units) {
        store_streaming(units + first_unit(i), at[i]);
      } else if (first_unit(i) < tile.num_units) {
#pragma unroll
        for (int k = 0; k < kUnitsEach - 1; ++k) {
          if (first_unit(i) + k < tile.num_units) units[first_unit(i) + k] = at[i].at[k];
        }
      }
    }
  }

 private:
  __device__ static uint32_t first_unit(int packet) {
    return (packet * kTileThreads + threadIdx.x) * kUnitsEach;
  }
};

template <class Args>
cudaError_t launch_gather(void (*kernel)(Tiling, Args), const Tiling& tiling, int num_tables,
                          cudaStream_t stream, const Args& args) {
  return launch(kernel, tiling.grid(num_tables * sizeof(Origin)), stream, tiling, args);
}

}  // namespace serrate::jagged
