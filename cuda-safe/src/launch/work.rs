//! Kernel launches and other libraries' calls, as work that declares what it reads and writes.

use std::ffi::c_void;
use std::{fmt, mem, ptr};

use bytemuck::{NoUninit, Pod};
use cuda_sys_lazy::Driver;
use smallvec::SmallVec;

use super::{Kernel, LaunchShape};
use crate::error::Result;
use crate::mem_ops::{Flag, FlagValue};
use crate::memory::{Readable, TrackedMemory, View, ViewMut, Writable};
use crate::raw::RawStream;
use crate::stream::StreamRef;
use crate::track::{Access, Operand, WorkKind};

/// Work that this crate cannot see into, with the memory that it uses.
///
/// The stream first waits for conflicting work, and the memory outlives the work even if its
/// owner is dropped or forgotten.
///
/// ```
/// # use cuda_safe::LaunchShape;
/// # fn main() -> cuda_safe::Result<()> {
/// # let rig = cuda_sim::Rig::new();
/// # let cuda = cuda_safe::Cuda::with_driver(rig.driver())?;
/// # let context = cuda.device(0)?.primary_context()?;
/// # let stream = context.create_stream()?;
/// # let ptx = include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/common/add.ptx"));
/// let add = context.load_ptx(ptx)?.kernel("add_u32")?;
/// let mut data = stream.alloc_zeroed::<u32>(256)?;
/// let work = stream.work().arg_mut(&mut data).value(256_u32).value(5_u32);
/// // SAFETY: the kernel takes (unsigned *data, unsigned count, unsigned amount).
/// unsafe { work.launch(&add, LaunchShape::linear(1, 256)) }?;
/// assert_eq!(stream.to_vec(&data)?, [5; 256]);
/// # Ok(()) }
/// ```
#[must_use = "nothing is queued until `launch` or `enqueue_with`"]
pub struct Work<'a> {
    stream: &'a StreamRef,
    operands: SmallVec<[Operand<'a>; 4]>,
    words: SmallVec<[u64; 32]>,
    /// The size of each kernel argument. Each takes whole `words`.
    sizes: SmallVec<[usize; 8]>,
    kind: WorkKind,
    /// Why the first unusable declaration is so. Declaring cannot fail, so queuing does.
    refusal: Result<()>,
}

impl StreamRef {
    /// Starts to describe a kernel launch, or work that another library queues here.
    pub fn work(&self) -> Work<'_> {
        Work {
            stream: self,
            operands: SmallVec::new(),
            words: SmallVec::new(),
            sizes: SmallVec::new(),
            kind: WorkKind::Unknown,
            refusal: Ok(()),
        }
    }
}

impl<'a> Work<'a> {
    /// Declares memory that the work reads.
    pub fn reads<T: Pod>(self, memory: &'a impl Readable<T>) -> Self {
        self.declare(memory.view(), Access::Read)
    }

    /// Declares memory that the work writes, and may read.
    pub fn writes<T: Pod>(self, memory: &'a mut impl Writable<T>) -> Self {
        self.declare(Readable::view(memory), Access::Write)
    }

    /// Declares memory that must stay alive, but whose ordering you see to, as with a flag.
    pub fn keeps_alive<T: Pod>(self, memory: &'a impl Readable<T>) -> Self {
        self.declare(memory.view(), Access::Hold)
    }

    /// Passes the address of memory that the kernel reads. The launch fails with
    /// [`WrongDevice`](crate::ErrorKind::WrongDevice) if its GPU cannot reach that memory.
    pub fn arg<T: Pod>(self, memory: &'a impl Readable<T>) -> Self {
        self.arg_view(memory.view())
    }

    /// Passes the address of memory that the kernel writes, and may read, as [`arg`](Self::arg) does.
    pub fn arg_mut<T: Pod>(self, memory: &'a mut impl Writable<T>) -> Self {
        self.arg_view_mut(memory.view_mut())
    }

    /// As [`arg`](Self::arg), for a view that needs no name, such as `buffer.slice(..n)?`.
    pub fn arg_view<T: Pod>(self, view: View<'a, T>) -> Self {
        self.address_of(view).declare(view, Access::Read)
    }

    /// As [`arg_mut`](Self::arg_mut), for a view that needs no name.
    pub fn arg_view_mut<T: Pod>(self, view: ViewMut<'a, T>) -> Self {
        let view = view.into_view();
        self.address_of(view).declare(view, Access::Write)
    }

