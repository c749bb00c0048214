//! Loading modules and launching their kernels.

use std::ffi::{CStr, c_char, c_void};
use std::sync::Arc;

use super::state::{chip, current_device, driver};
use super::stream::{Work, submit};
use super::{Handle, Out, entry_points, non_null, put};
use crate::chip::{DEFAULT_SHARED_BYTES, MAX_BLOCK, MAX_GRID, MAX_THREADS};
use crate::fault::{Result, ensure, fault};
use crate::machine::{Launch, Program};
use crate::ptx::Module;

const MAX_DYNAMIC_SHARED_SIZE_BYTES: u32 = 8;
const PREFERRED_SHARED_MEMORY_CARVEOUT: u32 = 9;
const LAUNCH_ATTRIBUTE_IGNORE: u32 = 0;
const PROGRAMMATIC_STREAM_SERIALIZATION: u32 = 6;

pub(super) struct LoadedModule {
    functions: Vec<Handle>,
    /// The addresses of its variables.
    data: Vec<u64>,
}

#[derive(Clone)]
pub(super) struct Function {
    program: Arc<Program>,
    device: u32,
    max_dynamic_shared_bytes: u32,
}

/// `CUlaunchAttribute`.
#[repr(C)]
pub struct LaunchAttribute {
    /// A `CUlaunchAttributeID`.
    pub id: u32,
    /// A union, by `id`.
    pub value: [u64; 8],
}

/// `CUlaunchConfig`.
#[repr(C)]
pub struct LaunchConfig {
    /// In blocks.
    pub grid: [u32; 3],
    /// In threads.
    pub block: [u32; 3],
    /// Dynamic shared memory.
    pub shared_bytes: u32,
    /// Null for the legacy stream.
    pub stream: Handle,
    /// May be null if there are none.
    pub attributes: *const LaunchAttribute,
    /// The length of `attributes`.
    pub attribute_count: u32,
}

fn check_launch(function: &Function, config: &LaunchConfig) -> Result<()> {
    let (program, LaunchConfig { grid, block, shared_bytes, .. }) = (&function.program, config);
    let name = &program.name;
    ensure!(
        function.device == current_device()?,
        InvalidHandle,
        "{name} was loaded in another device's context"
    );
    let within = |size: &[u32; 3], limit: [u32; 3]| {
        size.iter().zip(limit).all(|(size, limit)| (1..=limit).contains(size))
    };
    ensure!(within(grid, MAX_GRID), InvalidValue, "{name}: a grid of {grid:?} is empty or too large");
    let limit = program.max_threads.unwrap_or(MAX_THREADS).min(MAX_THREADS);
    let fits = within(block, MAX_BLOCK) && block.iter().product::<u32>() <= limit;
    ensure!(fits, InvalidValue, "{name}: a block of {block:?} is empty or has over {limit} threads");
    let required = program.required_block.unwrap_or(*block);
    ensure!(required == *block, InvalidValue, "{name} needs a block of {required:?}, not {block:?}");
    let limit = function.max_dynamic_shared_bytes;
    ensure!(
        *shared_bytes <= limit,
        InvalidValue,
        "{name} may use {limit} bytes of dynamic shared memory, not {shared_bytes}"
    );
    Ok(())
}

/// # Safety
/// `config` points to as many attributes as it says.
unsafe fn is_dependent(config: &LaunchConfig) -> Result<bool> {
    let mut dependent = false;
    for index in 0..config.attribute_count as usize {
        non_null(config.attributes)?;
        // SAFETY: the index is below the count.
        let attribute = unsafe { &*config.attributes.add(index) };
        match attribute.id {
            LAUNCH_ATTRIBUTE_IGNORE => {}
            PROGRAMMATIC_STREAM_SERIALIZATION if chip(0)?.sm >= 90 => {
                dependent = attribute.value[0] as u32 != 0
            }
            id => return Err(fault!(NotSupported, "this device does not take launch attribute {id}")),
        }
    }
    Ok(dependent)
}

