//! Allocating, copying and setting memory.

use std::ffi::c_void;
use std::sync::Arc;

use super::state::{chip, current_device, driver};
use super::stream::{LEGACY_STREAM, Work, submit};
use super::{Handle, Out, entry_points, non_null, put};
use crate::fault::{Result, ensure, fault};
use crate::memory::{AddressSpace, Allocation};

pub(super) fn check_range(global: &AddressSpace, address: u64, bytes: u64) -> Result<()> {
    if bytes == 0 || global.find(address, bytes).is_some() {
        return Ok(());
    }
    Err(fault!(InvalidValue, "{}", global.stray(address, bytes).message))
}

fn allocate(address: Out<u64>, bytes: usize, pinned: bool) -> Result<()> {
    let device = current_device()?;
    ensure!(bytes > 0 && address.is_some(), InvalidValue, "the size is zero or the result pointer null");
    driver().refuse_unsafe_call("allocating memory")?;
    let free = chip(device)?.memory_bytes.saturating_sub(driver().global.bytes_on(device));
    ensure!(pinned || bytes as u64 <= free, OutOfMemory, "{bytes} bytes are wanted and {free} free");
    let allocation = Allocation::new(bytes, (!pinned).then_some(device))?;
    put(address, allocation.start)?;
    Arc::make_mut(&mut driver().global).insert(Arc::new(allocation));
    Ok(())
}

fn free(address: u64, pinned: bool) -> Result<()> {
    current_device()?;
    let mut driver = driver();
    driver.refuse_unsafe_call("freeing memory")?;
    let known = driver
        .global
        .find(address, 0)
        .is_some_and(|found| found.start == address && found.device.is_none() == pinned);
    ensure!(known, InvalidValue, "{address:#x} is not the start of an allocation of this kind");
    let allocation = Arc::make_mut(&mut driver.global).remove(address);
    // Unmapping is slow, so it happens outside the lock.
    drop((driver, allocation));
    Ok(())
}

/// # Safety
/// Of `to` and `from`, whichever is not among `device_sides` is valid for `bytes`.
unsafe fn copy(to: u64, from: u64, bytes: usize, device_sides: &[u64]) -> Result<()> {
    let device = current_device()?;
    driver().refuse_legacy_stream(device)?;
    let global = driver().global.clone();
    device_sides.iter().try_for_each(|&side| check_range(&global, side, bytes as u64))?;
    if bytes > 0 {
        non_null(to.min(from) as *const u8)?;
        // SAFETY: the snapshot keeps the device's side mapped, and the caller vouches for the host's.
        unsafe { (from as *const u8).copy_to(to as *mut u8, bytes) };
    }
    Ok(())
}

entry_points! {
    fn cuMemAlloc_v2(address: Out<u64>, bytes: usize) {
        allocate(address, bytes, false)
    }

    fn cuMemFree_v2(address: u64) {
        free(address, false)
    }

    fn cuMemHostAlloc(address: Out<u64>, bytes: usize, _flags: u32) {
        allocate(address, bytes, true)
    }

    fn cuMemFreeHost(address: u64) {
        free(address, true)
    }

    fn cuMemHostGetDevicePointer_v2(address: Out<u64>, host: u64, _flags: u32) {
        current_device()?;
        let pinned = driver().global.find(host, 1).is_some_and(|found| found.device.is_none());
        ensure!(pinned, InvalidValue, "{host:#x} is not pinned host memory");
        put(address, host)
    }

    fn cuMemcpyHtoD_v2(to: u64, from: *const c_void, bytes: usize) {
        // SAFETY: the caller's host buffer holds `bytes`.
        unsafe { copy(to, from as u64, bytes, &[to]) }
    }

    fn cuMemcpyDtoH_v2(to: *mut c_void, from: u64, bytes: usize) {
        // SAFETY: the caller's host buffer holds `bytes`.
        unsafe { copy(to as u64, from, bytes, &[from]) }
    }

    fn cuMemcpyDtoD_v2(to: u64, from: u64, bytes: usize) {
        // SAFETY: there is no host side.
        unsafe { copy(to, from, bytes, &[to, from]) }
    }

    fn cuMemsetD8_v2(address: u64, value: u8, bytes: u64) {
        submit(LEGACY_STREAM, Work::Fill { address, value, bytes })
    }

    fn cuMemsetD8Async(address: u64, value: u8, bytes: u64, stream: Handle) {
        submit(stream, Work::Fill { address, value, bytes })
    }
}
