//! Sizes a kernel's launches from shapes alone. Lengths stay on the device, where
//! `kernels/schedule.cuh` divides the work within the bounds that are set here.

use warpcell_core::{Result, require};

use super::mla;
use super::select::MOST_NARROW_ROWS;
use crate::problem::{Attention, Splitting};

/// A launch takes fewer requests, and a shared prefix is read by each request, rather than need more scratch.
const MOST_SCRATCH_BYTES: u64 = 64 << 20;
/// Past this, one request's forced splits are refused.
const MOST_FORCED_BYTES: u64 = 1 << 30;
/// Longer pieces of the cache are read no faster.
const BUNDLE_BYTES: u32 = 256;
/// Half of a decode block's warps have a tile of a split this long.
const LEAST_SPLIT_KEYS: u32 = 64;
/// The next kernel starts when a block has this much left to read. Any sooner, its prefetches delay those reads.
const HANDOVER_BYTES: u32 = 32 << 10;
/// About what a block can read from L2 while its own first reads of memory are on their way.
const PREFETCH_BYTES: u32 = 64 << 10;
/// Past this many tokens in all, one ragged request could have too many to store in the attention kernel.
const MOST_RAGGED_FUSED_TOKENS: u32 = 256;
/// Batch-invariant splitting cannot depend on the batch, so each request is given this many spare blocks.
const INVARIANT_SPARE_BLOCKS: u32 = 128;

#[repr(u32)]
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Pass {
    #[default]
    Whole,
    /// All of the batch's queries against the shared prefix, leaving softmax states in scratch memory.
    Prefix,
    /// Each request's other keys, merged with those states.
    Suffix,
}

/// How one launch's blocks divide its work.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) struct Division {
    pub pass: Pass,
    pub first_request: u32,
    pub requests: u32,
    /// 0 lets the device choose, by the next four fields.
    pub forced_splits: u32,
    /// Blocks to share out beyond one for each unit.
    pub spare_blocks: u32,
    /// 1 when `spare_blocks` is for each request, not for the launch.
    pub batch_invariant: u32,
    pub least_split_keys: u32,
    /// A unit has at most `sqrt(keys * merge_ratio)` splits: past that, merging costs more than splitting saves.
    pub merge_ratio: f32,
    /// Rows in a split's stored state.
    pub slot_rows: u32,
    /// The states that the prefix pass leaves for each row.
    pub prefix_parts: u32,
    /// The blocks that warm L2 while the previous kernel ends, and with how many keys each.
    pub early_blocks: u32,
    pub early_keys: u32,
    /// The next kernel may start when a block has this many keys left.
    pub handover_keys: u32,
    /// A unit has this power of two of neighbouring KV heads.
    pub bundle_shift: u32,
}

/// The launches of one pass: `division.requests` requests at a time.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Plan {
    pub division: Division,
    pub blocks: u32,
    /// The most blocks that can belong to split units.
    pub slots: u64,
    pub partial_bytes: u64,
}

/// What the planner knows of the kernel and the GPU.
#[derive(Debug, Clone, Copy)]
pub(super) struct Machine {
    /// Query rows in a block.
    pub rows: u32,
    /// Threads in a block, and so the most requests in a launch.
    pub threads: u32,
    /// Whether the kernel can take a bundle of KV heads as one.
    pub bundles: bool,
    pub multiprocessors: u32,
    /// Whether it is a latent-attention kernel, whose blocks share the merging of their splits.
    pub latent: bool,
}

impl Machine {
    /// The blocks that give each multiprocessor at least eight warps, which it needs to keep up with memory.
    fn filling_blocks(self) -> u32 {
        self.multiprocessors * if self.latent { 1 } else { 256u32.div_ceil(self.threads) }
    }
}

/// With one KV head and one query token, a lone block would merge every split of every row. Posing as two KV heads at
/// one address shares that between two blocks, and the second read comes from L2.
pub(super) fn with_rows_spread(problem: &Attention, splitting: Splitting) -> Attention {
    let mut spread = *problem;
    let alone = problem.cache.kv_heads == 1 && problem.query_tokens() == 1 && problem.cache.v_in_k == 0;
    if alone
        && !splitting.batch_invariant
        && (8..=16).contains(&problem.heads)
        && problem.heads.is_multiple_of(2)
    {
        // Validation gives an axis of size 1 a stride of 0.
        spread.cache.kv_heads = 2;
    }
    spread
}

