//! One attention call, from its arguments in memory to its checked results.

use std::collections::BTreeMap;

use fastrand::Rng;
use warpcell::{
    Alibi, AttentionOptions, DType, Executor, KvCache, NewKv, Result, Rope, Sequences, Tensor,
    decode_attention,
};

use super::{Array, Role, Stage, StagedCache};
use crate::compare::{Expected, compare, compare_bits};
use crate::scene::Scene;
use crate::spec::{Bias, Layout, Queries, Spacing, Spec};
use crate::{Context, Outcome, Stop};

/// Tokens of poison that a dense row ends with, and that a packed cache starts and ends with.
const SPARE_TOKENS: usize = 3;

/// The arguments of `decode_attention`, for a case to change.
pub(crate) struct Arguments<'a> {
    pub q: Tensor<'a>,
    pub cache: KvCache<'a>,
    pub sequences: Sequences<'a>,
    pub options: AttentionOptions<'a>,
    pub out: Tensor<'a>,
}

impl Arguments<'_> {
    pub fn run(&self, on: Executor) -> Result<()> {
        decode_attention(on, self.q, &self.cache, self.sequences, &self.options, self.out)
    }
}

#[derive(Clone)]
pub(crate) struct Results {
    pub out: Vec<f64>,
    /// Empty if it was not asked for.
    pub lse: Vec<f64>,
}

impl Results {
    pub fn same_bits(&self, what: &str, other: &Self) -> Outcome {
        compare_bits(&format!("{what}: out"), &self.out, &other.out)?;
        compare_bits(&format!("{what}: lse"), &self.lse, &other.lse)
    }
}

pub(crate) struct Call {
    pub scene: Scene,
    pub stage: Stage,
    pub cache: StagedCache,
    pub q: Array,
    pub out: Array,
    pub lse: Array,
    /// Cumulative when the cache is packed.
    pub lengths: Array,
    pub page_table: Array,
    pub query_starts: Array,
    new_kv: Vec<Array>,
    slopes: Array,
    sinks: Array,
    cos_sin: Array,
    /// The page behind each entry of the table that is in use.
    pages: BTreeMap<[usize; 2], usize>,
}

/// The table entries that cover visible tokens, numbered in order. Requests share a prefix's whole pages.
fn number_pages(scene: &Scene) -> (BTreeMap<[usize; 2], usize>, usize) {
    let (page_size, mut numbers, mut count) = (scene.spec.cache.page_size, BTreeMap::new(), 0);
    for request in 0..scene.requests.len() {
        let mut entries: Vec<_> = scene.positions(request).map(|position| position / page_size).collect();
        entries.dedup();
        for entry in entries {
            let shared =
                numbers.get(&[0, entry]).filter(|_| entry < scene.spec.shared_prefix / page_size).copied();
            numbers.insert([request, entry], shared.unwrap_or(count));
            count += usize::from(shared.is_none());
        }
    }
    (numbers, count)
}

impl Call {
    /// Draws a spec's data and puts it on the device.
    pub fn new(context: &Context, spec: &Spec) -> Result<Self, Stop> {
        Self::seeded(context, spec, context.seed)
    }

