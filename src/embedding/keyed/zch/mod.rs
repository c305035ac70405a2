//! FBGEMM's zero-collision hashing, as `csrc/embedding/keyed/zch.cu` describes it.

#[allow(unsafe_code)]
mod cpu;
#[allow(unsafe_code)]
mod cuda;

use std::time::{SystemTime, UNIX_EPOCH};

use self::cuda::Eviction;
use crate::common::check;
use crate::common::hash::mix;
use crate::error::{Result, ensure};
use crate::torch::{DType, Device, InPlace, Op, Tensor, op, structure};

pub const FIND: Op =
    op!("_zero_collision_hash__find(..windows, Tensor identities) -> Tensor", find);
pub const INSERT: Op = op!(
    "_zero_collision_hash__insert(..windows, ..policy, Tensor(a!) identities, \
     Tensor(b!)? metadata, Tensor(c!)? runtime_meta, Tensor(d!)? flag) -> (Tensor, Tensor)",
    insert,
);
pub const HASH: Op = op!("murmur_hash3(Tensor input, int y, int seed) -> Tensor", murmur_hash3);

structure! {
    /// The ids, and the slots in which each may be.
    pub struct WindowsArgs<'a> {
        pub input: &'a Tensor,
        pub max_probe: i64,
        pub local_sizes: Option<&'a Tensor>,
        pub offsets: Option<&'a Tensor>,
        pub disable_fallback: bool,
        pub opt_in_prob: i64,
        pub num_reserved_slots: i64,
    }
}

structure! {
    /// Which ids are admitted, and which slots they may take from others.
    pub struct PolicyArgs<'a> {
        pub exp_hours: i64,
        pub input_metadata: Option<&'a Tensor>,
        pub eviction_threshold: i64,
        pub eviction_policy: i64,
        pub opt_in_rands: Option<&'a Tensor>,
    }
}

/// A search whose arguments have been checked.
#[derive(Clone, Copy)]
struct Search<'a> {
    windows: WindowsArgs<'a>,
    identities: &'a Tensor,
    num_reserved: usize,
}

/// What a search that inserts has besides.
struct Insertion<'a> {
    policy: PolicyArgs<'a>,
    eviction: Eviction,
    threshold: i64,
    hour: i32,
    identities: &'a InPlace,
    metadata: Option<&'a InPlace>,
    use_counts: Option<&'a InPlace>,
    flag: Option<&'a InPlace>,
}

pub fn find(windows: WindowsArgs, identities: &Tensor) -> Result<Tensor> {
    let search = Search::new(windows, identities)?;
    let mut slots = Tensor::empty(windows.input.sizes(), DType::I64, identities.device())?;
    match slots.device() {
        _ if slots.is_empty() => {}
        Device::Cpu => cpu::find(search, slots.elements_mut())?,
        Device::Cuda(gpu) => cuda::find(gpu, search, &mut slots)?,
    }
    Ok(slots)
}

/// Also returns the evicted slots, for which it waits if there is eviction. If admitted ids
/// find no slot, `flag` gets their number.
pub fn insert(
    windows: WindowsArgs,
    policy: PolicyArgs,
    identities: &InPlace,
    metadata: Option<&InPlace>,
    runtime_meta: Option<&InPlace>,
    flag: Option<&InPlace>,
) -> Result<(Tensor, Tensor)> {
    let (search, device) = (Search::new(windows, identities)?, identities.device());
    let (eviction, threshold, hour) = policy.checked(windows)?;
    ensure!(
        metadata.is_some() == (eviction != Eviction::None),
        "metadata must be given exactly if eviction_threshold or eviction_policy is positive"
    );
    let columns = [
        ("identities", Some(identities), DType::INDICES),
        ("metadata", metadata, &[DType::I32]),
        ("runtime_meta", runtime_meta, &[DType::I64]),
    ];
    for (name, column, dtypes) in columns {
        let Some(column) = column else { continue };
        check::device(name, column, device)?;
        check::dtype(name, column, dtypes)?;
        check::sizes(name, column, identities.sizes())?;
        check::writable(name, column)?;
    }
    flag.map(|flag| check::counter("flag", flag, device)).transpose()?;

    let use_counts = runtime_meta;
    let insertion =
        Insertion { policy, eviction, threshold, hour, identities, metadata, use_counts, flag };
    let mut slots = Tensor::empty(windows.input.sizes(), DType::I64, device)?;
    let evicted = match device {
        _ if slots.is_empty() => Tensor::empty(&[0], DType::I64, device)?,
        Device::Cpu => cpu::insert(search, &insertion, slots.elements_mut())?,
        Device::Cuda(gpu) => cuda::insert(gpu, search, &insertion, &mut slots)?,
    };
    Ok((slots, evicted))
}