/// Whether a pass over the shared prefix is right for this call, and worth its scratch memory.
pub(super) fn shares_prefix(problem: &Attention, splitting: Splitting) -> bool {
    problem.requests.shared_prefix > 0
        && problem.requests.batch > 1
        && problem.scoring.window >= problem.requests.capacity
        && !splitting.batch_invariant
        && problem.prefix_state_bytes(1) <= MOST_SCRATCH_BYTES
}

/// Whether a fused step needs a launch of its own to store its tokens. Blocks that share keys each store all of the
/// new ones among them, which suits only a few. One ragged request may have all of the call's tokens.
pub(super) fn stores_first(problem: &Attention) -> bool {
    let many_ragged =
        problem.is_ragged() && problem.query_tokens() > MOST_RAGGED_FUSED_TOKENS.max(problem.requests.batch);
    problem.new_kv[0].base != 0 && (problem.rows_sharing_keys(Pass::Whole) > MOST_NARROW_ROWS || many_ragged)
}

/// A block takes several KV heads at once if it has query rows to spare and units stay plentiful. Memory is slow at
/// scattered pieces as short as a quantised row, and fewer blocks spend less time starting and ending.
fn bundle_shift(problem: &Attention, splitting: Splitting, pass: Pass, machine: Machine) -> u32 {
    if !machine.bundles || splitting.batch_invariant || pass == Pass::Prefix {
        return 0;
    }
    let row_bytes = problem.cache.sides[0].dim * problem.cache.format.bits() / 8;
    let (kv_heads, rows) = (problem.cache.kv_heads, problem.rows_sharing_keys(pass));
    let suits = |shift: &u32| {
        let units = u64::from(problem.requests.batch) * u64::from(kv_heads >> shift);
        // How many times the units half fill the GPU; 128 count as filling 132 multiprocessors.
        let halves = 2 * units / u64::from(machine.multiprocessors - machine.multiprocessors / 16);
        // A second 8 rows cost arithmetic, which only a 16-bit cache can spare.
        let most_rows = if halves >= 8 && problem.cache.format.bits() == 16 { 16 } else { 8 };
        // What follows a shared prefix is usually short, so its blocks' fixed costs count for more.
        let least_halves = if row_bytes << shift <= BUNDLE_BYTES {
            1
        } else if pass == Pass::Suffix {
            4
        } else {
            8
        };
        kv_heads.is_multiple_of(1 << shift) && rows << shift <= most_rows && halves >= least_halves
    };
    (1..=3).take_while(suits).last().unwrap_or(0)
}

pub(super) fn plan(problem: &Attention, splitting: Splitting, pass: Pass, machine: Machine) -> Result<Plan> {
    let bundle_shift = bundle_shift(problem, splitting, pass, machine);
    // From here on a bundle is one head.
    let mut bundled = *problem;
    bundled.cache.kv_heads >>= bundle_shift;
    let (problem, key_bytes) = (&bundled, problem.key_bytes() << bundle_shift);
    let most_rows = if pass == Pass::Prefix { problem.query_tokens() } else { problem.requests.q_tokens }
        * problem.group();
    // Batch-mates change a ragged call's token count, and the merge ratio must not follow it.
    let invariant = splitting.batch_invariant;
    let merged_rows = if invariant { problem.group() } else { most_rows }.min(machine.rows);
    let state_bytes = u64::from(merged_rows) * problem.state_row_bytes();
    // Few units are split, and the next kernel can plan while they merge.
    let units = problem.most_units(pass, problem.requests.batch, machine.rows);
    let few = 2 * units <= u64::from(machine.filling_blocks());
    let division = Division {
        pass,
        bundle_shift,
        requests: problem.requests.batch.min(machine.threads),
        forced_splits: splitting.forced.unwrap_or(0),
        batch_invariant: invariant.into(),
        least_split_keys: if invariant { 4 * LEAST_SPLIT_KEYS } else { LEAST_SPLIT_KEYS >> bundle_shift },
        merge_ratio: if machine.latent { mla::MERGE_SPEED } else { 1. } * key_bytes as f32
            / state_bytes as f32,
        slot_rows: most_rows.min(machine.rows),
        early_blocks: machine.multiprocessors * if few { 1 } else { 2 },
        early_keys: if machine.latent {
            mla::early_keys(most_rows, machine.rows)
        } else {
            PREFETCH_BYTES / key_bytes
        },
        handover_keys: if few { HANDOVER_BYTES / 2 } else { HANDOVER_BYTES } / key_bytes,
        ..Division::default()
    };
    if pass == Pass::Prefix {
        return Ok(plan_prefix(problem, division, machine));
    }
    let mut requests = division.requests;
    loop {
        let plan = size_launch(problem, Division { requests, ..division }, machine);
        let bytes = plan.partial_bytes;
        if bytes <= MOST_SCRATCH_BYTES || requests == 1 {
            require!(
                bytes <= MOST_FORCED_BYTES,
                "splits",
                "needs {bytes} bytes of scratch for one request; the limit is {MOST_FORCED_BYTES}"
            );
            return Ok(plan);
        }
        requests = requests.div_ceil(2);
    }
}

