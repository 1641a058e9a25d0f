//! One side of a move. It is filled and read by the host or by one plain driver copy, and never by
//! the code under test.

mod managed;
mod raw;

use std::ptr;

use anyhow::Result;
use cuda_safe::sys::CUresult;
use cuda_safe::{Context, ErrorKind, GrowableBuffer, Pool, Stream};
use peer_dlpack::ffi::{self, DLDevice, DLTensor};
use peer_dlpack::{Element, Mover, Tensor};

use super::case::Place;
use super::kind::Kind;
use super::pattern::{Word, zeroed};
use managed::Managed;
pub use raw::Lack;

pub struct Memory {
    /// One axis over all the words, except during [`Memory::viewed`].
    tensor: Tensor,
    /// For memory on a GPU.
    stream: Option<Stream>,
}

impl Memory {
    /// `len` words at `place`. `other_gpu` has the move's other side: pinned memory comes from its
    /// context, and an open pool lets it in.
    pub fn new(mover: &Mover, place: Place, other_gpu: usize, len: usize) -> Result<Self> {
        let (tensor, stream) = match place {
            Place::Pageable => (Tensor::from_vec(zeroed(len)?), None),
            Place::Pinned => {
                let buffer = mover.context(other_gpu)?.alloc_pinned::<Word>(len)?;
                (Tensor::from_pinned(buffer)?, None)
            }
            Place::Gpu(gpu, kind) => {
                let stream = mover.context(gpu)?.create_stream()?;
                let tensor = on_gpu(&stream, kind, mover.context(other_gpu)?, len)?;
                // So that dropping it frees it at once, even if no move has waited for it.
                tensor.wait()?;
                (tensor, Some(stream))
            }
        };
        Ok(Self { tensor, stream })
    }

    pub fn address(&self) -> u64 {
        self.tensor.address()
    }

    /// Lends the memory as a matrix.
    pub fn viewed<R>(
        &mut self,
        shape: [usize; 2],
        strides: [usize; 2],
        work: impl FnOnce(&mut Tensor) -> Result<R>,
    ) -> Result<R> {
        let len = self.tensor.len();
        let strides = strides.map(usize::cast_signed);
        self.tensor.set_layout(&shape, &strides, 0)?;
        let result = work(&mut self.tensor);
        self.tensor.set_layout(&[len], &[1], 0)?;
        result
    }

    /// Overwrites the memory with as many `words`.
    pub fn write(&mut self, words: &[Word]) -> Result<()> {
        assert_eq!(words.len(), self.tensor.len());
        let Some(stream) = &self.stream else {
            self.tensor.as_mut_slice()?.copy_from_slice(words);
            return Ok(());
        };
        let host = words.as_ptr().expose_provenance() as u64;
        // SAFETY: the sizes are equal, every move has blocked, and the driver has finished with
        // pageable memory when the call returns.
        unsafe { stream.copy_raw(self.address(), host, size_of_val(words)) }?;
        Ok(stream.synchronize()?)
    }

    /// Copies the memory into as many `words`.
    pub fn read(&self, words: &mut [Word]) -> Result<()> {
        assert_eq!(words.len(), self.tensor.len());
        let Some(stream) = &self.stream else {
            words.copy_from_slice(self.tensor.as_slice()?);
            return Ok(());
        };
        let host = words.as_mut_ptr().expose_provenance() as u64;
        // SAFETY: as in `write`.
        unsafe { stream.copy_raw(host, self.address(), size_of_val(words)) }?;
        Ok(stream.synchronize()?)
    }
}

fn on_gpu(stream: &Stream, kind: Kind, peer: &Context, len: usize) -> Result<Tensor> {
    let (context, bytes) = (stream.context(), len * size_of::<Word>());
    let buffer = match kind {
        Kind::Plain => context.alloc_unpooled::<Word>(len)?,
        Kind::ClosedPool => stream.alloc_from(&pool(context, &[])?, len)?,
        Kind::OpenPool => stream.alloc_from(&pool(context, &[peer.device()])?, len)?,
        Kind::Managed => {
            let memory = Managed::new(context, bytes)?;
            // SAFETY: `memory` owns that many words.
            return unsafe {
                adopt(
                    context,
                    ffi::DEVICE_CUDA_MANAGED,
                    memory.address,
                    len,
                    memory,
                )
            };
        }
        Kind::Mapped => {
            let memory = mapped(context, len).map_err(unless_lacking)?;
            // SAFETY: `memory` owns that many words.
            return unsafe { adopt(context, ffi::DEVICE_CUDA, memory.address(), len, memory) };
        }
    };
    Ok(Tensor::from_device_buffer(buffer, stream)?)
}

/// A pool for one buffer, so that its grants end with that buffer and touch no other move.
fn pool(context: &Context, accessors: &[cuda_safe::Device]) -> Result<Pool> {
    let create = || -> cuda_safe::Result<Pool> {
        let pool = context.create_pool()?;
        pool.set_accessors(accessors)?;
        Ok(pool)
    };
    create().map_err(unless_lacking)
}

/// Several physical allocations side by side, so that a move crosses from one into the next.
fn mapped(context: &Context, len: usize) -> cuda_safe::Result<GrowableBuffer<Word>> {
    const PIECES: usize = 4;
    let mut buffer = context.alloc_growable(len)?;
    (1..=PIECES).try_for_each(|piece| buffer.grow(len * piece / PIECES))?;
    Ok(buffer)
}

fn unless_lacking(error: cuda_safe::Error) -> anyhow::Error {
    let is_refused = error.status() == Some(CUresult::CUDA_ERROR_NOT_PERMITTED);
    if is_refused
        || matches!(
            error.kind(),
            ErrorKind::Unsupported | ErrorKind::PeerUnreachable
        )
    {
        return Lack::Support(error.to_string()).into();
    }
    error.into()
}

/// A tensor of one axis over memory of `context` that cuda-safe did not allocate.
///
/// # Safety
///
/// `owner` must keep `len` writable words at `address` alive, and nothing else may use them.
unsafe fn adopt(
    context: &Context,
    device_type: i32,
    address: u64,
    len: usize,
    owner: impl Send + 'static,
) -> Result<Tensor> {
    let mut len = i64::try_from(len)?;
    let tensor = DLTensor {
        data: ptr::with_exposed_provenance_mut(address as usize),
        device: DLDevice {
            device_type,
            device_id: context.device().ordinal().try_into()?,
        },
        ndim: 1,
        dtype: Word::DTYPE.into(),
        shape: &mut len,
        strides: ptr::null_mut(),
        byte_offset: 0,
    };
    // SAFETY: the caller's promise, and the shape points to one value.
    Ok(unsafe { Tensor::from_raw_parts(&tensor, 0, owner) }?)
}
