//! The sizes of a problem that choosing a kernel and planning depend on.

use super::plan::Pass;
use crate::problem::{Attention, Plane};

/// As `kStateExtraFloats`.
const STATE_EXTRA_FLOATS: u64 = 4;

impl Attention {
    /// Query heads for each KV head.
    pub(super) fn group(&self) -> u32 {
        self.heads / self.cache.kv_heads
    }

    pub(super) fn query_tokens(&self) -> u32 {
        if self.is_ragged() { self.requests.q_tokens } else { self.requests.q_tokens * self.requests.batch }
    }

    pub(super) fn is_ragged(&self) -> bool {
        self.requests.cu_q_lens != 0
    }

    /// Query rows that share a KV head in a pass; for ragged queries, the mean.
    pub(super) fn rows_sharing_keys(&self, pass: Pass) -> u64 {
        let requests = if pass == Pass::Prefix { 1 } else { self.requests.batch };
        u64::from(self.query_tokens() * self.group()).div_ceil(requests.into())
    }

    pub(super) fn state_row_bytes(&self) -> u64 {
        4 * (u64::from(self.cache.sides[1].dim) + STATE_EXTRA_FLOATS)
    }

    pub(super) fn prefix_state_bytes(&self, parts: u32) -> u64 {
        u64::from(self.query_tokens() * self.heads) * u64::from(parts) * self.state_row_bytes()
    }

    /// Bytes of the cache for one token and head.
    pub(super) fn key_bytes(&self) -> u32 {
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

    /// At least the units in `requests` requests: KV heads times blocks of query rows.
    pub(super) fn most_units(&self, pass: Pass, requests: u32, rows: u32) -> u64 {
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
