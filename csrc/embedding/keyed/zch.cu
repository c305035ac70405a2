// FBGEMM's zero-collision hashing, in which an id's row is its slot in `identities`.
//
// The search has a thread for each id. What it misses goes through these stages, as
// `misses.cuh` describes:
//   elect    finds the first copy of each id that is admitted.
//   contend  lets each of those claim the slot that it likes best. An earlier position displaces a
//            later one, whose thread has gone, so the displacer's thread finds it its next slot.
//   install  writes the ids into the slots that they hold by then.
//   settle   searches again for every miss.
// The claims end as if the ids had chosen one after the other, in the order of the batch. The
// latency of one random sector for each distinct id limits the speed.

#include "common/divisor.cuh"
#include "common/indices.cuh"
#include "embedding/keyed/misses.cuh"

namespace serrate::embedding {

// An empty slot has this identity.
constexpr int64_t kVacant = -1;  // [rust: i64]
// An id gets this if it has no slot and there is no fallback.
constexpr int64_t kNoSlot = -1;  // [rust: i64]
// An int32 identity is an int64 id modulo this.
constexpr int64_t kNarrowModulus = 2147483647;  // [rust: i64]

// [rust: Default]
enum class Eviction : uint8_t { kNone, kExpired, kLeastRecent };

struct ZchCounts {  // [rust]
  uint32_t num_misses;
  uint32_t num_collisions;
  uint64_t num_evicted;
};

struct ZchArgs {  // [rust: Default]
  Indices ids;
  Indices local_sizes;  // Each of these four may be absent.
  Indices offsets;
  Indices input_metadata;
  Indices opt_in_rands;
  MutableIndices identities;  // There are fewer than 2^32 - 1.
  MutableIndices metadata;    // It is int32.
  MutableIndices use_counts;  // They are int64, or absent.
  int64_t* slots;
  Divisor num_probed;  // Without local sizes, windows wrap within this many slots.
  int64_t max_probe;
  int64_t num_reserved;
  int64_t opt_in_prob;  // [rust: i64]
  int64_t threshold;    // [rust: i64]
  int32_t hour;         // This stands in for absent `input_metadata`.
  Eviction eviction;
  bool has_fallback;

  Misses misses;
  ZchCounts* counts;
  uint64_t* claims;  // Each id has room for two: a slot in the upper half, and who has claimed it.
  int64_t* evicted;
  int64_t* flag;  // Unless it is null, it gets the number of ids that find no slot, if any.
};

struct MurmurArgs {  // [rust]
  Indices input;
  int64_t y;     // [rust: i64]
  int64_t seed;  // [rust: i64]
  int64_t* hash;
};

namespace {

__device__ uint64_t rotate_left(uint64_t bits, int count) {
  return bits << count | bits >> (64 - count);
}

// This is MurmurHash3's 128-bit hash of two words, folded to 64 bits.
__device__ uint64_t murmur_hash3(uint64_t x, uint64_t y = 0, uint64_t seed = 0) {
  constexpr uint64_t kFirst = 0x87c37b91114253d5, kSecond = 0x4cf5ad432745937f;
  uint64_t a = 5 * (rotate_left(seed ^ rotate_left(x * kFirst, 31) * kSecond, 27) + seed);
  a += 0x52dce729;
  uint64_t b = 5 * (rotate_left(seed ^ rotate_left(y * kSecond, 33) * kFirst, 31) + a);
  b = (b + 0x38495ab5) ^ 16, a = (a ^ 16) + b;
  b = mix(a + b), a = mix(a) + b;
  return a ^ (a + b);
}

// The slots in which one id may be. A region that is not inside the table has no window.
struct Window {
  uint64_t hash;
  int64_t identity;
  uint32_t offset, size, home, length;

  __device__ static Window of(const ZchArgs& args, uint32_t position) {
    const int64_t id = args.ids[position];
    const uint64_t all = args.identities.size, hash = murmur_hash3(id);
    const uint64_t offset = args.offsets.data ? args.offsets[position] : 0;
    const uint64_t region = args.local_sizes.data ? args.local_sizes[position] : all;
    if (offset > all || region > all - offset || region <= args.num_reserved) return {};
    const uint32_t size = region - args.num_reserved;
    const uint32_t home =
        args.local_sizes.data ? hash % size : args.num_probed.divide(hash).remainder;
    const bool is_narrowed = args.ids.is_int64 && !args.identities.is_int64;
    return {hash, is_narrowed ? id % kNarrowModulus : id,      uint32_t(offset), size,
            home, uint32_t(min(args.max_probe, int64_t{size}))};
  }

  __device__ uint32_t slot_at(uint32_t probe) const {
    return offset + (probe < size - home ? home + probe : probe - (size - home));
  }

