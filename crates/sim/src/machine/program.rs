//! A decoded kernel.

use std::ops::Range;
use std::sync::Arc;

use super::lanes::{Slot, Step};

#[derive(Clone, Copy)]
pub struct Guard {
    pub slot: Slot,
    /// All ones for `@!p`.
    pub invert: u32,
}

pub struct Op {
    pub run: Step,
    pub guard: Option<Guard>,
    /// Its operands in `Program::slots`: those written, then those read.
    pub slots: Range<u32>,
    pub writes: u32,
    /// Where it jumps to, if it is a branch.
    pub target: u32,
    pub line: u32,
}

/// A register that is filled before a block starts. An index is an axis.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Preset {
    Constant(u32),
    Thread(usize),
    BlockSize(usize),
    Block(usize),
    GridSize(usize),
    Lane,
    LanesBelow,
    Warp,
    DynamicSharedStart,
    DynamicSharedBytes,
}

#[derive(Default)]
pub struct Program {
    pub name: String,
    pub source: Arc<str>,
    pub ops: Vec<Op>,
    pub slots: Vec<Slot>,
    pub registers: usize,
    pub presets: Vec<(Slot, Preset)>,
    /// Where each parameter lies in parameter space.
    pub parameters: Vec<Range<usize>>,
    pub local_bytes: usize,
    /// Static shared memory, padded to the alignment of the dynamic part.
    pub static_shared_bytes: u32,
    pub max_threads: Option<u32>,
    pub required_block: Option<[u32; 3]>,
}

impl Program {
    pub fn quote(&self, step: usize) -> String {
        quote(&self.source, self.ops[step].line)
    }
}

/// A line's number and text, for a report.
pub fn quote(source: &str, line: u32) -> String {
    let words = source.lines().nth(line.saturating_sub(1) as usize).unwrap_or_default().split_whitespace();
    let text: String = words.collect::<Vec<_>>().join(" ").chars().take(160).collect();
    format!("PTX line {line} `{text}`")
}