    /// Passes the address of a flag, and keeps it alive. The kernel may wait on it or write it.
    pub fn arg_flag<T: FlagValue>(mut self, flag: &'a Flag<T>) -> Self {
        self.operands.push(Operand::hold(flag.usage()));
        self.kind = WorkKind::FlagKernel;
        let reached = flag.ensure_reachable_from(self.stream.context());
        self.require(reached).value(flag.address())
    }

    fn declare<T: Pod>(mut self, view: View<'a, T>, access: Access) -> Self {
        self.operands.push(view.operand(access));
        let known = self.stream.ensure_knows(view.allocation);
        self.require(known)
    }

    fn address_of<T: Pod>(self, view: View<'_, T>) -> Self {
        let reached = self.stream.ensure_kernels_reach(view.as_bytes());
        self.require(reached).value(view.address())
    }

    #[inline]
    fn require(mut self, check: Result<()>) -> Self {
        self.refusal = self.refusal.and(check);
        self
    }

    /// Passes a value.
    pub fn value<T: NoUninit>(mut self, value: T) -> Self {
        let (start, bytes) = (self.words.len(), bytemuck::bytes_of(&value));
        self.words
            .resize(start + bytes.len().div_ceil(size_of::<u64>()), 0);
        bytemuck::cast_slice_mut(&mut self.words[start..])[..bytes.len()].copy_from_slice(bytes);
        self.sizes.push(bytes.len());
        self
    }

    /// Launches `kernel` with the arguments passed so far (`cuLaunchKernel`). From CUDA 12.4, their
    /// number and sizes are checked against its parameters.
    ///
    /// # Safety
    ///
    /// The arguments must match the kernel's parameters. The kernel may touch only memory that was
    /// declared, in the way declared, or that you keep alive and free of races until it ends.
    #[doc(alias("cuLaunchKernel", "cuLaunchKernelEx"))]
    pub unsafe fn launch(mut self, kernel: &'a Kernel, shape: LaunchShape) -> Result<()> {
        self.stream
            .context()
            .ensure_owns("the kernel", kernel.context().raw())?;
        self.refusal?;
        kernel.ensure_takes(&self.sizes)?;
        kernel.allow_shared_bytes(shape.shared_bytes)?;
        self.operands.push(Operand::hold(kernel.usage()));
        let mut next = self.words.as_mut_ptr();
        let address = |size: &usize| {
            let after = next.wrapping_add(size.div_ceil(size_of::<u64>()));
            mem::replace(&mut next, after).cast()
        };
        let mut arguments: SmallVec<[*mut c_void; 8]> = self.sizes.iter().map(address).collect();
        let (function, arguments, extra) =
            (kernel.as_raw(), arguments.as_mut_ptr(), ptr::null_mut());
        let ([gx, gy, gz], [bx, by, bz], bytes) = (shape.grid, shape.block, shape.shared_bytes);
        // SAFETY: the caller vouches for the kernel; the driver copies the arguments now.
        let launch = |driver: Driver, stream| unsafe {
            if shape.has_attributes() {
                let launch = |it: &_| driver.cuLaunchKernelEx(it, function, arguments, extra);
                return shape.with_config(stream, launch);
            }
            driver.cuLaunchKernel(
                function, gx, gy, gz, bx, by, bz, bytes, stream, arguments, extra,
            )
        };
        let launch = || (self.stream.tracked.call_current(launch)).map_err(|it| shape.explain(it));
        self.stream
            .submit_tracked(&self.operands, self.kind, launch)
    }

    /// Lets `enqueue` put work on the stream, with the stream's context current. In a capture that
    /// work joins the graph, which keeps the declared memory.
    ///
    /// # Safety
    ///
    /// All use of the declared memory must be as declared, and be queued on this stream, or
    /// ordered between two points on it, before `enqueue` returns or unwinds.
    pub unsafe fn enqueue_with<R>(self, enqueue: impl FnOnce(RawStream) -> R) -> Result<R> {
        self.refusal?;
        let stream = self.stream;
        stream.submit_tracked(&self.operands, self.kind, || {
            stream.context().with_current(|| enqueue(stream.as_raw()))
        })
    }
}

impl TrackedMemory {
    /// Declares to `work` a read of all that it covers, or if `writes` a write.
    pub fn declare<'a>(&'a self, work: Work<'a>, writes: bool) -> Work<'a> {
        work.declare(self.whole(), Access::of(writes))
    }
}

impl fmt::Debug for Work<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Work")
            .field("stream", self.stream)
            .finish_non_exhaustive()
    }
}
