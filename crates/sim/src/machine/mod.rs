//! Runs a decoded kernel: blocks one at a time, and a block's warps in turns, both in a seeded order.

pub mod access;
pub mod barrier;
pub mod clocks;
pub mod lanes;
pub mod overlap;
pub mod program;
pub mod shadow;
mod warp;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use fastrand::Rng;

use self::barrier::Barriers;
use self::clocks::Clocks;
use self::lanes::{ALL, Lanes, first};
use self::program::Preset;
pub use self::program::Program;
use self::shadow::Shadow;
use self::warp::Path;
pub use self::warp::Warp;
use crate::fault::{Fault, Result, fault};
use crate::memory::AddressSpace;

/// The first shared address. As on SM 90 it is not zero, so a null pointer is out of bounds.
pub const SHARED_START: u32 = 1024;
/// A block that runs more warp instructions than this is taken to loop for ever.
const STEP_LIMIT: u64 = 1 << 30;

pub struct Launch {
    pub program: Arc<Program>,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_shared_bytes: u32,
    pub parameters: Vec<u8>,
    pub device: u32,
    /// It may start before the kernel ahead of it ends.
    pub dependent: bool,
}

/// What the warps of the running block have in common.
pub struct Block {
    pub device: u32,
    pub global: Arc<AddressSpace>,
    pub parameters: Vec<u8>,
    pub shared: Vec<u8>,
    pub shadow: Shadow,
    pub clocks: Clocks,
    pub barriers: Barriers,
    /// Set in a third of a dependent launch's blocks, whose early loads give stale data.
    pub stale_seed: Option<u64>,
}

fn coordinates(index: u64, size: [u32; 3]) -> [u32; 3] {
    let [x, y, _] = size.map(u64::from);
    [index % x, index / x % y, index / x / y].map(|value| value as u32)
}

/// Every index below `count` once, by a random stride from a random start.
fn shuffled(count: u64, rng: &mut Rng) -> impl Iterator<Item = u64> + use<> {
    let coprime = |mut a: u64| {
        let mut b = count;
        while a != 0 {
            (a, b) = (b % a, a);
        }
        b == 1
    };
    let stride = (rng.u64(..count)..).find(|&stride| coprime(stride)).unwrap_or(1);
    std::iter::successors(Some(rng.u64(..count)), move |at| Some((at + stride) % count)).take(count as usize)
}

impl Launch {
    fn threads(&self) -> usize {
        self.block.iter().product::<u32>() as usize
    }

    pub fn run(&self, global: Arc<AddressSpace>, seed: u64) -> Result<()> {
        let mut hasher = DefaultHasher::new();
        (seed, &self.program.name, self.grid).hash(&mut hasher);
        let mut rng = Rng::with_seed(hasher.finish());
        let mut warps: Vec<Warp> =
            (0..self.threads().div_ceil(32)).map(|index| self.new_warp(index)).collect();
        let shared_bytes = (self.program.static_shared_bytes + self.dynamic_shared_bytes) as usize;
        let mut block = Block {
            device: self.device,
            global,
            parameters: self.parameters.clone(),
            shared: vec![0; shared_bytes],
            shadow: Shadow::new(shared_bytes),
            clocks: Clocks::new(warps.len()),
            barriers: Barriers::default(),
            stale_seed: None,
        };
        for index in shuffled(self.grid.iter().map(|&size| u64::from(size)).product(), &mut rng) {
            let position = coordinates(index, self.grid);
            warps.iter_mut().for_each(|warp| self.start_warp(warp, position));
            block.stale_seed = (self.dependent && rng.u32(..3) == 0).then(|| rng.u64(..));
            block.shadow.reset();
            block.clocks.reset();
            block.barriers.reset(warps.len());
            self.run_block(&mut warps, &mut block, position, &mut rng)?;
        }
        Ok(())
    }

