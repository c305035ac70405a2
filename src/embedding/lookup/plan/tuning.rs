//! The fitted numbers of the lookups' plans. Lengths count ids, and a *wave* is [`Tuning::wave`].

/// A fraction, as its numerator and denominator.
#[derive(Clone, Copy)]
pub struct Ratio(usize, usize);

impl Ratio {
    pub fn of(self, whole: usize) -> usize {
        whole * self.0 / self.1
    }
}

/// A number for a plain lookup, and one for a general lookup, which has weights or a cache.
#[derive(Clone, Copy)]
pub struct ByKind<T> {
    plain: T,
    general: T,
}

impl<T> ByKind<T> {
    pub fn get(self, is_general: bool) -> T {
        if is_general { self.general } else { self.plain }
    }
}

pub struct Tuning {
    /// An H100 runs about this many blocks at once, and half as many of the deep kernel.
    pub wave: usize,
    pub narrow: NarrowRows,
    pub cut: Cutting,
    pub bags: BagCounts,
    pub depth: Depths,
    pub busy: BusyFeatures,
    /// A block of the unpooled kernel copies about this many elements, in at most this many rows.
    unpooled_block: (usize, usize),
}

/// Long bags of narrow rows have a plan of their own.
pub struct NarrowRows {
    pub max_row_bytes: usize,
    pub min_length: ByKind<usize>,
    /// The grid aims at this much of a wave.
    pub waves: Ratio,
    /// A plain block takes about this many ids, but is allowed this many bags in any case.
    pub plain_ids: usize,
    pub min_plain_bags: usize,
    pub max_general_bags: usize,
    /// A block whose bags have at most this many bytes of sums gets vectors of 4 bytes, and not 8.
    pub max_bytes_for_4: usize,
    /// A general block with more gets vectors of 16.
    pub max_bytes_for_8: usize,
    /// With more waves, a rebalanced block has twice the bags.
    pub many_waves: usize,
    /// A busy feature's blocks get down to this fraction of the usual bags.
    pub busy_divisor: usize,
}

/// Rows are cut into tiles for blocks, and those into vectors for threads.
pub struct Cutting {
    pub max_tile_bytes: usize,
    /// From this length on, tiles are half as wide.
    pub long_length: usize,
    /// A grid of fewer threads than this much of a wave gets narrower vectors, from this length on.
    pub small_grid: (Ratio, usize),
    /// So does a block with more ids than this much of what it can stage, from this length on.
    pub many_ids: (Ratio, usize),
    /// A tile of more vectors is not cut further.
    pub max_vectors_to_narrow: usize,
}

pub struct BagCounts {
    /// A thread gets the first of these numbers of bags that the limits allow.
    pub per_thread: [usize; 3],
    pub max_rows_per_thread: usize,
    /// A block's expected ids fill at most this much of what it can stage.
    pub max_staged: ByKind<Ratio>,
    /// A grid needs over this much of a wave.
    pub enough_waves: Ratio,
    /// A general grid beyond this length needs this much.
    pub enough_slow_waves: (Ratio, usize),
    /// From this length on, blocks get fewer bags until the grid has enough.
    pub length_for_warps: usize,
}

pub struct Depths {
    /// From each length on, a grid of at most that much of a wave has registers to spare.
    pub spare_registers: [(usize, Ratio); 2],
    pub deep_general_length: usize,
    /// 16-bit tiles of this many bytes, in this many waves, are limited by their conversions.
    pub busy_converting: (usize, usize),
    /// A plain lookup is deep from this length and these bytes of a tile on.
    pub deep: (usize, usize),
    /// It is shallow below this length, up to these bytes of a tile.
    pub shallow: (usize, usize),
}

/// The blocks are rebalanced if a feature is busy.
pub struct BusyFeatures {
    /// A feature is busy if its mean bag has more ids than this many times (the batch's mean + 1).
    pub factor: usize,
    /// A bag costs as much as this many rows, besides its own.
    pub rows_per_bag: usize,
    /// At least one in this many blocks goes where the ids are.
    pub min_share_by_ids: usize,
    pub max_halvings: u32,
    /// With more waves, a rebalanced block has twice the bags, up to this many for each thread.
    pub long_grid: (usize, usize),
    /// With less than this much of a wave, it has half.
    pub short_grid: Ratio,
}

impl Tuning {
    /// These were fitted to the times of many plans on over a thousand shapes, even and uneven.
    pub const H100: Self = Self {
        wave: 1024,
        narrow: NarrowRows {
            max_row_bytes: 256,
            min_length: ByKind { plain: 40, general: 16 },
            waves: Ratio(1, 2),
            plain_ids: 2048,
            min_plain_bags: 8,
            max_general_bags: 32,
            max_bytes_for_4: 512,
            max_bytes_for_8: 4096,
            many_waves: 2,
            busy_divisor: 8,
        },
        cut: Cutting {
            max_tile_bytes: 2048,
            long_length: 16,
            small_grid: (Ratio(1, 4), 2),
            many_ids: (Ratio(1, 2), 4),
            max_vectors_to_narrow: 16,
        },
        bags: BagCounts {
            per_thread: [8, 4, 2],
            max_rows_per_thread: 128,
            max_staged: ByKind { plain: Ratio(1, 1), general: Ratio(3, 4) },
            enough_waves: Ratio(1, 2),
            enough_slow_waves: (Ratio(3, 4), 2),
            length_for_warps: 32,
        },
        depth: Depths {
            spare_registers: [(2, Ratio(1, 2)), (12, Ratio(3, 4))],
            deep_general_length: 12,
            busy_converting: (512, 4),
            deep: (32, 256),
            shallow: (4, 128),
        },
        busy: BusyFeatures {
            factor: 2,
            rows_per_bag: 3,
            min_share_by_ids: 4,
            max_halvings: 5,
            long_grid: (4, 8),
            short_grid: Ratio(3, 4),
        },
        unpooled_block: (2048, 256),
    };

    pub fn unpooled_rows_per_block(&self, dim: usize) -> usize {
        let (elements, max_rows) = self.unpooled_block;
        (elements / dim).clamp(1, max_rows)
    }
}
