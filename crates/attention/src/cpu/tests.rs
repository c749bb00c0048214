//! What the conformance cases leave out on the CPU: other thread counts, and a million keys.

use warpcell_core::{Result, Tensor};

use crate::{AttentionOptions, Executor, KvCache, Sequences, decode_attention};

const PAGE: usize = 64;
const KV_HEADS: usize = 2;
const HEADS: usize = 6;
const DIM: usize = 32;

fn signed(rng: &mut fastrand::Rng, count: usize) -> Vec<f32> {
    (0..count).map(|_| 2.0 * rng.f32() - 1.0).collect()
}

/// One query token for each of `lengths`, whose requests all use `pages`.
fn attend(
    q: &[f32],
    k: &[f32],
    v: &[f32],
    pages: &[i32],
    lengths: &[i32],
    shared_prefix: usize,
) -> Result<Vec<f32>> {
    let (q_shape, cache_shape) =
        ([lengths.len(), HEADS, DIM], [k.len() / (PAGE * KV_HEADS * DIM), PAGE, KV_HEADS, DIM]);
    let cache = KvCache::new(Tensor::from_slice(k, &cache_shape)?, Tensor::from_slice(v, &cache_shape)?);
    let (table, mut out) = (pages.repeat(lengths.len()), vec![f32::NAN; q.len()]);
    let sequences = Sequences::Paged {
        page_table: Tensor::from_slice(&table, &[lengths.len(), pages.len()])?,
        seq_lens: Tensor::from_slice(lengths, &[lengths.len()])?,
    };
    let options = AttentionOptions { shared_prefix, ..AttentionOptions::default() };
    let (q, target) = (Tensor::from_slice(q, &q_shape)?, Tensor::from_mut_slice(&mut out, &q_shape)?);
    decode_attention(Executor::Cpu, q, &cache, sequences, &options, target)?;
    Ok(out)
}

#[test]
fn the_thread_count_changes_no_bits() -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(4);
    let (lengths, pages) = ([9000, 0, 701, 2500], (0..141).rev().collect::<Vec<_>>());
    let q = signed(&mut rng, lengths.len() * HEADS * DIM);
    let [k, v] = [(); 2].map(|()| signed(&mut rng, pages.len() * PAGE * KV_HEADS * DIM));
    for shared_prefix in [0, 700] {
        warpcell_cpu::set_threads(1)?;
        let alone = attend(&q, &k, &v, &pages, &lengths, shared_prefix)?;
        for threads in [64, 7, 2] {
            warpcell_cpu::set_threads(threads)?;
            assert!(attend(&q, &k, &v, &pages, &lengths, shared_prefix)? == alone, "{threads} threads");
        }
    }
    Ok(())
}

/// Equal terms round the same way every time, which is the worst case for a running sum.
#[test]
fn a_million_keys_lose_no_accuracy() -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(5);
    let q = signed(&mut rng, HEADS * DIM);
    let k = signed(&mut rng, PAGE * KV_HEADS * DIM);
    let v: Vec<_> = signed(&mut rng, k.len()).iter().map(|noise| 1.0 + noise / 8.0).collect();
    let out = attend(&q, &k, &v, &[0; (1 << 20) / PAGE], &[1 << 20], 0)?;
    // Every page is the same, so the answer is that of one page.
    for (head, (query, out)) in q.chunks(DIM).zip(out.chunks(DIM)).enumerate() {
        let starts = || (0..PAGE).map(|token| (token * KV_HEADS + head / (HEADS / KV_HEADS)) * DIM);
        let dot = |start: usize| {
            query.iter().zip(&k[start..]).map(|(&q, &k)| f64::from(q) * f64::from(k)).sum::<f64>()
        };
        let weight = |start| (dot(start) / (DIM as f64).sqrt()).exp();
        for (column, &got) in out.iter().enumerate() {
            let sum: f64 = starts().map(|start| weight(start) * f64::from(v[start + column])).sum();
            let exact = sum / starts().map(weight).sum::<f64>();
            assert!(
                (f64::from(got) - exact).abs() < 1e-5,
                "head {head}, column {column}: {got}, not {exact}"
            );
        }
    }
    Ok(())
}
