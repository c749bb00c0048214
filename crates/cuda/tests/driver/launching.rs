//! Launches, buffers and fault flags.

use warpcell_core::{DType, Device, Result};
use warpcell_cuda::{Buffer, Launch, OwnedStream, Stream};
use warpcell_pack::Kind;

use crate::{INTERFACE, Machine, SHARED_BYTES, assert_refused};

/// The context, stream and count of attributes that the mock saw, and how many modules it had loaded.
fn launch(stream: &Stream, blocks: u32, dependent: bool) -> Result<[u32; 4]> {
    let kernel = stream.gpu().kernel("report", INTERFACE)?.unwrap();
    let mut seen = [0; 4];
    let shape = Launch { blocks, threads: 32, shared_bytes: SHARED_BYTES, dependent };
    // SAFETY: the mock writes four words at the address before it returns.
    unsafe { stream.launch(kernel, shape, &seen.as_mut_ptr()) }?;
    Ok(seen)
}

#[test]
fn a_launch_uses_its_own_context_and_stream_and_restores_the_thread() -> Result<()> {
    let machine = Machine::working();
    let runtime = machine.runtime();
    let stream = OwnedStream::new(runtime.gpu(1)?)?;
    // SAFETY: the mock has no initialisers, and this is its function's signature.
    let current = || unsafe {
        libloading::Library::new(machine.driver())
            .unwrap()
            .get::<extern "C" fn() -> usize>("mock_context")
            .unwrap()()
    };
    assert_eq!(launch(&stream, 1, false)?, [11, stream.handle() as u32, 0, 1]);
    assert_eq!(current(), 0);
    OwnedStream::new(runtime.gpu(0)?)?.capture(|| {
        assert_eq!((launch(&stream, 1, false)?[0], current()), (11, 10));
        Ok(())
    })?;
    Ok(())
}

#[test]
fn a_kernel_loads_once_at_its_first_launch_even_in_a_capture() -> Result<()> {
    let machine = Machine::working();
    let stream = OwnedStream::new(machine.gpu())?;
    let launched = || stream.gpu().kernels().unwrap().filter(|kernel| kernel.was_launched()).count();
    assert_eq!((launch(&stream, 0, false)?, launched()), ([0; 4], 0));
    stream.capture(|| launch(&stream, 1, false).map(drop))?;
    assert_eq!((launch(&stream, 1, false)?[3], launched()), (1, 1));
    Ok(())
}

#[test]
fn launches_are_dependent_only_where_a_graph_can_hold_them() -> Result<()> {
    for (sm, version, attributes) in [(90, 12030, 1), (90, 12020, 0), (89, 12040, 0)] {
        let machine = Machine::new(&[&format!("SM={sm}"), &format!("VERSION={version}")]);
        let machine = machine.with_pack((12, 1), &format!("sm_{sm}"), Kind::Cubin);
        assert_eq!(launch(&Stream::default_of(machine.gpu()), 1, true)?[2], attributes);
    }
    Ok(())
}

#[test]
fn code_that_the_driver_refuses_names_the_pack() {
    let machine = Machine::new(&["LOAD_STATUS=209"]).with_pack((12, 8), "sm_90a", Kind::Cubin);
    let result = launch(&Stream::default_of(machine.gpu()), 1, false);
    assert_refused(result, &["Mock GPU", "refuses cuda128-sm90", "cuda124-sm90"]);
}

#[test]
fn buffers_copy_inside_their_bounds_only() -> Result<()> {
    let gpu = Machine::new(&[]).runtime().gpu(1)?;
    let buffer = Buffer::new(gpu, 16)?;
    buffer.upload(4, &[5i32])?;
    buffer.copy_from(8, &Buffer::from_slice(gpu, &[-7i32])?)?;
    assert_refused(buffer.upload(12, &[1i32, 2]), &["offset"]);
    assert_refused(buffer.download(usize::MAX, &mut [0u8]), &["offset"]);
    assert_refused(buffer.tensor(DType::I32, &[5]), &["shape"]);
    assert_eq!(buffer.to_vec::<i32>()?, [0, 5, -7, 0]);
    assert_eq!(buffer.tensor(DType::I32, &[2, 2])?.device(), Device::Cuda(1));
    Ok(())
}

#[test]
fn faults_are_taken_once() -> Result<()> {
    let gpu = Machine::new(&[]).gpu();
    let words = gpu.fault_address()? as *mut u32;
    assert_eq!(gpu.take_faults(), 0);
    for code in [1, 7] {
        // SAFETY: the mock's device addresses are the host's, and there are eight words.
        unsafe { words.add(code).write(1) };
    }
    assert_eq!([gpu.take_faults(), gpu.take_faults()], [0b1000_0010, 0]);
    Ok(())
}
