//! The data of an attention call, apart from where it lies in memory, and the results that it should give.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use fastrand::Rng;
use warpcell::Device;

use crate::compare::Expected;
use crate::reference::{History, Precision, Rows, Scoring, attend, round_to, standard_slope};
use crate::spec::{Bias, Draw, Spec};

pub(crate) struct Request {
    /// The positions past the shared prefix that are visible. No others exist.
    pub own: Range<usize>,
    /// Its query tokens, among all of them.
    pub queries: Range<usize>,
    first_token: usize,
}

pub(crate) struct Scene {
    pub spec: Spec,
    pub requests: Vec<Request>,
    /// `[query tokens, heads, dim]`, before rotation.
    pub q: Vec<f32>,
    /// The fused step's keys and values, `[query tokens, kv_heads, dim]`, before rotation.
    pub new_kv: [Vec<f32>; 2],
    /// The cache after the call: the shared prefix, then each request's own tokens.
    pub rows: [Rows; 2],
    pub slopes: Vec<f32>,
    pub sinks: Vec<f32>,
    pub seed: u64,
    tokens: usize,
}

/// A generator for one part of a scene, which no other part disturbs.
fn stream_of(part: impl Hash) -> Rng {
    let mut hasher = DefaultHasher::new();
    part.hash(&mut hasher);
    Rng::with_seed(hasher.finish())
}

impl Scene {
    /// The first request of a given length has the same data in every batch.
    pub fn new(spec: &Spec, seed: u64) -> Self {
        let mut rng = stream_of(seed);
        let mut scene = Self {
            spec: spec.clone(),
            requests: Vec::new(),
            q: Vec::new(),
            new_kv: Default::default(),
            rows: spec.cache.dims.map(|dim| Rows::new(spec.cache.dtype, dim)),
            slopes: (0..spec.heads).map(|_| 0.1 * rng.f32() - 0.01).collect(),
            sinks: spec.sinks.map_or(Vec::new(), |draw| (0..spec.heads).map(|_| draw(&mut rng)).collect()),
            seed,
            tokens: 0,
        };
        for position in 0..spec.shared_prefix {
            scene.add_token(&mut rng, position, false);
        }
        let mut twins = BTreeMap::new();
        for (index, &length) in spec.lengths.iter().enumerate() {
            let ordinal = *twins.entry(length).and_modify(|count| *count += 1).or_insert(0);
            scene.add_request(&mut stream_of((seed, length, ordinal)), length, spec.query_tokens(index));
        }
        scene
    }

    fn add_request(&mut self, rng: &mut Rng, length: usize, q_tokens: usize) {
        let Spec { heads, window, shared_prefix, fused, draw_q, cache, .. } = self.spec;
        let first_query = self.requests.last().map_or(0, |request| request.queries.end);
        let first_visible = window.map_or(0, |window| (length + 1).saturating_sub(q_tokens + window));
        let own = first_visible.max(shared_prefix).min(length)..length;
        let queries = first_query..first_query + q_tokens;
        self.requests.push(Request { own: own.clone(), queries, first_token: self.tokens });
        for row in 0..q_tokens * heads {
            let head = self.draw(draw_q, rng, row / heads, cache.dims[0]);
            self.q.extend(head);
        }
        if fused {
            // Query tokens before position 0 store nothing.
            for (new, dim) in self.new_kv.iter_mut().zip(cache.dims) {
                new.resize(new.len() + q_tokens.saturating_sub(length) * cache.heads * dim, f32::NAN);
            }
        }
        for position in own {
            self.add_token(rng, position, fused && position + q_tokens >= length);
        }
    }

    fn add_token(&mut self, rng: &mut Rng, position: usize, is_new: bool) {
        let cache = self.spec.cache;
        for side in 0..cache.stored_sides() {
            for head in 0..cache.heads {
                let mut row = self.draw(self.spec.draw_kv[side], rng, position, cache.dims[side]);
                if is_new {
                    self.new_kv[side].extend(&row);
                    if let (0, Some(rope)) = (side, self.spec.rope) {
                        rope.apply(&mut row, position, self.spec.dtype);
                    }
                }
                self.rows[side].push(&row, cache.fp8_scale(side, head));
            }
        }
        self.tokens += 1;
    }

    fn draw(&self, draw: Draw, rng: &mut Rng, position: usize, dim: usize) -> Vec<f32> {
        let mut row = vec![0.0; dim];
        draw(rng, position, &mut row);
        round_to(self.spec.dtype, &mut row);
        row
    }

    /// The positions of a request that hold data.
    pub fn positions(&self, request: usize) -> impl Iterator<Item = usize> + use<> {
        let own = self.requests[request].own.clone();
        (0..self.spec.shared_prefix.min(own.end)).chain(own)
    }

    /// Where a token's head is in [`Self::rows`].
    pub fn row(&self, request: usize, position: usize, head: usize) -> usize {
        let Request { own, first_token, .. } = &self.requests[request];
        let token =
            if position < self.spec.shared_prefix { position } else { first_token + position - own.start };
        token * self.spec.cache.heads + head
    }

    /// The output and the log-sum-exp, in row-major order.
    pub fn expected(&self, device: Device) -> [Vec<Expected>; 2] {
        let Spec { heads, dtype, cache, rope, .. } = self.spec;
        let ([k_dim, v_dim], group) = (cache.dims, heads / cache.heads);
        let precision = Precision::of(device, dtype, cache.dtype);
        let mut lse = vec![Expected::ANYTHING; self.q.len() / k_dim];
        let mut out = vec![Expected::ANYTHING; lse.len() * v_dim];
        for (index, request) in self.requests.iter().enumerate() {
            for kv_head in 0..cache.heads {
                let history = self.history(index, kv_head);
                for token in request.queries.clone() {
                    let seen = (request.own.end + token + 1).saturating_sub(request.queries.end);
                    for head in kv_head * group..(kv_head + 1) * group {
                        let row = token * heads + head;
                        let mut q = self.q[row * k_dim..][..k_dim].to_vec();
                        if let (Some(rope), Some(position)) = (rope, seen.checked_sub(1)) {
                            rope.apply(&mut q, position, dtype);
                        }
                        let result = attend(&q, seen, &history, &self.scoring(head), precision);
                        out[row * v_dim..][..v_dim].copy_from_slice(&result.out);
                        lse[row] = result.lse;
                    }
                }
            }
        }
        [out, lse]
    }

    fn history(&self, request: usize, head: usize) -> History {
        let (cache, own) = (&self.spec.cache, &self.requests[request].own);
        let start = if own.start > self.spec.shared_prefix { own.start } else { 0 };
        let mut history = History { start, v_dim: cache.dims[1], ..History::default() };
        for position in start..own.end {
            let row = self.row(request, position, head);
            for (side, values) in [&mut history.keys, &mut history.values].into_iter().enumerate() {
                let rows = &self.rows[side.min(cache.stored_sides() - 1)];
                rows.dequantise(row, cache.dims[side], cache.fp8_scale(side, head), values);
            }
        }
        history
    }

    fn scoring(&self, head: usize) -> Scoring {
        let spec = &self.spec;
        Scoring {
            scale: spec.scale.map_or((spec.cache.dims[0] as f64).sqrt().recip(), f64::from),
            window: spec.window,
            soft_cap: spec.soft_cap.map(f64::from),
            slope: match spec.bias {
                Bias::None => 0.0,
                Bias::StandardAlibi => standard_slope(head, spec.heads),
                Bias::Slopes => self.slopes[head].into(),
            },
            sink: self.sinks.get(head).map(|&sink| sink.into()),
        }
    }
}