    fn new_warp(&self, index: usize) -> Warp {
        let mut registers = vec![Lanes::default(); self.program.registers];
        for &(slot, preset) in &self.program.presets {
            let splat = |value| Lanes([value; 32]);
            registers[slot as usize] = match preset {
                Preset::Constant(value) => splat(value),
                Preset::Thread(axis) => Lanes::from_fn(|lane| self.thread(index, lane)[axis]),
                Preset::BlockSize(axis) => splat(self.block[axis]),
                Preset::Block(_) => continue,
                Preset::GridSize(axis) => splat(self.grid[axis]),
                Preset::Lane => Lanes::from_fn(|lane| lane as u32),
                Preset::LanesBelow => Lanes::from_fn(|lane| (1 << lane) - 1),
                Preset::Warp => splat(index as u32),
                Preset::DynamicSharedStart => splat(SHARED_START + self.program.static_shared_bytes),
                Preset::DynamicSharedBytes => splat(self.dynamic_shared_bytes),
            };
        }
        let local = vec![0xff; self.program.local_bytes * 32];
        Warp { index, live: 0, early: 0, step: 0, registers, local, paths: Vec::new() }
    }

    fn thread(&self, warp: usize, lane: usize) -> [u32; 3] {
        coordinates((warp * 32 + lane) as u64, self.block)
    }

    fn start_warp(&self, warp: &mut Warp, position: [u32; 3]) {
        for &(slot, preset) in &self.program.presets {
            if let Preset::Block(axis) = preset {
                warp.registers[slot as usize] = Lanes([position[axis]; 32]);
            }
        }
        warp.live = ALL >> (32 - (self.threads() - warp.index * 32).min(32));
        warp.early = if self.dependent { warp.live } else { 0 };
        warp.paths.push(Path { step: 0, lanes: warp.live });
    }

    fn run_block(
        &self,
        warps: &mut [Warp],
        block: &mut Block,
        position: [u32; 3],
        rng: &mut Rng,
    ) -> Result<()> {
        let mut order: Vec<usize> = (0..warps.len()).collect();
        let mut steps = 0;
        while !order.is_empty() {
            rng.shuffle(&mut order);
            let before = steps;
            for &index in &order {
                let warp = &mut warps[index];
                let turn = warp.run(&self.program, block, 1 << rng.u32(6..16));
                steps += turn.map_err(|fault| self.locate(fault, position, index, warp.step))?;
                if warp.live == 0 {
                    block.barriers.depart(&mut block.clocks);
                }
            }
            order.retain(|&index| warps[index].live != 0);
            if !order.is_empty() && (steps == before || steps > STEP_LIMIT) {
                return Err(self.stuck(warps, position, steps == before));
            }
        }
        Ok(())
    }

    fn stuck(&self, warps: &[Warp], position: [u32; 3], deadlock: bool) -> Fault {
        let mut fault = if deadlock {
            fault!(LaunchTimeout, "deadlock: every thread waits")
        } else {
            fault!(LaunchTimeout, "endless loop: the block has run {STEP_LIMIT} warp instructions")
        };
        let mut places: Vec<(usize, Path)> =
            warps.iter().flat_map(|warp| warp.paths.iter().map(|&path| (warp.index, path))).collect();
        places.sort_by_key(|(_, path)| path.step);
        places.dedup_by_key(|(_, path)| path.step);
        for (warp, path) in &places[1..] {
            let thread = warp * 32 + first(path.lanes);
            fault.message += &format!("; thread {thread} is at {}", self.program.quote(path.step));
        }
        let (warp, path) = places[0];
        self.locate(fault.in_lane(first(path.lanes)), position, warp, path.step)
    }

    fn locate(&self, mut fault: Fault, block: [u32; 3], warp: usize, step: usize) -> Fault {
        let thread = self.thread(warp, fault.lane.unwrap_or(0));
        let (name, place) = (&self.program.name, self.program.quote(step));
        fault.message =
            format!("kernel {name}, block {block:?}, thread {thread:?}, {place}: {}", fault.message);
        if let Some(earlier) = fault.earlier_step {
            fault.message += &format!(" at {}", self.program.quote(earlier));
        }
        fault
    }
}
