//! 64 bits for each string.

mod farm;

use super::cuda::{ColumnsArgs, Launcher};
use super::strings::{StringColumns, Strings};
use crate::cuda::{Status, Stream};
use crate::error::{Result, invalid};
use crate::torch::{DType, Device, Op, Str, Tensor, op};

type Function = fn(&[u8]) -> u64;

unsafe extern "C" {
    fn serrate_farm(args: &ColumnsArgs<Strings>, stream: Stream) -> Status;
    fn serrate_ev_farm(args: &ColumnsArgs<Strings>, stream: Stream) -> Status;
    fn serrate_murmur(args: &ColumnsArgs<Strings>, stream: Stream) -> Status;
    fn serrate_djb2(args: &ColumnsArgs<Strings>, stream: Stream) -> Status;
    fn serrate_sdbm(args: &ColumnsArgs<Strings>, stream: Stream) -> Status;
}

pub const HASH: Op =
    op!("fused_hash(Tensor[] bytes, Tensor[] offsets, str hash_type) -> Tensor[]", hash);
pub const HASH_TRACED: Op =
    op!("_fused_hash(Tensor[] bytes, Tensor[] offsets, str hash_type) -> Tensor[]", hash);

pub fn hash(bytes: &[Tensor], offsets: &[Tensor], hash_type: &Str) -> Result<Vec<Tensor>> {
    let (on_cpu, on_gpu): (Function, Launcher<Strings>) = match hash_type.as_bytes() {
        b"farm" => (farm::fingerprint, serrate_farm),
        b"ev_farm" => (|string| farm::fingerprint(string) & u64::MAX >> 1, serrate_ev_farm),
        b"murmur" => (murmur, serrate_murmur),
        b"djb2" => (polynomial::<5381, 33>, serrate_djb2),
        b"sdbm" => (polynomial::<0, 65599>, serrate_sdbm),
        other => {
            return Err(invalid!(
                "Unsupported hash type: {}. hash_type must be farm, ev_farm, murmur, djb2 or sdbm",
                String::from_utf8_lossy(other)
            ));
        }
    };
    let Some(strings) = StringColumns::listed("bytes", bytes, offsets)? else {
        return Ok(Vec::new());
    };
    let columns = &strings.columns;
    let mut hashes = columns.allocate_flat(DType::I64)?;
    match columns.device {
        Device::Cpu => columns.map(&mut hashes, |column| {
            let string_at = strings.on_host(column);
            move |position| on_cpu(string_at(position)).cast_signed()
        }),
        // SAFETY: each text is contiguous, and on `gpu`.
        Device::Cuda(gpu) => unsafe {
            columns.launch(gpu, on_gpu, &mut hashes, |input| strings.on_gpu(input))
        },
    }?;
    Ok(hashes)
}

fn shift_mix(value: u64) -> u64 {
    value ^ value >> 47
}

/// MurmurHash64A, with a seed of 0.
fn murmur(string: &[u8]) -> u64 {
    let times = |value: u64| value.wrapping_mul(0xc6a4_a793_5bd1_e995);
    let (words, rest) = string.as_chunks();
    let mut hash = words.iter().fold(times(string.len() as u64), |hash, &word| {
        times(hash ^ times(shift_mix(times(u64::from_le_bytes(word)))))
    });
    if !rest.is_empty() {
        hash = times(hash ^ rest.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte)));
    }
    shift_mix(times(shift_mix(hash)))
}

/// Over signed bytes, as upstream's builds for x86-64 have them.
fn polynomial<const SEED: u64, const BASE: u64>(string: &[u8]) -> u64 {
    let bytes = string.iter().map(|&byte| i64::from(byte.cast_signed()));
    bytes.fold(SEED, |hash, byte| hash.wrapping_mul(BASE).wrapping_add_signed(byte))
}