    pub fn seeded(context: &Context, spec: &Spec, seed: u64) -> Result<Self, Stop> {
        let (scene, mut stage) = (Scene::new(spec, seed), Stage::new(context.gpu()));
        let Spec { dtype, heads, cache, spacing, .. } = *spec;
        let (batch, longest) = (spec.lengths.len(), spec.lengths.iter().copied().max().unwrap_or(0));
        let table = [batch, if cache.layout.has_pages() { longest.div_ceil(cache.page_size) } else { 0 }];
        let geometry = match cache.layout {
            // The first page stays poison, and so does one more.
            Layout::Paged | Layout::Pointers => {
                [cache.first_page + number_pages(&scene).1 + 2, cache.page_size]
            }
            Layout::Dense => [batch, longest + SPARE_TOKENS],
            Layout::Packed => [1, spec.lengths.iter().sum::<usize>() + 2 * SPARE_TOKENS],
        };
        let cache_role = if spec.fused { Role::Output } else { Role::Input };
        let staged_cache = StagedCache::new(&mut stage, cache, cache_role, geometry, table)?;
        let mut rows = |name, role, dtype, row: &[usize]| {
            stage.array(name, role, dtype, &[&spec.query_axes(), row].concat(), spacing)
        };
        let q = rows("q", Role::Input, dtype, &[heads, cache.dims[0]])?;
        let out = rows("out", Role::Output, dtype, &[heads, cache.dims[1]])?;
        let lse = rows("lse", Role::Output, DType::F32, &[heads])?;
        let new_sides = 0..if spec.fused { cache.stored_sides() } else { 0 };
        let new_kv = new_sides
            .map(|side| rows(["k", "v"][side], Role::Input, dtype, &[cache.heads, cache.dims[side]]));
        let new_kv = new_kv.collect::<Result<_, _>>()?;
        let mut input = |name, dtype, shape: &[usize]| stage.array(name, Role::Input, dtype, shape, spacing);
        let mut call = Self {
            lengths: input("seq_lens", DType::I32, &[batch + usize::from(cache.layout == Layout::Packed)])?,
            page_table: input("page_table", DType::I32, &table)?,
            query_starts: input("cu_q_lens", DType::I32, &[batch + 1])?,
            slopes: input("alibi", DType::F32, &[heads])?,
            sinks: input("sinks", DType::F32, &[heads])?,
            cos_sin: input("cos_sin", DType::F32, &spec.rope.map_or([0; 2], |rope| [longest, rope.columns]))?,
            scene,
            stage,
            cache: staged_cache,
            q,
            out,
            lse,
            new_kv,
            pages: BTreeMap::new(),
        };
        call.reset()?;
        Ok(call)
    }

    /// Puts other data in the same memory. It must have the same shapes, and no longer requests.
    pub fn reload(&mut self, spec: &Spec, seed: u64) -> Result<()> {
        self.scene = Scene::new(spec, seed);
        self.reset()
    }

    /// Returns the device's memory to what it holds before the call.
    pub fn reset(&mut self) -> Result<()> {
        self.stage.clear();
        self.cache.reset();
        self.write_requests();
        let scene = &self.scene;
        self.q.set_all(&scene.q);
        self.new_kv.iter().zip(&scene.new_kv).for_each(|(array, values)| array.set_all(values));
        self.slopes.set_all(&scene.slopes);
        self.sinks.set_all(&scene.sinks);
        for (index, request) in scene.requests.iter().enumerate() {
            self.query_starts.set(&[index + 1], request.queries.end as f64);
            for position in request.own.end.saturating_sub(request.queries.len())..request.own.end {
                if let Some(rope) = scene.spec.rope {
                    self.cos_sin.at(&[position]).set_all(&rope.cos_sin(position));
                }
            }
        }
        self.query_starts.set(&[0], 0.0);
        self.store_tokens(false);
        self.stage.upload()
    }

    fn write_requests(&mut self) {
        let Spec { cache, table_padding, lengths, .. } = &self.scene.spec;
        let lengths: Vec<_> = match cache.layout {
            Layout::Packed => (0..=lengths.len()).map(|request| self.packed_start(request) as u32).collect(),
            _ => lengths.iter().map(|&length| length as u32).collect(),
        };
        self.lengths.set_all(&lengths);
        if !cache.layout.has_pages() {
            return;
        }
        let mut shuffled: Vec<_> = (cache.first_page + 1..self.cache.pages).collect();
        Rng::with_seed(self.scene.seed).shuffle(&mut shuffled);
        let padding = table_padding.unwrap_or(cache.first_page as i32);
        self.page_table.set_all(&vec![padding; self.page_table.shape.iter().product()]);
        self.pages = number_pages(&self.scene).0;
        for (entry, page) in &mut self.pages {
            *page = shuffled[*page];
            self.page_table.set(entry, *page as f64);
            self.cache.point(*entry, *page);
        }
    }

    fn packed_start(&self, request: usize) -> usize {
        let lead = if self.scene.spec.cache.spacing == Spacing::Tight { 0 } else { SPARE_TOKENS };
        lead + self.scene.spec.lengths[..request].iter().sum::<usize>()
    }

