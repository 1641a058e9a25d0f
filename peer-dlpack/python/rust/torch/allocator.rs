//! A pluggable allocator for PyTorch, whose memory named peers, other processes and NCCL can reach.
//!
//! PyTorch finds the two C functions by name. It may call them at any time up to the end of the
//! process, so their state is static and they never touch Python.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::panic::catch_unwind;
use std::sync::{Arc, Mutex};
use std::{mem, ptr};

use cuda_safe::internal::lock;
use cuda_safe::{Context, Device, log_at};
use peer_dlpack::internal::{PoolBlock, prove_mapped_access};
use pyo3::prelude::*;

use crate::runtime::interpreter::{self, interruptibly};
use crate::runtime::{driver, mover};

static HEAPS: Mutex<BTreeMap<usize, Arc<Heap>>> = Mutex::new(BTreeMap::new());

struct Heap {
    context: Context,
    blocks: Mutex<Blocks>,
}

#[derive(Default)]
struct Blocks {
    by_address: BTreeMap<usize, PoolBlock>,
    peers: Vec<Device>,
}

/// Makes the allocator serve `gpu`, and lets `peers` reach its memory besides those that do,
/// once their link is proved.
#[pyfunction]
pub fn torch_share_pool(py: Python<'_>, gpu: usize, peers: Vec<usize>) -> PyResult<()> {
    let (mover, context) = (mover::get()?, mover::context(py, gpu)?);
    interruptibly(py, move || {
        // It fails on a GPU with no virtual memory.
        context.granularity()?;
        let peers = prove_mapped_access(mover, gpu, &peers)?;
        let create = || {
            let (context, blocks) = (context.clone(), Mutex::default());
            Arc::new(Heap { context, blocks })
        };
        let heap = Arc::clone(lock(&HEAPS).entry(gpu).or_insert_with(create));
        Ok(heap.add_peers(peers)?)
    })
}

impl Heap {
    fn of(device: c_int) -> Option<Arc<Self>> {
        lock(&HEAPS).get(&usize::try_from(device).ok()?).cloned()
    }

    /// Opens every block to `peers`, or none.
    fn add_peers(&self, mut peers: Vec<Device>) -> cuda_safe::Result<()> {
        let mut blocks = lock(&self.blocks);
        peers.retain(|peer| !blocks.peers.contains(peer));
        if peers.is_empty() {
            return Ok(());
        }
        peers.extend(&blocks.peers);
        let open = |block: &PoolBlock, peers| block.mapping.set_accessors(peers).map(drop);
        let all = || blocks.by_address.values();
        let opened = all().try_for_each(|block| open(block, &peers));
        opened.inspect_err(|_| all().for_each(|block| drop(open(block, &blocks.peers))))?;
        blocks.peers = peers;
        Ok(())
    }

    /// Like `cudaMalloc`, whose place it takes, the block is valid on every stream at once.
    fn allocate(&self, size: usize) -> peer_dlpack::Result<usize> {
        let (block, mut blocks) = (PoolBlock::new(&self.context, size)?, lock(&self.blocks));
        block.mapping.set_accessors(&blocks.peers)?;
        let address = block.mapping.address() as usize;
        blocks.by_address.insert(address, block);
        Ok(address)
    }

    /// Like `cudaFree`, it waits for the GPU first: PyTorch frees blocks that kernels still use.
    fn free(&self, address: usize) -> cuda_safe::Result<()> {
        self.context.synchronize()?;
        let peers = lock(&self.blocks).peers.clone();
        for peer in peers.into_iter().filter(|&peer| driver::is_in_use(peer)) {
            peer.primary_context()?.synchronize()?;
        }
        let block = lock(&self.blocks).by_address.remove(&address);
        drop(block);
        Ok(())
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