  __device__ uint32_t probe_of(uint32_t slot) const {
    return slot - offset - home + (slot - offset < home ? size : 0);
  }

  // A search that may insert ends at an empty slot.
  __device__ int64_t find(const ZchArgs& args) const {
    for (uint32_t probe = 0; probe < length; ++probe) {
      const int64_t seen = args.identities[slot_at(probe)];
      if (seen == identity) return slot_at(probe);
      if (seen == kVacant && args.misses.count) break;
    }
    return kNoSlot;
  }

  __device__ int64_t shared_slot(const ZchArgs& args) const {
    if (size == 0) return kNoSlot;
    return offset + (args.num_reserved > 0 ? size + hash % args.num_reserved : home);
  }
};

__device__ int32_t metadata_for(const ZchArgs& args, uint32_t position) {
  return args.input_metadata.data ? args.input_metadata[position] : args.hour;
}

// Returns a value that the slot's metadata has reached. A popular id's later copies only read.
__device__ int32_t refresh(const ZchArgs& args, uint32_t slot, uint32_t position) {
  const int32_t value = metadata_for(args, position);
  if (args.metadata[slot] < value) atomicMax(args.metadata.address_of<int32_t>(slot), value);
  return value;
}

// Returns whether the slot may have expired in spite of this use.
__device__ bool use(const ZchArgs& args, uint32_t slot, uint32_t position) {
  if (args.use_counts.data)
    add_together(args.use_counts.address_of<unsigned long long>(slot), 1ull);
  return args.eviction != Eviction::kNone && refresh(args, slot, position) < args.threshold;
}

// What the search notes of a miss. One that *holds* has found its slot, and must not lose it.
enum Note : uint32_t { kContends, kIsNotAdmitted, kHolds, kIsNoMiss };

__device__ Note search(const ZchArgs& args, uint32_t position) {
  const Window window = Window::of(args, position);
  const int64_t slot = window.find(args);
  args.slots[position] = slot == kNoSlot && args.has_fallback ? window.shared_slot(args) : slot;
  if (!args.misses.count) return kIsNoMiss;
  if (slot != kNoSlot)
    return use(args, slot, position) && window.identity != kVacant ? kHolds : kIsNoMiss;
  const bool opts_out = args.opt_in_rands.data && args.opt_in_rands[position] >= args.opt_in_prob;
  return opts_out ? kIsNotAdmitted : kContends;
}

__global__ __launch_bounds__(kSearchThreads) void search_kernel(
    const __grid_constant__ ZchArgs args) {
  const Note note = thread_in_grid() < args.ids.size ? search(args, thread_in_grid()) : kIsNoMiss;
  if (args.misses.count) args.misses.add(note != kIsNoMiss, {note, uint32_t(thread_in_grid())});
}

__device__ void elect(const ZchArgs& args, uint32_t i) {
  const uint32_t own = args.misses.list[i].position;
  const auto have_same = [&](const Indices& values, uint32_t other) {
    return !values.data || values[other] == values[own];
  };
  const Window window = Window::of(args, own);
  args.misses.vote(i, mix(window.hash + window.offset), [&](Miss miss) {
    return have_same(args.ids, miss.position) && have_same(args.offsets, miss.position) &&
           have_same(args.local_sizes, miss.position);
  });
}

// A hash table from a slot to its *claimant*, which is a position plus 1, or 0 for one that holds.
struct Claims {
  unsigned long long* entries;
  uint32_t size;

  // Returns the claimant that the slot had, or UINT32_MAX. The lower of the two keeps it.
  __device__ uint32_t claim(uint32_t slot, uint32_t claimant) const {
    const unsigned long long own = uint64_t{slot} << 32 | claimant;
    for (uint32_t number = scale_to(mix(slot), size);; number = next_slot(number, size)) {
      const unsigned long long seen = atomicCAS(&entries[number], ~0ull, own);
      if (seen == ~0ull) return UINT32_MAX;
      if (seen >> 32 == slot) return atomicMin(&entries[number], own);
    }
  }
};

// Orders the slots that one id may take. The least rank is the best, and its low half is a probe.
struct Ranking {
  static constexpr uint64_t kNever = UINT64_MAX;

  const ZchArgs& args;
  Window window;
  int32_t value;

  __device__ static Ranking of(const ZchArgs& args, uint32_t position) {
    return {args, Window::of(args, position), metadata_for(args, position)};
  }

  __device__ uint64_t rank_of(uint32_t probe) const {
    const uint32_t slot = window.slot_at(probe);
    if (args.identities[slot] == kVacant) return probe;
    if (args.eviction == Eviction::kNone) return kNever;
    const int64_t age = args.metadata[slot];
    if (age >= args.threshold || age >= value) return kNever;
    return args.eviction == Eviction::kExpired ? probe
                                               : uint64_t(age - INT32_MIN + 1) << 32 | probe;
  }