pub fn murmur_hash3(input: &Tensor, y: i64, seed: i64) -> Result<Tensor> {
    check::dtype("input", input, &[DType::I64])?;
    check::sizes("input", input, &[1])?;
    let mut hash = Tensor::empty(&[], DType::I64, input.device())?;
    match input.device() {
        Device::Cpu => hash.elements_mut()[0] = hash_of(input.elements()[0], y, seed) as i64,
        Device::Cuda(gpu) => cuda::murmur_hash3(gpu, input, y, seed, &mut hash)?,
    }
    Ok(hash)
}

#[inline]
fn hash_of(x: i64, y: i64, seed: i64) -> u64 {
    const FACTORS: [u64; 2] = [0x87c3_7b91_1142_53d5, 0x4cf5_ad43_2745_937f];
    let round = |word: i64, [inner, outer]: [u64; 2], [first, second]: [u32; 2], other: u64| {
        let scrambled = (word as u64).wrapping_mul(inner).rotate_left(first).wrapping_mul(outer);
        (seed as u64 ^ scrambled).rotate_left(second).wrapping_add(other).wrapping_mul(5)
    };
    let a = round(x, FACTORS, [31, 27], seed as u64).wrapping_add(0x52dc_e729);
    let b = round(y, [FACTORS[1], FACTORS[0]], [33, 31], a).wrapping_add(0x3849_5ab5) ^ 16;
    let a = (a ^ 16).wrapping_add(b);
    let b = mix(a.wrapping_add(b));
    let a = mix(a).wrapping_add(b);
    a ^ a.wrapping_add(b)
}

impl<'a> Search<'a> {
    fn new(windows: WindowsArgs<'a>, identities: &'a Tensor) -> Result<Self> {
        let WindowsArgs { input, opt_in_prob, num_reserved_slots, .. } = windows;
        check::indices("input", input, input.device())?;
        check::countable("input", input)?;
        check::device("identities", identities, input.device())?;
        let is_narrow = input.dtype() == DType::I32;
        check::dtype(
            "identities",
            identities,
            if is_narrow { &[DType::I32] } else { DType::INDICES },
        )?;
        ensure!(
            matches!(identities.sizes(), &[size, 1] if (1..u32::MAX as usize).contains(&size)),
            "identities must have shape [size, 1] with a size from 1 to 2^32 - 2, got {:?}",
            identities.sizes()
        );
        ensure!(windows.max_probe > 0, "max_probe must be positive, got {}", windows.max_probe);
        for_each_id("local_sizes", windows.local_sizes, input, DType::INDICES)?;
        for_each_id("offsets", windows.offsets, input, DType::INDICES)?;
        ensure!(
            matches!((opt_in_prob, num_reserved_slots), (-1, -1) | (1..=100, 1..)),
            "opt_in_prob must be from 1 to 100 and num_reserved_slots positive, or both -1, got \
             {opt_in_prob} and {num_reserved_slots}"
        );
        let num_reserved =
            check::below("num_reserved_slots", num_reserved_slots.max(0), identities.numel())?;
        Ok(Self { windows, identities, num_reserved })
    }
}

impl PolicyArgs<'_> {
    /// Returns how slots are evicted, the metadata below which they are, and the present hour.
    fn checked(self, windows: WindowsArgs) -> Result<(Eviction, i64, i32)> {
        let Self { exp_hours, eviction_threshold, eviction_policy, .. } = self;
        for_each_id("input_metadata", self.input_metadata, windows.input, &[DType::I32])?;
        for_each_id("opt_in_rands", self.opt_in_rands, windows.input, &[DType::I32])?;
        ensure!(
            self.opt_in_rands.is_none() || (1..100).contains(&windows.opt_in_prob),
            "opt_in_rands need an opt_in_prob from 1 to 99, got {}",
            windows.opt_in_prob
        );
        ensure!(
            self.input_metadata.is_some() == (eviction_threshold != -1),
            "input_metadata and eviction_threshold must be given together"
        );
        ensure!(
            exp_hours == -1 || self.input_metadata.is_none(),
            "exp_hours must be -1 if input_metadata is given, got {exp_hours}"
        );
        check::below("eviction_policy", eviction_policy, 2)?;

        let seconds = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let hour = (seconds / 3600) as i32;
        let threshold =
            if exp_hours > 0 { i64::from(hour) - exp_hours } else { eviction_threshold };
        let eviction = match (eviction_policy, threshold) {
            (1, _) => Eviction::LeastRecent,
            (_, 1..) => Eviction::Expired,
            _ => Eviction::None,
        };
        Ok((eviction, threshold, hour))
    }
}

/// Checks an optional tensor that has an entry for each id.
fn for_each_id(name: &str, tensor: Option<&Tensor>, ids: &Tensor, dtypes: &[DType]) -> Result<()> {
    let Some(tensor) = tensor else { return Ok(()) };
    check::device(name, tensor, ids.device())?;
    check::dtype(name, tensor, dtypes)?;
    check::sizes(name, tensor, ids.sizes())
}
