//! One warp: its registers, and the paths that its lanes have diverged onto.

use super::lanes::{ALL, Flow, Lanes, Slot, Value, first};
use super::{Block, Program};
use crate::fault::Result;

/// Lanes that are at the same step.
#[derive(Clone, Copy)]
pub struct Path {
    pub step: usize,
    pub lanes: u32,
}

pub struct Warp {
    pub index: usize,
    /// The lanes that have not exited.
    pub live: u32,
    /// The lanes of a dependent launch that have not yet waited for the kernel before.
    pub early: u32,
    /// The step being run.
    pub step: usize,
    pub registers: Vec<Lanes>,
    /// Each lane's local memory, one after another.
    pub local: Vec<u8>,
    pub paths: Vec<Path>,
}

impl Warp {
    #[inline(always)]
    pub fn get(&self, slot: Slot) -> &[u32; 32] {
        &self.registers[slot as usize].0
    }

    #[inline(always)]
    pub fn planes<V: Value>(&self, low: Slot, high: Slot) -> (&[u32; 32], &[u32; 32]) {
        (self.get(low), if V::WIDE { self.get(high) } else { &[0; 32] })
    }

    #[inline(always)]
    pub fn set(&mut self, slot: Slot, values: Lanes, mask: u32) {
        let register = &mut self.registers[slot as usize];
        if mask == ALL {
            *register = values;
        } else {
            register.blend(&Lanes(values.0), mask);
        }
    }

    #[inline(always)]
    pub fn set_all(&mut self, slots: &[Slot], values: &[Lanes], mask: u32) {
        for (&slot, values) in slots.iter().zip(values) {
            self.set(slot, *values, mask);
        }
    }

    /// One lane of the 64-bit register in the first two slots.
    #[inline(always)]
    pub fn wide(&self, slots: &[Slot], lane: usize) -> u64 {
        u64::from_words(self.get(slots[0])[lane], self.get(slots[1])[lane])
    }

    pub fn set_wide(&mut self, slots: &[Slot], lane: usize, value: u64) {
        self.registers[slots[0] as usize].0[lane] = value as u32;
        self.registers[slots[1] as usize].0[lane] = (value >> 32) as u32;
    }

    /// The value of a register on which the active lanes agree, if they do.
    #[inline(always)]
    pub fn uniform(&self, slot: Slot, mask: u32) -> Option<u32> {
        let values = self.get(slot);
        let value = values[first(mask)];
        (Lanes::from_fn(|lane| u32::from(values[lane] != value).wrapping_neg()).mask() & mask == 0)
            .then_some(value)
    }

    /// Whether the active lanes agree on the 64-bit register in the first two slots.
    #[inline(always)]
    pub fn is_uniform(&self, slots: &[Slot], mask: u32) -> bool {
        self.uniform(slots[0], mask).is_some() && self.uniform(slots[1], mask).is_some()
    }

    fn park(&mut self, step: usize, lanes: u32) {
        match self.paths.iter_mut().find(|path| path.step == step) {
            Some(path) => path.lanes |= lanes,
            None if lanes != 0 => self.paths.push(Path { step, lanes }),
            None => {}
        }
    }

    /// Runs for about `quantum` steps, or until every lane waits, and returns how many were run.
    /// The earliest path goes first, so lanes meet again where their branches join.
    pub fn run(&mut self, program: &Program, block: &mut Block, quantum: u64) -> Result<u64> {
        let (mut done, mut stalled) = (0, 0);
        while done < quantum {
            let ready = (0..self.paths.len()).filter(|&index| self.paths[index].lanes & stalled == 0);
            let Some(index) = ready.min_by_key(|&index| self.paths[index].step) else { break };
            let path = self.paths.swap_remove(index);
            let (steps, stopped) = self.follow(program, block, path, quantum - done)?;
            stalled = if steps == 0 { stalled | stopped } else { stopped };
            done += steps;
        }
        Ok(done)
    }

    /// Follows one path until it splits, waits or meets another. Returns the steps run and the lanes stalled.
    fn follow(
        &mut self,
        program: &Program,
        block: &mut Block,
        path: Path,
        quantum: u64,
    ) -> Result<(u64, u32)> {
        let Path { mut step, lanes } = path;
        let alone = self.paths.is_empty();
        let meeting = self.paths.iter().map(|other| other.step).filter(|&at| at > step).min();
        let meeting = meeting.unwrap_or(usize::MAX);
        let mut done = 0;
        while step != meeting {
            let op = &program.ops[step];
            let active = match op.guard {
                None => lanes,
                Some(guard) => lanes & (self.registers[guard.slot as usize].mask() ^ guard.invert),
            };
            done += 1;
            if active == 0 {
                step += 1;
                continue;
            }
            self.step = step;
            let flow =
                (op.run)(self, block, &program.slots[op.slots.start as usize..op.slots.end as usize], active);
            // A branch of its own, as the jump table below is predicted badly.
            if matches!(flow, Ok(Flow::Next)) {
                step += 1;
                continue;
            }
            match flow.map_err(|fault| fault.in_lane(first(active)))? {
                Flow::Next => step += 1,
                Flow::Jump if active == lanes && alone && done < quantum => step = op.target as usize,
                Flow::Jump => {
                    self.park(op.target as usize, active);
                    self.park(step + 1, lanes & !active);
                    return Ok((done, 0));
                }
                Flow::Exit => {
                    self.live &= !active;
                    self.park(step + 1, lanes & !active);
                    return Ok((done, 0));
                }
                Flow::Wait => {
                    self.park(step, lanes);
                    return Ok((done - 1, lanes));
                }
                Flow::Yield => {
                    self.park(step + 1, lanes);
                    return Ok((done, lanes));
                }
            }
        }
        self.park(step, lanes);
        Ok((done, 0))
    }
}
