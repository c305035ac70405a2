//! Computes a 64-bit hash of each string.

mod farm;

use super::cuda::{self, DJB2_BASE, DJB2_SEED, MURMUR_MUL, SDBM_BASE};
use super::strings::StringColumns;
use crate::error::{Result, invalid};
use crate::torch::{DType, Device, Op, Str, Tensor, op};

type HashFunction = fn(&[u8]) -> u64;

pub const HASH: Op =
    op!("fused_hash(Tensor[] bytes, Tensor[] offsets, str hash_type) -> Tensor[]", hash);
pub const HASH_TRACED: Op =
    op!("_fused_hash(Tensor[] bytes, Tensor[] offsets, str hash_type) -> Tensor[]", hash);

pub fn hash(bytes: &[Tensor], offsets: &[Tensor], hash_type: &Str) -> Result<Vec<Tensor>> {
    let (on_cpu, on_gpu): (HashFunction, _) = match hash_type.as_bytes() {
        b"farm" => (farm::fingerprint, cuda::FARM),
        b"ev_farm" => (|string| farm::fingerprint(string) & u64::MAX >> 1, cuda::EV_FARM),
        b"murmur" => (murmur, cuda::MURMUR),
        b"djb2" => (polynomial::<DJB2_SEED, DJB2_BASE>, cuda::DJB2),
        b"sdbm" => (polynomial::<0, SDBM_BASE>, cuda::SDBM),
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
        Device::Cuda(gpu) => cuda::hash(gpu, on_gpu, &strings, &mut hashes),
    }?;
    Ok(hashes)
}

fn shift_mix(value: u64) -> u64 {
    value ^ value >> 47
}

/// MurmurHash64A, with a seed of 0.
pub fn murmur(string: &[u8]) -> u64 {
    let times = |value: u64| value.wrapping_mul(MURMUR_MUL);
    let (words, rest) = string.as_chunks();
    let mut hash = words.iter().fold(times(string.len() as u64), |hash, &word| {
        times(hash ^ times(shift_mix(times(u64::from_le_bytes(word)))))
    });
    if !rest.is_empty() {
        hash = times(hash ^ rest.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte)));
    }
    shift_mix(times(shift_mix(hash)))
}

/// Computes `hash = hash * BASE + byte`. The bytes are signed, as in upstream's builds for x86-64.
fn polynomial<const SEED: u64, const BASE: u64>(string: &[u8]) -> u64 {
    let bytes = string.iter().map(|&byte| i64::from(byte.cast_signed()));
    bytes.fold(SEED, |hash, byte| hash.wrapping_mul(BASE).wrapping_add_signed(byte))
}
