//! Arithmetic on sizes, strides and addresses.

pub use crate::torch::{Dim, collapse};

crate::cuda::declarations!("common/access.cuh");

/// The widest access, in bytes, that all these addresses, strides and lengths are aligned to.
pub fn access_bytes(multiples: impl IntoIterator<Item = usize>) -> usize {
    1 << multiples.into_iter().fold(MAX_ACCESS_BYTES, |all, bits| all | bits).trailing_zeros()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn access_is_as_wide_as_the_worst_alignment() {
        assert_eq!(access_bytes([4096, 0, 64]), 16);
        assert_eq!(access_bytes([4096, 200]), 8);
        assert_eq!(access_bytes([4097, 64]), 1);
    }
}
