//! Checks the simulator itself: a small kernel for each family of instructions must give a real GPU's results.

use fastrand::Rng;
use warpcell::cuda::{Buffer, Gpu, Kernel, Launch, Stream};

use super::List;
use crate::{Context, Outcome, Stop, ensure};

pub(super) fn add(list: &mut List) {
    list.add("simulator/instructions-match-the-gpu", match_the_gpu).exclusive();
}

fn define(kernel: &Kernel, key: &str) -> Result<u32, Stop> {
    kernel
        .define(key)
        .map(|value| value as u32)
        .ok_or_else(|| Stop::Failed(format!("{kernel:?} has no {key}")))
}

fn run(gpu: &'static Gpu, kernel: &Kernel, seed: u64) -> Result<Vec<i32>, Stop> {
    let mut rng = Rng::with_seed(seed);
    let words: Vec<_> = (0..define(kernel, "INPUT_WORDS")?).map(|_| rng.i32(..)).collect();
    let (input, output) =
        (Buffer::from_slice(gpu, &words)?, Buffer::new(gpu, 4 * define(kernel, "OUTPUT_WORDS")? as usize)?);
    let launch = Launch {
        blocks: define(kernel, "BLOCKS")?,
        threads: define(kernel, "THREADS")?,
        shared_bytes: define(kernel, "SHARED_BYTES")?,
        dependent: false,
    };
    // SAFETY: a probe takes these two addresses, and touches only as many words as its defines say.
    unsafe { Stream::default_of(gpu).launch(kernel, launch, &[input.address(), output.address()]) }?;
    Ok(output.to_vec()?)
}

/// Describes the first disagreement in each of a probe's results. Each thread gives one word of every result.
fn disagreements(kernel: &Kernel, real: &[i32], simulated: &[i32]) -> Result<Vec<String>, Stop> {
    let (threads, bits) = (
        (define(kernel, "BLOCKS")? * define(kernel, "THREADS")?) as usize,
        define(kernel, "TOLERANCE_BITS")?,
    );
    let agree = |real: i32, simulated: i32| {
        let [real_value, value] = [real, simulated].map(|word| f32::from_bits(word as u32));
        let near = real_value.is_finite()
            && (value - real_value).abs() <= real_value.abs().max(1.0) / 2f32.powi(bits as i32);
        real == simulated || (bits > 0 && near)
    };
    let describe = |(result, (real, simulated)): (usize, (&[i32], &[i32]))| {
        let mut wrong = (0..real.len()).filter(|&thread| !agree(real[thread], simulated[thread]));
        let (thread, others) = (wrong.next()?, wrong.count());
        let (real, simulated) = (real[thread], simulated[thread]);
        Some(format!(
            "{kernel:?} result {result}, thread {thread} and {others} more: GPU {real:#010x}, simulator {simulated:#010x}"
        ))
    };
    let mut found: Vec<_> =
        real.chunks(threads).zip(simulated.chunks(threads)).enumerate().filter_map(describe).collect();
    found.extend(real.iter().all(|&word| word == 0).then(|| format!("{kernel:?} wrote only zeros")));
    Ok(found)
}

fn match_the_gpu(context: &Context) -> Outcome {
    if context.gpu().is_none() || context.target.is_simulator() {
        return Err(Stop::Skipped("needs a real GPU".into()));
    }
    let no_tree = || Stop::Skipped("needs a cell's tree with its simulator, not packs alone".into());
    let [real, simulated] = context.target.probes(context.seed)?.ok_or_else(no_tree)?;
    let names =
        |gpu: &'static Gpu| gpu.kernels().map(|kernels| kernels.map(Kernel::name).collect::<Vec<_>>());
    ensure(
        !names(real)?.is_empty() && names(real)? == names(simulated)?,
        "the probes are missing, or differ from their PTX",
    )?;
    let mut found = Vec::new();
    for (kernel, twin) in real.kernels()?.zip(simulated.kernels()?) {
        let compare =
            || disagreements(kernel, &run(real, kernel, context.seed)?, &run(simulated, twin, context.seed)?);
        found.extend(compare().unwrap_or_else(|stop| vec![format!("{kernel:?}: {stop}")]));
    }
    ensure(found.is_empty(), found.join("\n"))
}
