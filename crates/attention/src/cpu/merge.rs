//! Joining attention over disjoint sets of keys.

use warpcell_core::Result;
use warpcell_cpu::for_each;

use super::memory::{float, pointer, read, write};
use super::state::Weight;
use crate::MAX_VALUE_DIM;
use crate::problem::Merge;

/// Input elements worth waking a thread for.
const ELEMENTS_PER_TASK: usize = 1 << 15;

/// # Safety
/// `problem` must have been validated from live host memory.
pub(crate) unsafe fn merge(problem: &Merge) -> Result<()> {
    let [rows, parts, heads, dim] =
        [problem.rows, problem.parts, problem.heads, problem.dim].map(|n| n as usize);
    let (float, per_task) = (float(problem.format), ELEMENTS_PER_TASK.div_ceil(parts.max(1) * dim));
    for_each((rows * heads).div_ceil(per_task), |task| {
        let [mut total, mut values] = [[0.0; MAX_VALUE_DIM]; 2];
        let (total, values) = (&mut total[..dim], &mut values[..dim]);
        for index in task * per_task..(rows * heads).min((task + 1) * per_task) {
            let (row, head, mut weight) = (index / heads, index % heads, Weight::EMPTY);
            total.fill(0.0);
            // SAFETY: the indices are inside the validated shapes, and each output row is one task's.
            unsafe {
                for part in 0..parts {
                    float.read(pointer(problem.values.at(row, part, head)), values);
                    weight.absorb(total, Weight::of_one(read(problem.lses.at(row, part, head))), values);
                }
                weight.normalise(total, 1.0);
                float.write(total, pointer(problem.out.at(row, 0, head)));
                if problem.lse.base != 0 {
                    write(problem.lse.at(row, 0, head), weight.log_sum_exp());
                }
            }
        }
    });
    Ok(())
}
