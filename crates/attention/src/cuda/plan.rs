//! Chooses a kernel and sizes its launches from shapes alone. Lengths stay on the device, where
//! `kernels/schedule.cuh` divides the work within the bounds that are set here.

use warpcell_core::{Result, require};

use super::mla;
use crate::problem::{Attention, Format, Plane, Splitting};

/// As `kStateExtraFloats`.
const STATE_EXTRA_FLOATS: u64 = 4;
/// A launch takes fewer requests, and a shared prefix is read by each request, rather than need more scratch.
const MOST_SCRATCH_BYTES: u64 = 64 << 20;
/// Past this, one request's forced splits are refused.
const MOST_FORCED_BYTES: u64 = 1 << 30;
/// Past two decode blocks' rows, reading each tile once for a wide block wins.
const MOST_NARROW_ROWS: u64 = 32;
/// Longer pieces of the cache are read no faster.
const BUNDLE_BYTES: u32 = 256;
/// The kernel does less work on 8 rows than on more.
const BUNDLE_ROWS: u64 = 8;
/// Batch-invariant splitting cannot depend on the batch, so each request is given this many spare blocks.
const INVARIANT_SPARE_BLOCKS: u32 = 128;

pub(super) const PORTABLE: &str = "attention_portable";

pub(super) fn tune(name: &str, default: f32) -> f32 {
    std::env::var(name).ok().and_then(|v| v.parse().ok()).unwrap_or(default)
}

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

impl Attention {
    /// Query heads for each KV head.
    pub(super) fn group(&self) -> u32 {
        self.heads / self.cache.kv_heads
    }

    pub(super) fn query_tokens(&self) -> u32 {
        if self.is_ragged() { self.requests.q_tokens } else { self.requests.q_tokens * self.requests.batch }
    }

    fn is_ragged(&self) -> bool {
        self.requests.cu_q_lens != 0
    }

    /// Query rows that share a KV head in a pass; for ragged queries, the mean.
    pub(super) fn rows_sharing_keys(&self, pass: Pass) -> u64 {
        let requests = if pass == Pass::Prefix { 1 } else { self.requests.batch };
        u64::from(self.query_tokens() * self.group()).div_ceil(requests.into())
    }

    fn state_row_bytes(&self) -> u64 {
        4 * (u64::from(self.cache.sides[1].dim) + STATE_EXTRA_FLOATS)
    }

    pub(super) fn prefix_state_bytes(&self, parts: u32) -> u64 {
        u64::from(self.query_tokens() * self.heads) * u64::from(parts) * self.state_row_bytes()
    }

    /// Bytes of the cache for one token and head.
    fn key_bytes(&self) -> u32 {
        let [keys, values] = self.cache.sides.map(|side| side.dim);
        (keys + values * (1 - self.cache.v_in_k)) * self.cache.format.bits() / 8
    }

    /// Whether the cache can be copied in 16-byte pieces, and its scales in 8-byte ones.
    pub(super) fn has_aligned_cache(&self) -> bool {
        let aligned =
            |plane: Plane, bytes| (plane.base | plane.outer | plane.token | plane.head).is_multiple_of(bytes);
        let format = self.cache.format;
        self.cache.sides.iter().all(|side| {
            aligned(side.data, 16)
                && (side.dim * format.bits()).is_multiple_of(128)
                && (!format.is_integer() || aligned(side.scales, 8))
        })
    }

    /// Whether a pass over the shared prefix is right for this call, and worth its scratch memory.
    pub(super) fn shares_prefix(&self, splitting: Splitting) -> bool {
        self.requests.shared_prefix > 0
            && self.requests.batch > 1
            && self.scoring.window >= self.requests.capacity
            && !splitting.batch_invariant
            && self.prefix_state_bytes(1) <= MOST_SCRATCH_BYTES
    }

    /// At least the units in `requests` requests: KV heads times blocks of query rows.
    fn most_units(&self, pass: Pass, requests: u32, rows: u32) -> u64 {
        let blocks_for = |tokens: u32| u64::from((tokens * self.group()).div_ceil(rows));
        let (tokens, requests) = (self.requests.q_tokens, u64::from(requests));
        let row_blocks = match pass {
            Pass::Prefix => blocks_for(self.query_tokens()),
            _ if self.is_ragged() => {
                (blocks_for(tokens) + requests - 1).min(u64::from(tokens) * blocks_for(1))
            }
            _ => blocks_for(tokens) * requests,
        };
        row_blocks * u64::from(self.cache.kv_heads)
    }
}