/// The prefix's length is known here, so its splits are too. The suffix pass merges them.
fn plan_prefix(problem: &Attention, division: Division, machine: Machine) -> Plan {
    let units = problem.most_units(Pass::Prefix, 1, machine.rows) as u32;
    let affordable = (MOST_SCRATCH_BYTES / problem.prefix_state_bytes(1)) as u32;
    let useful = problem.requests.shared_prefix / (4 * division.least_split_keys);
    let parts = (machine.filling_blocks() / units).min(useful).clamp(1, affordable);
    // Its rows are found from the lengths, which must be settled first.
    let division =
        Division { requests: 1, forced_splits: parts, prefix_parts: parts, early_blocks: 0, ..division };
    Plan { division, blocks: units * parts, slots: 0, partial_bytes: 0 }
}

/// Units of equal length get `1 + spare / units` splits each.
fn spare_blocks(units: u64, machine: Machine) -> u64 {
    let filling = u64::from(machine.filling_blocks());
    if 2 * units <= filling {
        // Blocks left over would idle, and upset the placing of the next kernel's.
        return filling / units * units - units;
    }
    // The fewest splits that keep the multiprocessors evenly loaded, as kernels bound by arithmetic need.
    let is_even = |splits: &u64| 100 * units * splits >= 85 * (units * splits).next_multiple_of(filling);
    // A wide block's state is too large to be worth splitting for that.
    let splits =
        if u64::from(machine.rows) > MOST_NARROW_ROWS { 1 } else { (1..4).find(is_even).unwrap_or(4) };
    // Blocks short of one more split go unused then, but let a ragged batch divide its longest units.
    units * (splits - 1) + (units - 1).min(2 * filling)
}

fn size_launch(problem: &Attention, mut division: Division, machine: Machine) -> Plan {
    let units = problem.most_units(division.pass, division.requests, machine.rows);
    let slot_bytes = u64::from(division.slot_rows) * problem.state_row_bytes();
    let (spare, most_splits) = if division.forced_splits > 0 {
        (units * u64::from(division.forced_splits - 1), division.forced_splits)
    } else {
        let prefix = if division.pass == Pass::Suffix { problem.requests.shared_prefix } else { 0 };
        let keys =
            (problem.requests.capacity - prefix).min(problem.scoring.window + problem.requests.q_tokens - 1);
        let most_splits =
            if keys <= 2 * division.least_split_keys { 1 } else { keys / division.least_split_keys + 1 };
        let (each, shares) = if division.batch_invariant != 0 {
            (INVARIANT_SPARE_BLOCKS.into(), division.requests)
        } else if machine.latent {
            (mla::spare_blocks(units, machine.multiprocessors.into()), 1)
        } else {
            (spare_blocks(units, machine).min(MOST_SCRATCH_BYTES / (2 * slot_bytes)), 1)
        };
        division.spare_blocks = each as u32;
        (each * u64::from(shares), most_splits)
    };
    let spare = spare.min(units * u64::from(most_splits - 1));
    // Each split unit has at least one spare block.
    let slots = spare + spare.min(units);
    let partial_bytes = slots * slot_bytes;
    Plan { division, blocks: (units + spare) as u32, slots, partial_bytes }
}
