// The ops that combine each id with one integer of its column. Memory limits their speed.

#include "common/divisor.cuh"
#include "features/columns.cuh"

namespace serrate::features {

// An encoded id keeps this many low bits. The bits above them hold the table id.
constexpr int kIdBits = 52;  // [rust: u32]

// A column's modulus, table id or shift.
struct IdOperand {            // [rust]
  const uint64_t* on_device;  // If this is null, `from_host` applies. A packed call sets it.
  uint64_t from_host;         // [rust: i64]

  __device__ IdOperand of_column(uint32_t column) const { return {on_device + column}; }

  __device__ uint64_t value() const { return on_device ? load<uint64_t>(on_device) : from_host; }
};

namespace {

// fused_uint64_mod reads both sides as uint64, so -1 mod 10 is 5. A modulus of zero leaves the ids
// as they are. A thread divides once, while its loads are in flight, and then only multiplies.
template <class Id>
struct Modulo {
  using Tile = features::Tile<4>;

  __device__ static void run(const Tile& tile, const IdOperand& modulus) {
    Id ids[Tile::kPerThread];
    tile.read(ids);
    const auto divisor = Divisor::of(modulus.value());
    tile.write<uint64_t>([&](int i) { return divisor.divide(int64_t{ids[i]}).remainder; });
  }
};

// ids_encode replaces the top 12 bits of each id with the table id.
template <class Id>
struct Encode {
  using Tile = features::Tile<4>;

  __device__ static void run(const Tile& tile, const IdOperand& table_id) {
    Id ids[Tile::kPerThread];
    tile.read(ids);
    const uint64_t top = table_id.value() << kIdBits, id_mask = (uint64_t{1} << kIdBits) - 1;
    tile.write<uint64_t>([&](int i) { return top | (int64_t{ids[i]} & id_mask); });
  }
};

// merge_offsets adds to each offset the number of values in the columns before its own.
template <class Offset>
struct Shift {
  using Tile = features::Tile<4>;

  __device__ static void run(const Tile& tile, const IdOperand& shift) {
    Offset offsets[Tile::kPerThread];
    tile.read(offsets);
    const uint64_t before = shift.value();
    tile.write<Offset>([&](int i) { return offsets[i] + before; });
  }
};

}  // namespace

extern "C" cudaError_t serrate_modulo(const ColumnsArgs<IdOperand>& args, cudaStream_t stream) {
  return launch_on_ids<Modulo>(args, stream);
}

extern "C" cudaError_t serrate_encode(const ColumnsArgs<IdOperand>& args, cudaStream_t stream) {
  return launch_on_ids<Encode>(args, stream);
}

extern "C" cudaError_t serrate_shift(const ColumnsArgs<IdOperand>& args, cudaStream_t stream) {
  return args.dtype == Number::kInt64 ? launch_listed<Shift<int64_t>>(args, stream)
                                      : launch_listed<Shift<int32_t>>(args, stream);
}

}  // namespace serrate::features