/// The tensor-core kernel that suits a pass, if one does. A pack for a GPU before SM 80 will not have it.
pub(super) fn tensor_core_kernel(
    problem: &Attention,
    splitting: Splitting,
    pass: Pass,
) -> Option<&'static str> {
    macro_rules! by_size {
        ($family:literal) => {
            [concat!($family, "_d64"), concat!($family, "_d128"), concat!($family, "_d256")]
        };
    }
    if problem.format == Format::F32 || !problem.has_aligned_cache() {
        return None;
    }
    let wide = !splitting.batch_invariant && problem.rows_sharing_keys(pass) > MOST_NARROW_ROWS;
    let names = match (problem.cache.format, wide) {
        (Format::F32, _) => return None,
        (Format::F16, false) => by_size!("decode_f16"),
        (Format::F16, true) => by_size!("wide_f16"),
        (Format::Bf16, false) => by_size!("decode_bf16"),
        (Format::Bf16, true) => by_size!("wide_bf16"),
        (Format::Fp8, _) => by_size!("decode_fp8"),
        (Format::Int8, _) => by_size!("decode_int8"),
        (Format::Int4, _) => by_size!("decode_int4"),
    };
    let dim = problem.cache.sides[0].dim.max(problem.cache.sides[1].dim);
    names.get(dim.div_ceil(64).next_power_of_two().ilog2() as usize).copied()
}

/// Memory is slow at scattered pieces as short as one head's row, so a block reads several heads' rows together,
/// if it has query rows to spare and units stay plentiful.
fn bundle_shift(problem: &Attention, splitting: Splitting, pass: Pass, machine: Machine) -> u32 {
    if !machine.bundles || splitting.batch_invariant || pass == Pass::Prefix {
        return 0;
    }
    let row_bytes = problem.cache.sides[0].dim * problem.cache.format.bits() / 8;
    let (kv_heads, rows) = (problem.cache.kv_heads, problem.rows_sharing_keys(pass));
    let suits = |shift: &u32| {
        let units = u64::from(problem.requests.batch) * u64::from(kv_heads >> shift);
        kv_heads.is_multiple_of(1 << shift)
            && row_bytes << shift <= tune("BUNDLE_BYTES", BUNDLE_BYTES as f32) as u32
            && rows << shift <= BUNDLE_ROWS
            && 2 * units >= u64::from(machine.multiprocessors)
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
    let division = Division {
        pass,
        bundle_shift,
        requests: problem.requests.batch.min(machine.threads),
        forced_splits: splitting.forced.unwrap_or(0),
        batch_invariant: invariant.into(),
        least_split_keys: if invariant { 256 } else { tune("LEAST", 64.) as u32 >> bundle_shift },
        merge_ratio: if machine.latent { mla::merge_speed() } else { tune("MERGE", 1.) } * key_bytes as f32
            / state_bytes as f32,
        slot_rows: most_rows.min(machine.rows),
        early_blocks: (machine.multiprocessors as f32 * tune("EARLY_BLOCKS", 1.)) as u32,
        early_keys: (tune("EARLY_KB", if machine.latent { 128. } else { 48. }) as u32 * 1024) / key_bytes,
        handover_keys: (tune("HAND_KB", 64.) as u32 * 1024) / key_bytes,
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
    let parts = ((machine.filling_blocks() as f32 * tune("PREFIX", 1.)) as u32 / units)
        .min(useful)
        .clamp(1, affordable);
    // Its rows are found from the lengths, which must be settled first.
    let division =
        Division { requests: 1, forced_splits: parts, prefix_parts: parts, early_blocks: 0, ..division };
    Plan { division, blocks: units * parts, slots: 0, partial_bytes: 0 }
}

/// Units of equal length get `1 + spare / units` splits each.
fn spare_blocks(units: u64, filling: u64) -> u64 {
    if 2 * units <= filling {
        return filling - units;
    }
    // The fewest splits that keep the multiprocessors evenly loaded, as kernels bound by arithmetic need.
    let is_even = |splits: &u64| 100 * units * splits >= 85 * (units * splits).next_multiple_of(filling);
    let splits = (1..4).find(is_even).unwrap_or(4);
    // Blocks short of one more split go unused then, but let a ragged batch divide its longest units.
    units * (splits - 1) + (units - 1).min(2 * filling)
}

fn size_launch(problem: &Attention, mut division: Division, machine: Machine) -> Plan {
    let units = problem.most_units(division.pass, division.requests, machine.rows);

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
            (spare_blocks(units, machine.filling_blocks().into()), 1)
        };
        division.spare_blocks = each as u32;
        (each * u64::from(shares), most_splits)
    };
    let spare = spare.min(units * u64::from(most_splits - 1));
    // Each split unit has at least one spare block.
    let slots = spare + spare.min(units);
    let partial_bytes = slots * u64::from(division.slot_rows) * problem.state_row_bytes();
    Plan { division, blocks: (units + spare) as u32, slots, partial_bytes }
}
