//! Times a call that is made once for each copy of its data.

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::Result;
use fastrand::Rng;
use warpcell::cuda::{Gpu, OwnedStream};
use warpcell::{DType, Executor, check_faults};
use warpcell_conformance::Reader;

use super::memory::Memory;

/// The copies together are at least this large, so that none is still in a cache when its turn comes again.
const ROTATION_BYTES: usize = 400 << 20;
const FEWEST_GPU_COPIES: usize = 4;
const MOST_COPIES: usize = 4096;
/// The read limit is the best of grids with this many blocks for each multiprocessor.
const READ_GRIDS: [u32; 3] = [1, 2, 4];
const READ_BLOCK_BYTES: usize = 1 << 20;

/// An ordinary kernel with nothing to do, which keeps a dependent launch from overlapping the call before it.
struct Separator {
    reader: Reader,
    memory: Memory,
}

pub struct Clock {
    stream: Option<OwnedStream>,
    separator: Option<Separator>,
    replays: usize,
}

impl Clock {
    pub fn new(gpu: Option<&'static Gpu>, isolated: bool, replays: usize) -> Result<Self> {
        let separator = |gpu| {
            anyhow::Ok(Separator {
                reader: Reader::new(gpu, 1)?,
                memory: Memory::repeating(Some(gpu), &[0], 1)?,
            })
        };
        let separator = gpu.filter(|_| isolated).map(separator).transpose()?;
        Ok(Self { stream: gpu.map(OwnedStream::new).transpose()?, separator, replays })
    }

    pub fn gpu(&self) -> Option<&'static Gpu> {
        self.stream.as_ref().map(|stream| stream.gpu())
    }

    pub fn executor(&self) -> Executor {
        self.stream.as_ref().map_or(Executor::Cpu, |stream| Executor::Cuda(stream.stream()))
    }

    /// Waits for queued calls, and returns any fault that they found.
    pub fn finish(&self) -> warpcell::Result<()> {
        self.stream
            .iter()
            .try_for_each(|stream| stream.synchronize().and_then(|()| check_faults(stream.gpu())))
    }

    /// How many copies of `bytes` to go round.
    pub fn copies(&self, bytes: usize) -> usize {
        match self.gpu() {
            Some(gpu) if gpu.runtime().is_simulator() => 2,
            Some(gpu) => (ROTATION_BYTES.max(3 * gpu.properties().l2_bytes) / bytes)
                .clamp(FEWEST_GPU_COPIES, MOST_COPIES),
            None => ROTATION_BYTES.div_ceil(bytes).min(MOST_COPIES),
        }
    }

    /// The median time of one call, in microseconds. The memory that `call` uses must outlive this.
    pub fn microseconds(&self, copies: usize, call: impl Fn(usize) -> warpcell::Result<()>) -> Result<f64> {
        let (Some(stream), Some(Separator { reader, memory })) = (&self.stream, &self.separator) else {
            return self.median(copies, call);
        };
        let separate = |_| reader.read(stream.stream(), memory.tensor(DType::U8, &[0], 0)?);
        let together = self.median(copies, |copy| separate(copy).and_then(|()| call(copy)))?;
        Ok(together - self.median(copies, separate)?)
    }

    fn median(&self, copies: usize, call: impl Fn(usize) -> warpcell::Result<()>) -> Result<f64> {
        let round = || (0..copies).try_for_each(&call);
        let mut times: Vec<Duration> = match &self.stream {
            Some(stream) => {
                let graph = stream.capture(round)?;
                // SAFETY: `call` borrows its memory until this returns, and each replay is waited for.
                let replay = || unsafe { stream.replay(&graph) };
                // The untimed replay keeps the GPU busy while the timed one is queued.
                (0..self.replays)
                    .map(|_| replay().and_then(|()| stream.time(replay)))
                    .collect::<Result<_, _>>()?
            }
            None => {
                round()?;
                let timed = |start: Instant| round().map(|()| start.elapsed());
                (0..self.replays).map(|_| timed(Instant::now())).collect::<Result<_, _>>()?
            }
        };
        self.finish()?;
        times.sort();
        Ok(times[times.len() / 2].as_secs_f64() * 1e6 / copies as f64)
    }

    /// The time of a call that only reads `bytes` that lie together.
    pub fn read_limit(&self, bytes: usize) -> Result<f64> {
        let (bytes, mut block) = (bytes.next_multiple_of(128), vec![0; READ_BLOCK_BYTES]);
        let copies = self.copies(bytes);
        Rng::with_seed(0).fill(&mut block);
        let memory = Memory::repeating(self.gpu(), &block, copies * bytes)?;
        if let Memory::Host(map, _) = &memory {
            return self.microseconds(copies, |copy| {
                black_box(warpcell::cpu::read_bytes(&map[copy * bytes..][..bytes]));
                Ok(())
            });
        }
        let mut best = f64::INFINITY;
        for (stream, blocks) in
            self.stream.iter().flat_map(|stream| READ_GRIDS.map(|blocks| (stream, blocks)))
        {
            let reader = Reader::new(stream.gpu(), blocks * stream.gpu().properties().multiprocessors)?;
            let read = |copy| reader.read(stream.stream(), memory.tensor(DType::U8, &[bytes], copy)?);
            best = best.min(self.microseconds(copies, read)?);
        }
        Ok(best)
    }
}
