//! The kernels' parameters: a validated problem, then what only a launch needs. See `kernels/interface.h`.

use super::plan::Division;
use crate::problem::{Append, Attention, Merge};

pub(super) const INTERFACE: u64 = warpcell_cuda::interface_hash(include_bytes!("../../kernels/interface.h"));

/// Divides any number below 2^31 with a multiplication and a shift.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
struct Divisor {
    magic: u32,
    shift: u32,
}

impl Divisor {
    fn new(divisor: u32) -> Self {
        let shift = divisor.next_power_of_two().ilog2();
        Self { magic: (1u64 << (31 + shift)).div_ceil(divisor.into()) as u32, shift }
    }
}

#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub(super) struct AttentionParams {
    pub problem: Attention,
    division: Division,
    /// A counter for each split unit.
    pub counters: u64,
    /// A state for each block of a split unit.
    pub partials: u64,
    pub prefix_states: u64,
    faults: u64,
    by_page_size: Divisor,
    by_group: Divisor,
    by_bundles: Divisor,
    /// Query heads for each bundle of KV heads.
    group: u32,
    query_tokens: u32,
}

impl AttentionParams {
    pub fn new(problem: &Attention, faults: u64) -> Self {
        Self {
            problem: *problem,
            division: Division::default(),
            counters: 0,
            partials: 0,
            prefix_states: 0,
            faults,
            by_page_size: Divisor::new(problem.cache.page_size),
            by_group: Divisor::new(problem.group()),
            by_bundles: Divisor::new(problem.cache.kv_heads),
            group: problem.group(),
            query_tokens: problem.query_tokens(),
        }
    }

    pub fn divide(&mut self, division: Division) {
        if division.bundle_shift != self.division.bundle_shift {
            self.group = self.problem.group() << division.bundle_shift;
            self.by_group = Divisor::new(self.group);
            self.by_bundles = Divisor::new(self.problem.cache.kv_heads >> division.bundle_shift);
        }
        self.division = division;
    }
}

#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub(super) struct AppendParams {
    pub problem: Append,
    pub faults: u64,
}

const _: () = assert!(
    size_of::<AttentionParams>() == 608 && size_of::<AppendParams>() == 296 && size_of::<Merge>() == 152
);

#[cfg(test)]
mod tests {
    use super::Divisor;

    #[test]
    fn divisors_are_exact_at_the_edges_of_the_range() {
        for divisor in (1..300).chain([768, 65_535, 65_537, (1 << 30) - 1, 1 << 30]) {
            let Divisor { magic, shift } = Divisor::new(divisor);
            let last_multiple = i32::MAX as u32 / divisor * divisor;
            for n in [0, divisor - 1, divisor, last_multiple - 1, last_multiple, i32::MAX as u32] {
                assert_eq!(((u64::from(2 * n) * u64::from(magic)) >> 32) as u32 >> shift, n / divisor);
            }
        }
    }
}
