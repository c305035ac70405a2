//! Merges the dims of a strided tensor.

/// The size of a dim, and its stride in elements.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dim {
    pub size: usize,
    pub stride: usize,
}

/// Describes the same elements, in the same order, by `N` dims, or returns `None` if that takes
/// more. Dims that are not needed come first, with size 1 and stride 0.
pub fn collapse<const N: usize>(sizes: &[usize], strides: &[usize]) -> Option<[Dim; N]> {
    let mut dims = [Dim { size: 1, stride: 0 }; N];
    let mut current = N - 1;
    if sizes.contains(&0) {
        dims[current].size = 0;
        return Some(dims);
    }
    for (&size, &stride) in sizes.iter().zip(strides).rev().filter(|&(&size, _)| size != 1) {
        let inner = dims[current];
        if inner.size == 1 {
            dims[current] = Dim { size, stride };
        } else if stride == inner.size * inner.stride {
            dims[current].size *= size;
        } else {
            current = current.checked_sub(1)?;
            dims[current] = Dim { size, stride };
        }
    }
    Some(dims)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pairs<const N: usize>(sizes: &[usize], strides: &[usize]) -> Option<[(usize, usize); N]> {
        collapse::<N>(sizes, strides).map(|dims| dims.map(|dim| (dim.size, dim.stride)))
    }

    #[test]
    fn collapses_dims_that_follow_each_other() {
        assert_eq!(pairs(&[2, 3, 4], &[24, 8, 2]), Some([(24, 2)]));
        assert_eq!(pairs(&[2, 3], &[0, 0]), Some([(6, 0)]));
        assert_eq!(pairs(&[5, 1], &[128, 64]), Some([(1, 0), (5, 128)]));
        assert_eq!(pairs(&[], &[]), Some([(1, 0)]));
        assert_eq!(pairs(&[3, 0, 2], &[1, 7, 5]), Some([(0, 0)]));
    }

    #[test]
    fn keeps_other_dims_apart() {
        assert_eq!(pairs(&[7, 32], &[8192, 128]), Some([(7, 8192), (32, 128)]));
        assert_eq!(pairs::<1>(&[7, 32], &[8192, 128]), None);
    }
}