    /// The page and slot of a visible token.
    pub fn locate(&self, request: usize, position: usize) -> [usize; 2] {
        match self.scene.spec.cache.layout {
            Layout::Dense => [request, position],
            Layout::Packed => [0, self.packed_start(request) + position],
            Layout::Paged | Layout::Pointers => {
                [self.pages[&[request, position / self.cache.page_size]], position % self.cache.page_size]
            }
        }
    }

    /// Writes to the host image either the tokens that the call stores, or all the others.
    fn store_tokens(&self, new: bool) {
        let scene = &self.scene;
        for (index, request) in scene.requests.iter().enumerate() {
            let is_new =
                |position: usize| scene.spec.fused && position + request.queries.len() >= request.own.end;
            for position in scene.positions(index).filter(|&position| is_new(position) == new) {
                self.cache.store(self.locate(index, position), &scene.rows, scene.row(index, position, 0));
            }
        }
    }

    pub fn arguments(&self) -> Result<Arguments<'_>> {
        let (spec, lengths) = (&self.scene.spec, self.lengths.tensor());
        let sequences = match spec.cache.layout {
            Layout::Paged => Sequences::Paged { page_table: self.page_table.tensor(), seq_lens: lengths },
            Layout::Dense | Layout::Pointers => Sequences::Dense { seq_lens: lengths },
            Layout::Packed => Sequences::Packed { cu_seq_lens: lengths },
        };
        let cos_sin = self.cos_sin.tensor();
        let options = AttentionOptions {
            scale: spec.scale,
            window: spec.window,
            soft_cap: spec.soft_cap,
            alibi: match spec.bias {
                Bias::None => None,
                Bias::StandardAlibi => Some(Alibi::Standard),
                Bias::Slopes => Some(Alibi::Slopes(self.slopes.tensor())),
            },
            sinks: spec.sinks.map(|_| self.sinks.tensor()),
            lse: spec.lse.then(|| self.lse.tensor()),
            cu_q_lens: matches!(spec.queries, Queries::Ragged(_)).then(|| self.query_starts.tensor()),
            new_kv: self
                .new_kv
                .first()
                .map(|k| NewKv { k: k.tensor(), v: self.new_kv.get(1).map(Array::tensor) }),
            rope: spec.rope.map(|rope| Rope { cos_sin, interleaved: rope.interleaved, offset: rope.offset }),
            shared_prefix: spec.shared_prefix,
            batch_invariant: spec.batch_invariant,
            splits: spec.splits,
        };
        Ok(Arguments {
            q: self.q.tensor(),
            cache: self.cache.argument()?,
            sequences,
            options,
            out: self.out.tensor(),
        })
    }

    pub fn run(&self, on: Executor) -> Result<()> {
        self.arguments()?.run(on)
    }

    /// Compares the outputs with the reference, and every other byte with what it should be.
    pub fn check(&self) -> Result<Results, Stop> {
        self.check_except(None)
    }

    /// As [`Self::check`], but one request's outputs may hold anything.
    pub fn check_except(&self, request: Option<usize>) -> Result<Results, Stop> {
        let (spec, results) = (&self.scene.spec, self.fetch()?);
        let [mut out, mut lse] = self.scene.expected(self.q.tensor().device());
        let tokens = request.map_or(0..0, |request| self.scene.requests[request].queries.clone());
        for (expected, width) in [(&mut out, spec.heads * spec.cache.dims[1]), (&mut lse, spec.heads)] {
            expected[tokens.start * width..tokens.end * width].fill(Expected::ANYTHING);
        }
        compare("out", &self.out.shape, &results.out, &out)?;
        if spec.lse {
            compare("lse", &self.lse.shape, &results.lse, &lse)?;
        }
        self.store_tokens(true);
        self.stage.verify()?;
        Ok(results)
    }

    /// Poisons the outputs again, so that a repeat which writes nothing cannot pass.
    pub fn erase_outputs(&self) -> Result<()> {
        self.out.erase().and(self.lse.erase())
    }

    /// Reads the outputs, once the work that makes them has run.
    pub fn fetch(&self) -> Result<Results> {
        Ok(Results {
            out: self.out.fetch()?,
            lse: if self.scene.spec.lse { self.lse.fetch()? } else { Vec::new() },
        })
    }
}