/// # Safety
/// `arguments` holds a pointer to each of the kernel's parameters, and `config` to its attributes.
unsafe fn launch(
    config: &LaunchConfig,
    function: Handle,
    arguments: *const *const u8,
    extra: *const c_void,
) -> Result<()> {
    ensure!(extra.is_null(), NotSupported, "the simulator takes parameters only by kernelParams");
    let function = driver().functions.get(function)?.clone();
    check_launch(&function, config)?;
    // SAFETY: the caller vouches for the attributes.
    let dependent = unsafe { is_dependent(config) }?;
    let mut parameters = Vec::new();
    for (index, range) in function.program.parameters.iter().enumerate() {
        non_null(arguments)?;
        // SAFETY: the caller gives a pointer for each parameter.
        let argument = unsafe { *arguments.add(index) };
        non_null(argument)?;
        parameters.resize(range.start, 0);
        // SAFETY: it points to as many bytes as the kernel declares.
        parameters.extend_from_slice(unsafe { std::slice::from_raw_parts(argument, range.len()) });
    }
    let Function { program, device, .. } = function;
    let launch = Launch {
        program,
        grid: config.grid,
        block: config.block,
        dynamic_shared_bytes: config.shared_bytes,
        parameters,
        device,
        dependent,
    };
    submit(config.stream, Work::Launch(Arc::new(launch)))
}

entry_points! {
    /// The image is PTX text with a NUL after it.
    fn cuModuleLoadData(module: Out<Handle>, image: *const c_char) {
        let device = current_device()?;
        non_null(image)?;
        // SAFETY: text ends with a NUL, and a cubin has one in its header.
        let text = unsafe { CStr::from_ptr(image) }.to_str().ok().filter(|text| !text.starts_with("\x7fELF"));
        let text = text.ok_or_else(|| fault!(InvalidImage, "the simulator loads PTX text, not cubins"))?;
        let Module { kernels, data } = Module::load(text, chip(device)?.sm, device)?;
        let mut driver = driver();
        let mut loaded = LoadedModule { functions: Vec::new(), data: data.iter().map(|data| data.start).collect() };
        for program in kernels {
            let max_dynamic_shared_bytes = DEFAULT_SHARED_BYTES.saturating_sub(program.static_shared_bytes);
            loaded.functions.push(driver.functions.add(Function { program, device, max_dynamic_shared_bytes }));
        }
        data.into_iter().for_each(|allocation| Arc::make_mut(&mut driver.global).insert(allocation));
        put(module, driver.modules.add(loaded))
    }

    fn cuModuleUnload(module: Handle) {
        let mut driver = driver();
        let LoadedModule { functions, data } = driver.modules.remove(module)?;
        data.into_iter().for_each(|address| _ = Arc::make_mut(&mut driver.global).remove(address));
        functions.into_iter().try_for_each(|function| driver.functions.remove(function).map(drop))
    }

    fn cuModuleGetFunction(function: Out<Handle>, module: Handle, name: *const c_char) {
        non_null(name)?;
        // SAFETY: the name ends with a NUL.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        let mut driver = driver();
        let mut functions = driver.modules.get(module)?.functions.clone().into_iter();
        let found = functions.find(|&handle| driver.functions.get(handle).is_ok_and(|found| found.program.name == name));
        put(function, found.ok_or_else(|| fault!(NotFound, "the module has no kernel {name}"))?)
    }

    fn cuFuncSetAttribute(function: Handle, attribute: u32, value: i32) {
        let per_block = chip(0)?.shared_per_block;
        let mut driver = driver();
        let function = driver.functions.get(function)?;
        match attribute {
            MAX_DYNAMIC_SHARED_SIZE_BYTES => {
                let (name, limit) = (&function.program.name, per_block.saturating_sub(function.program.static_shared_bytes));
                ensure!(value as u32 <= limit, InvalidValue, "{name} can have {limit} bytes of dynamic shared memory, not {value}");
                function.max_dynamic_shared_bytes = value as u32;
            }
            PREFERRED_SHARED_MEMORY_CARVEOUT => {
                ensure!((-1..=100).contains(&value), InvalidValue, "a carve-out of {value} is not a percentage");
            }
            _ => return Err(fault!(InvalidValue, "the simulator has no function attribute {attribute}")),
        }
        Ok(())
    }

    fn cuLaunchKernel(
        function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        shared_bytes: u32, stream: Handle, arguments: *const *const u8, extra: *const c_void,
    ) {
        let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
        let config = LaunchConfig { grid, block, shared_bytes, stream, attributes: std::ptr::null(), attribute_count: 0 };
        // SAFETY: the caller's contract is the same.
        unsafe { launch(&config, function, arguments, extra) }
    }

    fn cuLaunchKernelEx(config: Option<&LaunchConfig>, function: Handle, arguments: *const *const u8, extra: *const c_void) {
        let config = config.ok_or_else(|| fault!(InvalidValue, "the configuration is null"))?;
        // SAFETY: the caller's contract is the same.
        unsafe { launch(config, function, arguments, extra) }
    }
}
