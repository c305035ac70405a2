//! The hashing of `csrc/common/hash.cuh`.

#[inline]
pub fn mix(bits: u64) -> u64 {
    let bits = (bits ^ bits >> 33).wrapping_mul(0xff51_afd7_ed55_8ccd);
    let bits = (bits ^ bits >> 33).wrapping_mul(0xc4ce_b9fe_1a85_ec53);
    bits ^ bits >> 33
}

#[inline]
pub fn mix_narrow(bits: u32) -> u32 {
    let bits = (bits ^ bits >> 16).wrapping_mul(0x85eb_ca6b);
    let bits = (bits ^ bits >> 13).wrapping_mul(0xc2b2_ae35);
    bits ^ bits >> 16
}

#[inline]
pub fn scale_to(hash: u64, size: usize) -> usize {
    ((u128::from(hash) * size as u128) >> 64) as usize
}

/// Yields every slot of a hash table, in the order in which linear probing tries them.
#[inline]
pub fn probes(home: usize, size: usize) -> impl Iterator<Item = usize> + Clone {
    (home..size).chain(0..home)
}
