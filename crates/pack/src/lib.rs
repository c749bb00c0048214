//! A kernel pack: every kernel compiled by one CUDA version for one SM, in one file.
//!
//! | Bytes | Content |
//! |---|---|
//! | 8 | `WARPPACK` |
//! | 4 | [`FORMAT_VERSION`] |
//! | 4 | CRC-32 of everything after the header |
//! | 8 | Length of the index |
//! | | The index, as JSON |
//! | | Each kernel's code, in the index's order |
//!
//! Integers are little-endian.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use serde::{Deserialize, Serialize};

/// The version of the file format that this crate reads and writes.
pub const FORMAT_VERSION: u32 = 1;
/// The extension of a pack's file name.
pub const EXTENSION: &str = "pack";
/// The largest pack that is read. Real ones are a few megabytes.
pub const MAX_BYTES: u64 = 1 << 30;

const MAGIC: &[u8; 8] = b"WARPPACK";

/// The form of a pack's code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// Machine code, for a GPU.
    Cubin,
    /// PTX text with a closing NUL, for the simulator.
    Ptx,
}

/// One kernel.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// The name of its entry point.
    pub name: String,
    /// The macros that it was compiled with.
    pub defines: BTreeMap<String, i64>,
    /// [`interface_hash`] of the `interface.h` that it was compiled against.
    pub interface: u64,
    /// An image that `cuModuleLoadData` takes as it is.
    #[serde(skip)]
    pub code: Vec<u8>,
}

/// Every kernel compiled by one CUDA version for one SM.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pack {
    /// The compiler's CUDA version, as major and minor.
    pub cuda: (u32, u32),
    /// The SM, such as 90.
    pub sm: u32,
    /// The compiler's target, such as `sm_90a`.
    pub target: String,
    /// The form of the code.
    pub kind: Kind,
    /// The kernels, whose names differ.
    pub kernels: Vec<Entry>,
}

#[derive(Serialize, Deserialize)]
struct Index<P> {
    pack: P,
    code_bytes: Vec<usize>,
}

impl Pack {
    /// The pack's name, such as `cuda124-sm90`.
    pub fn name(&self) -> String {
        format!("cuda{}{}-sm{}", self.cuda.0, self.cuda.1, self.sm)
    }

    /// The kernel with this entry point.
    pub fn kernel(&self, name: &str) -> Option<&Entry> {
        self.kernels.iter().find(|entry| entry.name == name)
    }

    /// Reads a pack file. The error names the file and the cause.
    pub fn read(path: &Path) -> io::Result<Self> {
        let read = || {
            let file = File::open(path)?;
            let length = file.metadata()?.len();
            if length > MAX_BYTES {
                return Err(invalid(format!("larger than a kernel pack may be ({MAX_BYTES} bytes)")));
            }
            let mut bytes = Vec::with_capacity(length as usize);
            file.take(length).read_to_end(&mut bytes)?;
            Self::from_bytes(&bytes)
        };
        read().map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", path.display())))
    }

    /// Parses a pack. A foreign, truncated or altered one gives [`io::ErrorKind::InvalidData`].
    pub fn from_bytes(bytes: &[u8]) -> io::Result<Self> {
        let mut rest = bytes.strip_prefix(MAGIC).ok_or_else(|| invalid("not a warpcell kernel pack"))?;
        let version = u32::from_le_bytes(take_array(&mut rest)?);
        if version != FORMAT_VERSION {
            return Err(invalid(format!(
                "the pack has format {version} and this warpcell reads format {FORMAT_VERSION}: take both from one cell"
            )));
        }
        let checksum = u32::from_le_bytes(take_array(&mut rest)?);
        let index_bytes = u64::from_le_bytes(take_array(&mut rest)?);
        if crc32fast::hash(rest) != checksum {
            return Err(invalid("the pack is truncated or damaged: its checksum does not match"));
        }
        let index = take(&mut rest, usize::try_from(index_bytes).unwrap_or(usize::MAX))?;
        let Index { mut pack, code_bytes } = serde_json::from_slice::<Index<Self>>(index)
            .map_err(|error| invalid(format!("the pack's index is damaged: {error}")))?;
        if code_bytes.len() != pack.kernels.len() {
            return Err(invalid("the pack's index does not match its code"));
        }
        for (entry, length) in pack.kernels.iter_mut().zip(code_bytes) {
            entry.code = take(&mut rest, length)?.to_vec();
        }
        if !rest.is_empty() {
            return Err(invalid("the pack's index does not match its code"));
        }
        pack.check_entries()?;
        Ok(pack)
    }

    /// The pack as a file's content. Equal packs give equal bytes.
    pub fn to_bytes(&self) -> Vec<u8> {
        let code_bytes = self.kernels.iter().map(|entry| entry.code.len()).collect();
        let mut body =
            serde_json::to_vec(&Index { pack: self, code_bytes }).expect("an index has only string keys");
        let index_bytes = body.len() as u64;
        for entry in &self.kernels {
            body.extend_from_slice(&entry.code);
        }
        let checksum = crc32fast::hash(&body);
        [
            &MAGIC[..],
            &FORMAT_VERSION.to_le_bytes(),
            &checksum.to_le_bytes(),
            &index_bytes.to_le_bytes(),
            &body,
        ]
        .concat()
    }

    /// The driver takes an image with no length, so one of the wrong form must never reach it.
    fn check_entries(&self) -> io::Result<()> {
        let mut names = BTreeSet::new();
        for Entry { name, code, .. } in &self.kernels {
            if name.contains('\0') || !names.insert(name) {
                return Err(invalid(format!("the pack has an invalid or repeated kernel name, {name:?}")));
            }
            let well_formed = match self.kind {
                Kind::Cubin => code.starts_with(b"\x7fELF"),
                Kind::Ptx => code.ends_with(b"\0"),
            };
            if !well_formed {
                return Err(invalid(format!("the code of kernel {name:?} is not {:?}", self.kind)));
            }
        }
        Ok(())
    }
}

/// The FNV-1a hash of a kernel interface header, by which host code and packs are matched.
///
/// Carriage returns are skipped, so that a checkout with CRLF line ends gives the same hash.
pub const fn interface_hash(bytes: &[u8]) -> u64 {
    let mut hash = 0xcbf2_9ce4_8422_2325_u64;
    let mut at = 0;
    while at < bytes.len() {
        if bytes[at] != b'\r' {
            hash = (hash ^ bytes[at] as u64).wrapping_mul(0x0100_0000_01b3);
        }
        at += 1;
    }
    hash
}

fn invalid(cause: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause.into())
}

fn take<'a>(rest: &mut &'a [u8], length: usize) -> io::Result<&'a [u8]> {
    rest.split_off(..length).ok_or_else(|| invalid("the pack is truncated"))
}

fn take_array<const N: usize>(rest: &mut &[u8]) -> io::Result<[u8; N]> {
    Ok(take(rest, N)?.try_into().expect("`take` gives the length asked for"))
}
