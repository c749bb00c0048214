//! Global memory. A device address is the host address of the same byte.

use std::sync::Arc;

use crate::fault::{Fault, Result, ensure, fault};

/// Unused address space after each allocation, so that a stray access lands in no other.
const GAP: usize = 16 << 20;
/// A larger allocation gets garbage only at its ends, so that a sparse one stays cheap.
const FILLED_WHOLE: usize = 16 << 20;
const FILLED_END: usize = 1 << 20;
/// NaN as f32, f16, bf16 and (in part) fp8, and huge as an index.
const GARBAGE: u32 = 0x7fd5_7fe3;
/// All that the driver promises. Allocations get no more, so that code which assumes more fails.
const ALIGNMENT: usize = 256;

pub struct Allocation {
    pub start: u64,
    pub bytes: u64,
    /// None for pinned host memory, which every device can reach.
    pub device: Option<u32>,
    /// A module's variable, such as a table of constants.
    pub in_module: bool,
}

impl Allocation {
    pub fn new(bytes: usize, device: Option<u32>) -> Result<Self> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let length = bytes.saturating_add(GAP);
        // SAFETY: a new anonymous mapping at an address of the kernel's choosing aliases nothing.
        let mapping = unsafe { libc::mmap(std::ptr::null_mut(), length, access, flags, -1, 0) };
        ensure!(mapping != libc::MAP_FAILED, OutOfMemory, "the host cannot map {bytes} bytes");
        // SAFETY: the range is the mapping. Huge pages would make each touch of it cost 2 MB of zeroing.
        unsafe { libc::madvise(mapping, length, libc::MADV_NOHUGEPAGE) };
        let start = mapping as usize + ALIGNMENT;
        // SAFETY: the words lie in the mapping, are aligned and zeroed, and nothing else knows of them yet.
        let words = unsafe { std::slice::from_raw_parts_mut(start as *mut u32, bytes.div_ceil(4)) };
        if bytes <= FILLED_WHOLE {
            words.fill(GARBAGE);
        } else {
            words[..FILLED_END / 4].fill(GARBAGE);
            words[(bytes - FILLED_END) / 4..].fill(GARBAGE);
        }
        Ok(Self { start: start as u64, bytes: bytes as u64, device, in_module: false })
    }

    fn holds(&self, address: u64, bytes: u64) -> bool {
        let offset = address.wrapping_sub(self.start);
        offset <= self.bytes && bytes <= self.bytes - offset
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: this is the mapping made in `new`; a running launch would still hold a reference.
        unsafe { libc::munmap((self.start as usize - ALIGNMENT) as *mut _, self.bytes as usize + GAP) };
    }
}

/// Every live allocation, by address. A launch works on a snapshot, so it takes no lock.
#[derive(Clone, Default)]
pub struct AddressSpace {
    allocations: Vec<(u64, Arc<Allocation>)>,
}

impl AddressSpace {
    fn rank(&self, address: u64) -> usize {
        self.allocations.partition_point(|(start, _)| *start <= address)
    }

    pub fn insert(&mut self, allocation: Arc<Allocation>) {
        self.allocations.insert(self.rank(allocation.start), (allocation.start, allocation));
    }

    pub fn remove(&mut self, start: u64) -> Option<Arc<Allocation>> {
        let index = self.allocations.binary_search_by_key(&start, |entry| entry.0).ok()?;
        Some(self.allocations.remove(index).1)
    }

    pub fn bytes_on(&self, device: u32) -> u64 {
        self.allocations.iter().filter(|(_, a)| a.device == Some(device)).map(|(_, a)| a.bytes).sum()
    }

    /// The allocation that holds the whole range.
    #[inline]
    pub fn find(&self, address: u64, bytes: u64) -> Option<&Allocation> {
        let (_, allocation) = self.allocations.get(self.rank(address).wrapping_sub(1))?;
        allocation.holds(address, bytes).then_some(&**allocation)
    }

    #[inline]
    pub fn reaches(&self, device: u32, address: u64, bytes: u64) -> bool {
        self.find(address, bytes).is_some_and(|found| found.device.is_none_or(|owner| owner == device))
    }

    /// Says why a range cannot be reached.
    #[cold]
    pub fn stray(&self, address: u64, bytes: u64) -> Fault {
        let rank = self.rank(address);
        let neighbours = self.allocations.iter().take(rank + 1).skip(rank.saturating_sub(1));
        let distance = |a: &Allocation| a.start.abs_diff(address).min((a.start + a.bytes).abs_diff(address));
        let nearest = neighbours.map(|(_, a)| a).min_by_key(|a| distance(a));
        let place = match (self.find(address, bytes).and_then(|a| a.device), nearest) {
            (Some(owner), _) => format!("in the memory of device {owner}, which is not this one"),
            (_, Some(a)) if distance(a) < GAP as u64 => {
                format!(
                    "at offset {} of an allocation of {} bytes",
                    address.wrapping_sub(a.start) as i64,
                    a.bytes
                )
            }
            _ => format!("at {address:#x}, which is near no allocation"),
        };
        fault!(IllegalAddress, "out-of-bounds global access of {bytes} bytes {place}")
    }
}
