//! Configuration, devices and their primary contexts.

use std::ffi::c_char;

use super::state::{CONTEXTS, Settings, chip, current_device, driver, settings};
use super::{Handle, Out, entry_points, non_null, put};
use crate::chip::Chip;
use crate::fault::{Result, Status, ensure, fault};

const VERSION: i32 = 13040;
const MAX_DEVICES: u32 = 16;
const MAX_MULTIPROCESSORS: u32 = 4096;
/// Device 0's primary context. The others follow it.
const FIRST_CONTEXT: Handle = 0x100;

fn device_of(context: Handle) -> Result<u32> {
    let device = context.wrapping_sub(FIRST_CONTEXT);
    ensure!(device < settings()?.devices as usize, InvalidContext, "{context:#x} is not a context");
    Ok(device as u32)
}

fn context_of(device: u32) -> Handle {
    FIRST_CONTEXT + device as Handle
}

entry_points! {
    /// Chooses the GPU to pose as; 0 multiprocessors means the real chip's number. After `cuInit`, only
    /// `multiprocessors` and `seed` may change.
    fn warpcell_sim_configure(sm: u32, multiprocessors: u32, devices: u32, seed: u64) {
        let mut chip = Chip::of(sm).ok_or_else(|| fault!(InvalidValue, "sm: the simulator knows no SM {sm}"))?;
        ensure!((1..=MAX_DEVICES).contains(&devices), InvalidValue, "devices: must be 1 to {MAX_DEVICES}");
        ensure!(multiprocessors <= MAX_MULTIPROCESSORS, InvalidValue, "multiprocessors: at most {MAX_MULTIPROCESSORS}");
        if multiprocessors != 0 {
            chip.multiprocessors = multiprocessors;
        }
        let mut driver = driver();
        let same = driver.settings.is_some_and(|old| (old.chip.sm, old.devices) == (sm, devices));
        ensure!(same || !driver.initialised, IllegalState, "sm and devices cannot change after cuInit");
        driver.settings = Some(Settings { chip, devices, seed });
        Ok(())
    }

    fn cuInit(flags: u32) {
        ensure!(flags == 0, InvalidValue, "flags must be zero");
        let mut driver = driver();
        ensure!(driver.settings.is_some(), NoDevice, "warpcell_sim_configure has not been called");
        driver.initialised = true;
        Ok(())
    }

    fn cuDriverGetVersion(version: Out<i32>) {
        put(version, VERSION)
    }

    fn cuGetErrorName(code: u32, name: Out<*const c_char>) {
        let known = Status::name_of(code);
        put(name, known.map_or(std::ptr::null(), |name| name.as_ptr()))?;
        known.map(drop).ok_or_else(|| fault!(InvalidValue, "unknown status {code}"))
    }

    fn cuDeviceGetCount(count: Out<u32>) {
        put(count, settings()?.devices)
    }

    fn cuDeviceGet(device: Out<u32>, ordinal: u32) {
        chip(ordinal).and_then(|_| put(device, ordinal))
    }

    fn cuDeviceGetName(name: *mut c_char, length: i32, device: u32) {
        non_null(name)?;
        ensure!(length > 0, InvalidValue, "the buffer is empty");
        let mut text = format!("warpcell-sim {}", chip(device)?.model).into_bytes();
        text.truncate(length as usize - 1);
        text.push(0);
        // SAFETY: the caller's buffer holds `length` bytes, and the text is no longer.
        unsafe { text.as_ptr().copy_to(name.cast(), text.len()) };
        Ok(())
    }

    fn cuDeviceGetAttribute(value: Out<u32>, attribute: u32, device: u32) {
        let known = chip(device)?.attribute(attribute);
        put(value, known.ok_or_else(|| fault!(InvalidValue, "the simulator has no device attribute {attribute}"))?)
    }

    fn cuDeviceTotalMem_v2(bytes: Out<u64>, device: u32) {
        put(bytes, chip(device)?.memory_bytes)
    }

    fn cuDevicePrimaryCtxRetain(context: Out<Handle>, device: u32) {
        chip(device).and_then(|_| put(context, context_of(device)))
    }

    fn cuCtxGetCurrent(context: Out<Handle>) {
        settings().and_then(|_| put(context, current_device().map_or(0, context_of)))
    }

    fn cuCtxSetCurrent(context: Handle) {
        let device = (context != 0).then(|| device_of(context)).transpose()?;
        CONTEXTS.with_borrow_mut(|stack| {
            stack.pop();
            stack.extend(device);
        });
        Ok(())
    }

    fn cuCtxPushCurrent_v2(context: Handle) {
        device_of(context).map(|device| CONTEXTS.with_borrow_mut(|stack| stack.push(device)))
    }

    fn cuCtxPopCurrent_v2(context: Out<Handle>) {
        let device = current_device()?;
        CONTEXTS.with_borrow_mut(Vec::pop);
        context.map_or(Ok(()), |context| put(Some(context), context_of(device)))
    }

    fn cuCtxSynchronize() {
        let device = current_device()?;
        driver().refuse_captures(|stream, _| stream.device == device, "synchronising the context")
    }
}
