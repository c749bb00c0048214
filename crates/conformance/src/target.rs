//! What the suite runs on.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use warpcell::cuda::{Gpu, Pack, Runtime};
use warpcell::{Error, Result};

/// Few multiprocessors give each block several tiles even in a small case.
const FEW_MULTIPROCESSORS: u32 = 8;
const SIMULATED_DEVICES: u32 = 2;
/// How the simulator is told to have as many multiprocessors as the real chip.
const WHOLE_CHIP: u32 = 0;

const SIMULATOR: &str = "share/warpcell/check/libwarpcell_sim.so";
const PTX_PACKS: &str = "share/warpcell/check/ptx";
const PROBE_PACKS: &str = "share/warpcell/check/probes";

/// The CPU, a GPU, or the simulator with one pack.
pub struct Target {
    gpu: Option<&'static Gpu>,
    cell: Option<PathBuf>,
    seed: u64,
    whole_chip: OnceLock<Result<&'static Gpu>>,
}

/// The PTX packs of a cell, by SM.
pub fn simulated_packs(cell: &Path) -> Result<BTreeMap<u32, PathBuf>> {
    let folder = cell.join(PTX_PACKS);
    let missing = |reason: String| {
        Error::Unavailable(format!(
            "the simulator needs the PTX packs of a CUDA cell in {}: {reason}",
            folder.display()
        ))
    };
    let mut packs = BTreeMap::new();
    for entry in folder.read_dir().map_err(|error| missing(error.to_string()))? {
        let path = entry.map_err(|error| missing(error.to_string()))?.path();
        if path.extension().is_some_and(|extension| extension == "pack") {
            packs.insert(Pack::read(&path).map_err(|error| missing(error.to_string()))?.sm, path);
        }
    }
    if packs.is_empty() { Err(missing("there are none".into())) } else { Ok(packs) }
}

impl Target {
    fn new(gpu: Option<&'static Gpu>, cell: Option<PathBuf>, seed: u64) -> Self {
        Self { gpu, cell, seed, whole_chip: OnceLock::new() }
    }

    /// The CPU, at each SIMD level that it has.
    pub fn cpu() -> Self {
        Self::new(None, None, 0)
    }

    /// One of the machine's own GPUs. A simulator that stands in for the driver is refused.
    pub fn cuda(ordinal: u32) -> Result<Self> {
        let runtime = Runtime::system()?;
        if runtime.is_simulator() {
            let driver = runtime.driver_path().display();
            return Err(Error::Unavailable(format!(
                "the driver {driver} is the simulator: use --device sim for that"
            )));
        }
        let gpu = runtime.gpu(ordinal)?;
        gpu.pack()?;
        Ok(Self::new(Some(gpu), warpcell::cuda::cell(), 0))
    }

    /// A cell's simulator, running that cell's pack for `sm`. `seed` orders its blocks and warps.
    pub fn simulator(cell: &Path, sm: u32, seed: u64) -> Result<Self> {
        let gpu = simulate(cell, &cell.join(PTX_PACKS), sm, FEW_MULTIPROCESSORS, seed)?;
        Ok(Self::new(Some(gpu), Some(cell.to_owned()), seed))
    }

    /// The GPU, real or simulated.
    pub fn gpu(&self) -> Option<&'static Gpu> {
        self.gpu
    }

    /// Whether it is the simulator.
    pub fn is_simulator(&self) -> bool {
        self.gpu.is_some_and(|gpu| gpu.runtime().is_simulator())
    }

    /// The GPU, with as many multiprocessors as the real chip even if it is simulated.
    pub(crate) fn whole_chip(&self) -> Result<Option<&'static Gpu>> {
        match (self.gpu, &self.cell) {
            (Some(gpu), Some(cell)) if self.is_simulator() => {
                let start =
                    || simulate(cell, &cell.join(PTX_PACKS), gpu.properties().sm, WHOLE_CHIP, self.seed);
                self.whole_chip.get_or_init(start).clone().map(Some)
            }
            _ => Ok(self.gpu),
        }
    }

    /// The same GPU with the pack of instruction probes, then the simulator with their PTX. `None` if the packs
    /// in use are not part of a cell's tree that has a simulator.
    pub(crate) fn probes(&self, seed: u64) -> Result<Option<[&'static Gpu; 2]>> {
        let cell = self.cell.as_ref().filter(|cell| cell.join(SIMULATOR).is_file());
        let (Some(gpu), Some(cell)) = (self.gpu, cell) else { return Ok(None) };
        let (cubins, ptx) = (cell.join(PROBE_PACKS), cell.join(PROBE_PACKS).join("ptx"));
        let ordinal = if let warpcell::Device::Cuda(ordinal) = gpu.device() { ordinal } else { 0 };
        let real = gpu.runtime().with_packs(&cubins).gpu(ordinal)?;
        Ok(Some([real, simulate(cell, &ptx, real.pack()?.sm, FEW_MULTIPROCESSORS, seed)?]))
    }
}

fn simulate(cell: &Path, packs: &Path, sm: u32, multiprocessors: u32, seed: u64) -> Result<&'static Gpu> {
    let runtime =
        Runtime::simulator(&cell.join(SIMULATOR), packs, sm, multiprocessors, SIMULATED_DEVICES, seed)?;
    let gpu = runtime.gpu(0)?;
    let (chip, pack) = (gpu.properties().sm, gpu.pack()?);
    if !runtime.is_simulator() || [chip, pack.sm] != [sm; 2] {
        let reason = format!("asked to simulate SM {sm}, but got {gpu:?} of SM {chip} with {}", pack.name());
        return Err(Error::Unavailable(reason));
    }
    Ok(gpu)
}
