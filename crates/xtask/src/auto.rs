//! `auto`: the cell for this machine's GPUs and driver. Nothing else in a build looks at the machine.

use std::collections::BTreeSet;
use std::env;
use std::ffi::{c_int, c_uint};

use anyhow::{Context, Result, ensure};
use libloading::Library;

use crate::cell::{Cell, Request, THIS_PLATFORM};
use crate::matrix::{Matrix, listed};
use crate::process;

const ERROR_NO_DEVICE: c_int = 100;
const COMPUTE_CAPABILITY_MAJOR: c_int = 75;
const COMPUTE_CAPABILITY_MINOR: c_int = 76;

struct Machine {
    /// The newest CUDA that the driver knows, as in a cell's name.
    driver: u32,
    chips: BTreeSet<u32>,
}

pub fn cell(matrix: &Matrix) -> Result<Cell> {
    let (cell, reason) =
        match probe().context("cannot ask the NVIDIA driver for its GPUs; name a cell instead")? {
            None => (matrix.cell("cpu", THIS_PLATFORM)?, "there is no NVIDIA driver or GPU".into()),
            Some(machine) => {
                let Machine { driver, chips } = &machine;
                let found = format!(
                    "the GPU is SM {} and its driver has CUDA {}.{}",
                    listed(chips),
                    driver / 10,
                    driver % 10
                );
                let cell = choose(matrix, &machine, THIS_PLATFORM);
                (
                    cell.with_context(|| {
                        format!("no cell runs here: {found}. Update the driver, or build `cpu`")
                    })?,
                    found,
                )
            }
        };
    process::progress("Chose", format_args!("{}: {reason}", cell.name()));
    Ok(cell)
}

/// The newest toolkit that the driver knows, or else the oldest of its major, whose cubins it also loads.
fn choose(matrix: &Matrix, machine: &Machine, platform: &str) -> Option<Cell> {
    let mut toolkits: Vec<_> = matrix.cuda.iter().filter(|it| it.major() <= machine.driver / 10).collect();
    toolkits.sort_by_key(|it| (it.number() > machine.driver, it.number().abs_diff(machine.driver)));
    toolkits.into_iter().find_map(|toolkit| {
        let sms = machine.chips.iter().map(|&chip| toolkit.pack_for(chip)).collect::<Option<_>>()?;
        let (builder, platform, cuda) = (platform.into(), platform.into(), Some(toolkit.number()));
        matrix.resolve(&Request { builder, platform, cuda, nccl: None, sms, debug: false }).ok()
    })
}

fn probe() -> Result<Option<Machine>> {
    // SAFETY: loading the driver runs its initialisers, as in every CUDA program.
    let load = |path| unsafe { Library::new(&path) };
    let driver = match env::var_os("WARPCELL_DRIVER").filter(|path| !path.is_empty()) {
        Some(path) => Some(load(path).context("cannot load WARPCELL_DRIVER")?),
        None => {
            ["libcuda.so.1", "/run/opengl-driver/lib/libcuda.so.1"].iter().find_map(|it| load(it.into()).ok())
        }
    };
    // An initialised driver has threads of its own, so it is never unloaded.
    let Some(driver) = driver.map(|driver| Box::leak(Box::new(driver))) else { return Ok(None) };
    type Query = unsafe extern "C" fn(*mut c_int) -> c_int;
    type Attribute = unsafe extern "C" fn(*mut c_int, c_int, c_int) -> c_int;
    // SAFETY: these are the signatures in cuda.h, and each pointer is to a live integer.
    unsafe {
        let status = driver.get::<unsafe extern "C" fn(c_uint) -> c_int>("cuInit")?(0);
        if status == ERROR_NO_DEVICE {
            return Ok(None);
        }
        ensure!(status == 0, "cuInit returned {status}");
        let (get_version, get_count) =
            (driver.get::<Query>("cuDriverGetVersion")?, driver.get::<Query>("cuDeviceGetCount")?);
        let get_device = driver.get::<unsafe extern "C" fn(*mut c_int, c_int) -> c_int>("cuDeviceGet")?;
        let get_attribute = driver.get::<Attribute>("cuDeviceGetAttribute")?;
        let mut chips = BTreeSet::new();
        for ordinal in 0..ask(|out| get_count(out))? {
            let device = ask(|out| get_device(out, ordinal))?;
            let attribute = |which| ask(|out| get_attribute(out, which, device));
            chips.insert(
                (attribute(COMPUTE_CAPABILITY_MAJOR)? * 10 + attribute(COMPUTE_CAPABILITY_MINOR)?)
                    .try_into()?,
            );
        }
        let version = u32::try_from(ask(|out| get_version(out))?)?;
        let driver = version / 1000 * 10 + (version % 1000 / 10).min(9);
        Ok((!chips.is_empty()).then_some(Machine { driver, chips }))
    }
}

fn ask(query: impl FnOnce(&mut c_int) -> c_int) -> Result<c_int> {
    let mut answer = 0;
    let status = query(&mut answer);
    ensure!(status == 0, "the driver returned {status}");
    Ok(answer)
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    #[test]
    fn the_cell_suits_the_gpus_and_the_driver() {
        let matrix = Matrix::load(Path::new("../..")).unwrap();
        for (driver, chips, platform, expected) in [
            (124, &[90][..], "x86_64", Some("cuda124-sm90")),
            (125, &[86, 80], "x86_64", Some("cuda124-sm80-sm86")),
            (130, &[61], "x86_64", Some("cuda129-sm60")),
            (130, &[121], "aarch64", Some("cuda130-sm120")),
            (122, &[86], "aarch64", Some("cuda124-sm86")),
            (114, &[75], "x86_64", Some("cuda118-sm75")),
            (102, &[75], "x86_64", None),
            (124, &[52], "x86_64", None),
        ] {
            let cell = choose(&matrix, &Machine { driver, chips: chips.iter().copied().collect() }, platform);
            assert_eq!(cell.map(|cell| cell.name()).as_deref(), expected);
        }
    }
}
