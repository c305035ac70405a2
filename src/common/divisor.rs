//! Division by a value known ahead of time, at the price of a multiplication.

crate::cuda::declarations!("common/divisor.cuh");

impl Divisor {
    pub fn new(value: u64) -> Self {
        Self { value, reciprocal: u64::MAX.checked_div(value).unwrap_or(0) }
    }

    /// Returns `dividend % self`, or `dividend` for a divisor of zero.
    pub fn remainder(self, dividend: u64) -> u64 {
        let quotient = ((u128::from(dividend) * u128::from(self.reciprocal)) >> 64) as u64;
        let remainder = dividend - quotient * self.value;
        // Subtracts the divisor if it fits, without a branch that no CPU could predict.
        remainder.min(remainder.wrapping_sub(self.value))
    }
}

impl From<usize> for Divisor {
    fn from(value: usize) -> Self {
        Self::new(value as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_the_operator_around_every_power_of_two() {
        let near = |bit: u32| [-1, 0, 1, 3].map(|step| (1_u64 << bit).wrapping_add_signed(step));
        let values: Vec<u64> = (0..64).flat_map(near).chain([u64::MAX - 1, u64::MAX]).collect();
        for &divisor in &values {
            for &dividend in &values {
                let expected = dividend.checked_rem(divisor).unwrap_or(dividend);
                assert_eq!(Divisor::new(divisor).remainder(dividend), expected);
            }
        }
    }
}