  // Returns the least rank from `least` on.
  __device__ uint64_t best_from(uint64_t least) const {
    // Only LRU has ranks above the probes, which come in no order.
    const bool are_in_order = args.eviction != Eviction::kLeastRecent;
    uint64_t best = kNever;
    for (uint32_t probe = are_in_order ? least : 0; probe < window.length && best >> 32; ++probe) {
      if (const uint64_t rank = rank_of(probe); rank >= least) best = min(best, rank);
    }
    return best;
  }
};

__device__ void contend(const ZchArgs& args, const Claims& claims, uint32_t claimant) {
  for (uint32_t lost_slot = UINT32_MAX; claimant != UINT32_MAX;) {
    const Ranking ranking = Ranking::of(args, claimant - 1);
    const bool has_lost = lost_slot != UINT32_MAX;
    const uint64_t rank =
        ranking.best_from(has_lost ? ranking.rank_of(ranking.window.probe_of(lost_slot)) + 1 : 0);
    if (rank == Ranking::kNever || ranking.window.identity == kVacant) return;
    lost_slot = ranking.window.slot_at(rank);
    claimant = max(claimant, claims.claim(lost_slot, claimant));
  }
}

__device__ void install(const ZchArgs& args, uint32_t slot, uint32_t position) {
  if (args.identities[slot] != kVacant) {
    args.evicted[atomicAdd(reinterpret_cast<unsigned long long*>(&args.counts->num_evicted), 1)] =
        slot;
  }
  args.identities.set(slot, Window::of(args, position).identity);
  if (args.metadata.data) args.metadata.set(slot, metadata_for(args, position));
  if (args.use_counts.data) args.use_counts.set(slot, 0);
}

__device__ void settle(const ZchArgs& args, Miss miss) {
  const Window window = Window::of(args, miss.position);
  if (const int64_t slot = window.find(args); slot != kNoSlot) {
    use(args, args.slots[miss.position] = slot, miss.position);
  } else if (miss.note == kContends) {
    add_together(&args.counts->num_collisions, 1u);
  } else if (const int64_t reserved = window.shared_slot(args); reserved != kNoSlot) {
    args.slots[miss.position] = reserved;
    if (args.metadata.data) refresh(args, reserved, miss.position);
  }
}

__global__ __launch_bounds__(kStageThreads) void insertion_kernel(
    const __grid_constant__ ZchArgs args) {
  const auto grid = cooperative_groups::this_grid();
  const Misses& misses = args.misses;
  const uint32_t num_misses = *misses.count;
  if (num_misses == 0) return;
  const Claims claims = {reinterpret_cast<unsigned long long*>(args.claims), misses.table_size()};

  misses.clear_ballots();
  for_each_in_grid(claims.size, [&](uint32_t i) { claims.entries[i] = ~0ull; });
  grid.sync();
  for_each_in_grid(num_misses, [&](uint32_t i) {
    if (misses.list[i].note == kContends) elect(args, i);
    if (misses.list[i].note == kHolds) claims.claim(args.slots[misses.list[i].position], 0);
  });
  grid.sync();
  for_each_in_grid(num_misses, [&](uint32_t i) {
    const Miss miss = misses.list[i];
    if (miss.note == kContends && misses.has_won(i)) contend(args, claims, miss.position + 1);
  });
  grid.sync();
  for_each_in_grid(claims.size, [&](uint32_t i) {
    const uint32_t slot = claims.entries[i] >> 32, claimant = claims.entries[i];
    if (slot != UINT32_MAX && claimant != 0) install(args, slot, claimant - 1);
  });
  grid.sync();
  for_each_in_grid(num_misses, [&](uint32_t i) {
    if (misses.list[i].note != kHolds) settle(args, misses.list[i]);
  });
  if (!args.flag) return;
  grid.sync();
  const uint32_t num_collisions = args.counts->num_collisions;
  if (thread_in_grid() == 0 && num_collisions > 0) *args.flag = num_collisions;
}

__global__ void murmur_kernel(const MurmurArgs args) {
  *args.hash = murmur_hash3(args.input[0], args.y, args.seed);
}

}  // namespace

extern "C" cudaError_t serrate_zch(const ZchArgs& args, cudaStream_t stream) {
  const Grid ids = Grid::of_threads(args.ids.size, kSearchThreads);
  const cudaError_t status = launch(search_kernel, ids, stream, args);
  if (status || !args.misses.count) return status;
  return launch_cooperative(insertion_kernel, args.misses.grid(), stream, args);
}

extern "C" cudaError_t serrate_murmur_hash3(const MurmurArgs& args, cudaStream_t stream) {
  return launch(murmur_kernel, {1, 1}, stream, args);
}

}  // namespace serrate::embedding
