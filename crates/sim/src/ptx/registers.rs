//! Packs PTX's thousands of registers into few enough slots to stay in the host's cache.

use crate::machine::Program;
use crate::machine::lanes::Slot;

/// Always zero.
pub const ZERO: Slot = 0;
/// Takes the results that nothing reads.
pub const SINK: Slot = 1;
pub const NO_TARGET: u32 = u32::MAX;

#[derive(Clone, Copy)]
struct Life {
    first: u32,
    last: u32,
    /// The first step writes it in every lane that goes on to use it.
    starts_written: bool,
}

fn lives(program: &Program, temporaries: &[Slot]) -> Vec<Option<Life>> {
    let mut lives: Vec<Option<Life>> = vec![None; program.registers];
    for (step, op) in (0..).zip(&program.ops) {
        let slots = &program.slots[op.slots.start as usize..op.slots.end as usize];
        let (writes, reads) = slots.split_at(op.writes as usize);
        let mut touch = |slot: Slot, starts_written| {
            lives[slot as usize].get_or_insert(Life { first: step, last: step, starts_written }).last = step;
        };
        reads.iter().copied().chain(op.guard.map(|guard| guard.slot)).for_each(|slot| touch(slot, false));
        writes
            .iter()
            .for_each(|&slot| touch(slot, op.guard.is_none() || temporaries.binary_search(&slot).is_ok()));
    }
    lives
}

/// A register gives its slot back after its last use, if no branch from outside its life lands inside it.
pub fn allocate(program: &mut Program, temporaries: &[Slot]) {
    let branches = (0..).zip(&program.ops).filter(|(_, op)| op.target != NO_TARGET);
    let mut branches: Vec<(u32, u32)> = branches.map(|(from, op)| (op.target, from)).collect();
    branches.sort_unstable();
    let is_enclosed = |life: &Life| {
        let later = &branches[branches.partition_point(|&(to, _)| to <= life.first)..];
        let mut landing = later.iter().take_while(|&&(to, _)| to <= life.last);
        life.starts_written && landing.all(|(_, from)| (life.first..=life.last).contains(from))
    };
    let mut ends: Vec<Option<u32>> = lives(program, temporaries)
        .into_iter()
        .map(|life| life.filter(is_enclosed).map(|life| life.last))
        .collect();
    let mut packed: Vec<Option<Slot>> = vec![None; program.registers];
    for slot in [ZERO, SINK] {
        (packed[slot as usize], ends[slot as usize]) = (Some(slot), None);
    }
    let (mut count, mut free, mut freed) = (SINK + 1, Vec::new(), Vec::new());
    for (step, op) in (0..).zip(&mut program.ops) {
        let slots = &mut program.slots[op.slots.start as usize..op.slots.end as usize];
        for slot in slots.iter_mut().chain(op.guard.as_mut().map(|guard| &mut guard.slot)) {
            let end = &mut ends[*slot as usize];
            *slot = *packed[*slot as usize].get_or_insert_with(|| {
                end.and_then(|_| free.pop()).unwrap_or_else(|| {
                    count += 1;
                    count - 1
                })
            });
            if end.take_if(|end| *end == step).is_some() {
                freed.push(*slot);
            }
        }
        free.append(&mut freed);
    }
    program.presets.retain_mut(|(slot, _)| packed[*slot as usize].inspect(|&new| *slot = new).is_some());
    program.registers = count as usize;
}
