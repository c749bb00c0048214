//! Which pack a GPU runs, and what to tell the user when none fits.

use std::path::{Path, PathBuf};
use std::{fs, io};

use warpcell_core::{Error, Result};
use warpcell_pack::{EXTENSION, Kind, Pack};

use crate::Properties;
use crate::search::PACKS_IN_CELL;

/// The SMs that cells are built for.
const CELL_SMS: [u32; 9] = [60, 70, 75, 80, 86, 89, 90, 100, 120];

/// Machine code runs on its own SM, and on later minors of the same major.
fn binary_compatible(code_sm: u32, gpu_sm: u32) -> bool {
    code_sm / 10 == gpu_sm / 10 && code_sm <= gpu_sm
}

fn fits_chip(pack: &Pack, gpu: &Properties) -> bool {
    if pack.target.ends_with('a') { pack.sm == gpu.sm } else { binary_compatible(pack.sm, gpu.sm) }
}

/// The pack files at `place`, which is a cell's tree, a folder of packs, or one pack.
fn files(place: &Path) -> io::Result<Vec<PathBuf>> {
    if place.is_file() {
        return Ok(vec![place.to_owned()]);
    }
    let nested = place.join(PACKS_IN_CELL);
    let entries = fs::read_dir(if nested.is_dir() { &nested } else { place })?;
    let mut files = entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    let hidden = |file: &Path| file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
    files.retain(|file| file.extension().is_some_and(|extension| extension == EXTENSION) && !hidden(file));
    files.sort();
    Ok(files)
}

/// The pack of `kind` for the nearest SM, and then the newest CUDA, that the GPU and its driver can run.
pub(crate) fn choose(place: Option<&Path>, kind: Kind, gpu: &Properties) -> Result<Pack> {
    let Some(place) = place else {
        return Err(refusal(gpu, "no kernel packs were found; set WARPCELL_CELL to a built cell"));
    };
    let files = files(place).map_err(|error| refusal(gpu, &format!("{}: {error}", place.display())))?;
    let mut best: Option<Pack> = None;
    let mut unfit = Vec::new();
    for file in files {
        let pack = Pack::read(&file).map_err(|error| refusal(gpu, &error.to_string()))?;
        let fault = match pack.kind {
            Kind::Ptx if kind == Kind::Cubin => "is PTX, which only the simulator runs".into(),
            Kind::Cubin if kind == Kind::Ptx => "is machine code, which the simulator cannot run".into(),
            _ if !fits_chip(&pack, gpu) => format!("is for {}", pack.target),
            _ if pack.cuda.0 > gpu.driver.major => format!("needs a newer driver, for CUDA {}", pack.cuda.0),
            _ => {
                best = best.into_iter().chain([pack]).max_by_key(|pack| (pack.sm, pack.cuda));
                continue;
            }
        };
        unfit.push(format!("{} {fault}", pack.name()));
    }
    best.ok_or_else(|| {
        let found = if unfit.is_empty() { "there are no kernel packs".into() } else { unfit.join(", ") };
        refusal(gpu, &format!("in {}, {found}", place.display()))
    })
}

/// Says that there is no code for this GPU, and which cell has some.
pub(crate) fn refusal(gpu: &Properties, reason: &str) -> Error {
    let Properties { name, sm, driver, .. } = gpu;
    let advice = match CELL_SMS.iter().rfind(|&&cell_sm| binary_compatible(cell_sm, *sm)) {
        None => "No cell supports this GPU".into(),
        Some(sm) => {
            let cuda = match (sm, driver.major) {
                (100.., _) => 128,
                (_, 12..) => 124,
                _ => 118,
            };
            format!("The cell for this machine is cuda{cuda}-sm{sm}")
        }
    };
    Error::Unavailable(format!(
        "cannot run on {name} (SM {sm}, driver for CUDA {driver}): {reason}. {advice}."
    ))
}
