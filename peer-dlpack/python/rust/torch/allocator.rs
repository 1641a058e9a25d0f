//! A pluggable allocator for PyTorch, whose memory named peers can reach.
//!
//! PyTorch finds the two C functions by name. It may call them at any time up to the end of the
//! process, so their state is static and they never touch Python.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::panic::catch_unwind;
use std::sync::{Arc, Mutex};
use std::{mem, ptr};

use cuda_safe::internal::lock;
use cuda_safe::{DeviceBuffer, Pool, Readable, Stream, log_at};
use pyo3::prelude::*;

use crate::runtime::interpreter::{self, interruptibly};
use crate::runtime::mover;

static HEAPS: Mutex<BTreeMap<usize, Arc<Heap>>> = Mutex::new(BTreeMap::new());

struct Heap {
    pool: Pool,
    stream: Stream,
    blocks: Mutex<BTreeMap<usize, DeviceBuffer<u8>>>,
    /// Held while peers are added, since a failure restores the earlier ones.
    sharing: Mutex<()>,
}

/// Makes the allocator serve `gpu`, and lets `peers` reach its memory besides those that do,
/// once their link is proved.
#[pyfunction]
pub fn torch_share_pool(py: Python<'_>, gpu: usize, peers: Vec<usize>) -> PyResult<()> {
    let (mover, context) = (mover::get()?, mover::context(py, gpu)?);
    interruptibly(py, move || {
        let mut heaps = lock(&HEAPS);
        let heap = match heaps.get(&gpu) {
            Some(heap) => Arc::clone(heap),
            None => Arc::new(Heap {
                pool: context.create_pool()?,
                stream: context.create_stream()?,
                blocks: Mutex::default(),
                sharing: Mutex::default(),
            }),
        };
        heaps.insert(gpu, Arc::clone(&heap));
        drop(heaps);
        let _alone = lock(&heap.sharing);
        mover.share_pool(&heap.pool, &peers)
    })
}

impl Heap {
    fn of(device: c_int) -> Option<Arc<Self>> {
        lock(&HEAPS).get(&usize::try_from(device).ok()?).cloned()
    }

    /// Like `cudaMalloc`, whose place it takes, the block is valid on every stream at once.
    fn allocate(&self, size: usize) -> cuda_safe::Result<usize> {
        let block = self.stream.alloc_from::<u8>(&self.pool, size)?;
        self.stream.synchronize()?;
        let address = block.view().address() as usize;
        lock(&self.blocks).insert(address, block);
        Ok(address)
    }

    /// Like `cudaFree`, it waits for the GPU first: PyTorch frees blocks that kernels still use.
    fn free(&self, address: usize) -> cuda_safe::Result<()> {
        self.stream.context().synchronize()?;
        drop(lock(&self.blocks).remove(&address));
        self.stream.synchronize()
    }
}

#[unsafe(no_mangle)]
extern "C" fn peer_dlpack_alloc(size: usize, device: c_int, _stream: *mut c_void) -> *mut c_void {
    let address = catch_unwind(|| {
        let allocated = Heap::of(device)?.allocate(size);
        allocated
            .inspect_err(|error| log_at!(Info, "the memory pool could not allocate: {error}"))
            .ok()
    });
    ptr::without_provenance_mut(address.unwrap_or_default().unwrap_or(0))
}

#[unsafe(no_mangle)]
extern "C" fn peer_dlpack_free(block: *mut c_void, _size: usize, device: c_int, _: *mut c_void) {
    // The driver may be gone, and the process's memory is about to be.
    if interpreter::is_exiting() {
        return;
    }
    let address = block.addr();
    mem::forget(catch_unwind(|| {
        if let Some(Err(error)) = Heap::of(device).map(|heap| heap.free(address)) {
            log_at!(Warn, "the memory pool could not free a block: {error}");
        }
    }));
}
