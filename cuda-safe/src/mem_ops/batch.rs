//! A reusable list of memory operations.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use cuda_sys_lazy::sys::{
    CUstreamAtomicReductionDataType as DataType, CUstreamAtomicReductionOpType as ReductionType,
    CUstreamBatchMemOpParams as Operation, CUstreamBatchMemOpType as OperationType,
    CUstreamMemoryBarrier_flags as BarrierFlags,
};
use smallvec::SmallVec;

use super::flag::Word;
use super::operation::ensure_width;
use super::{BarrierScope, Flag, FlagValue, Reduction, Until};
use crate::context::Context;
use crate::error::{Error, Result};
use crate::stream::StreamRef;
use crate::track::{Access, Operand, WorkKind};

/// The most operations that the driver takes in one call.
const DRIVER_LIMIT: usize = 255;

/// Memory operations that run in order, any number of them, any number of times.
///
/// Each is checked against the context's capabilities when added; a refusal leaves the batch as it
/// was. A run of submissions on a stream of our own allocates nothing and records no event.
///
/// ```
/// # use cuda_safe::Until;
/// # fn main() -> cuda_safe::Result<()> {
/// # let rig = cuda_sim::Rig::new();
/// # let cuda = cuda_safe::Cuda::with_driver(rig.driver())?;
/// # let context = cuda.device(0)?.primary_context()?;
/// # let stream = context.create_stream()?;
/// let (ready, go) = (context.create_host_flag(0_u32)?, context.create_host_flag(0_u32)?);
/// let mut handshake = context.create_batch();
/// handshake.write(&ready, 1)?.wait(&go, Until::Equal(1))?;
/// stream.submit(&handshake)?;
/// go.store(1)?;
/// stream.synchronize()?;
/// assert_eq!(ready.load()?, 1);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Batch {
    operations: Vec<Operation>,
    /// Each flag once, by its address.
    flags: HashMap<u64, Arc<Word>>,
    has_wait: bool,
    context: Context,
}

impl Context {
    /// An empty batch for this context's streams.
    pub fn create_batch(&self) -> Batch {
        Batch {
            operations: Vec::new(),
            flags: HashMap::new(),
            has_wait: false,
            context: self.clone(),
        }
    }
}

impl Batch {
    /// The number of operations.
    pub fn len(&self) -> usize {
        self.operations.len()
    }

    /// Whether there are no operations.
    pub fn is_empty(&self) -> bool {
        self.operations.is_empty()
    }

    /// Removes every operation and keeps the storage.
    pub fn clear(&mut self) {
        self.operations.clear();
        self.flags.clear();
        self.has_wait = false;
    }

    /// Adds a write to `flag`, seen only after the stream's earlier writes.
    pub fn write<T: FlagValue>(&mut self, flag: &Flag<T>, value: T) -> Result<&mut Self> {
        // SAFETY: `with_flag` keeps the flag alive.
        self.with_flag(flag, |batch, address| unsafe {
            batch.write_raw(address, value)
        })
    }

    /// Adds a wait until `flag` meets the condition.
    pub fn wait<T: FlagValue>(&mut self, flag: &Flag<T>, until: Until<T>) -> Result<&mut Self> {
        // SAFETY: `with_flag` keeps the flag alive.
        self.with_flag(flag, |batch, address| unsafe {
            batch.wait_raw(address, until)
        })
    }

    /// Adds an atomic change to `flag`. It needs CUDA 13.1.
    pub fn reduce<T: FlagValue>(
        &mut self,
        flag: &Flag<T>,
        reduction: Reduction<T>,
    ) -> Result<&mut Self> {
        // SAFETY: `with_flag` keeps the flag alive.
        self.with_flag(flag, |batch, address| unsafe {
            batch.reduce_raw(address, reduction)
        })
    }

    /// Adds a flush, after which later work sees the remote writes that have reached the GPU.
    pub fn flush(&mut self) -> Result<&mut Self> {
        self.context
            .ensure_supports(self.context.capabilities().flush, "flushing remote writes")?;
        self.push(OperationType::CU_STREAM_MEM_OP_FLUSH_REMOTE_WRITES, |_| {})
    }

    /// Adds a memory barrier.
    pub fn barrier(&mut self, scope: BarrierScope) -> Result<&mut Self> {
        self.context
            .ensure_supports(self.context.capabilities().barrier, "memory barriers")?;
        let flags = match scope {
            BarrierScope::Device => BarrierFlags::CU_STREAM_MEMORY_BARRIER_TYPE_GPU,
            BarrierScope::System => BarrierFlags::CU_STREAM_MEMORY_BARRIER_TYPE_SYS,
        };
        self.push(OperationType::CU_STREAM_MEM_OP_BARRIER, |operation| {
            operation.memoryBarrier.flags = flags.0
        })
    }

    /// Adds a write to an address that another library owns.
    ///
    /// The driver takes no address in pooled or managed memory, and says so only at
    /// [`submit`](StreamRef::submit). [`StreamRef::alloc`] gives pooled memory;
    /// [`Context::alloc_unpooled`] does not.
    ///
    /// # Safety
    ///
    /// Whenever this batch or a clone runs, `address` must be a live `T` in device or pinned
    /// memory that the context can reach, and accessed by the host only atomically.
    pub unsafe fn write_raw<T: FlagValue>(&mut self, address: u64, value: T) -> Result<&mut Self> {
        self.ensure_word::<T>(address)?;
        let kind = if T::IS_WIDE {
            OperationType::CU_STREAM_MEM_OP_WRITE_VALUE_64
        } else {
            OperationType::CU_STREAM_MEM_OP_WRITE_VALUE_32
        };
        self.push(kind, |operation| {
            operation.writeValue.address = address;
            // CUDA platforms are little-endian, so this also sets the 32-bit value.
            operation.writeValue.anon1.value64 = value.into();
        })
    }

    /// Adds a wait on an address that another library owns, in neither pooled nor managed
    /// memory.
    ///
    /// # Safety
    ///
    /// As for [`write_raw`](Self::write_raw).
    pub unsafe fn wait_raw<T: FlagValue>(
        &mut self,
        address: u64,
        until: Until<T>,
    ) -> Result<&mut Self> {
        self.ensure_word::<T>(address)?;
        let (value, selector) = until.encode(&self.context)?;
        let kind = if T::IS_WIDE {
            OperationType::CU_STREAM_MEM_OP_WAIT_VALUE_64
        } else {
            OperationType::CU_STREAM_MEM_OP_WAIT_VALUE_32
        };
        self.has_wait = true;
        self.push(kind, |operation| {
            operation.waitValue.address = address;
            operation.waitValue.anon1.value64 = value;
            operation.waitValue.flags = selector;
        })
    }

    /// Adds an atomic change to an address that another library owns, in neither pooled nor managed
    /// memory.
    ///
    /// # Safety
    ///
    /// As for [`write_raw`](Self::write_raw).
    pub unsafe fn reduce_raw<T: FlagValue>(
        &mut self,
        address: u64,
        reduction: Reduction<T>,
    ) -> Result<&mut Self> {
        self.ensure_word::<T>(address)?;
        self.context.ensure_supports(
            self.context.capabilities().reductions,
            "atomic reductions (CUDA 13.1)",
        )?;
        let (kind, value) = match reduction {
            Reduction::Add(value) => (ReductionType::CU_STREAM_ATOMIC_REDUCTION_OP_ADD, value),
            Reduction::And(value) => (ReductionType::CU_STREAM_ATOMIC_REDUCTION_OP_AND, value),
            Reduction::Or(value) => (ReductionType::CU_STREAM_ATOMIC_REDUCTION_OP_OR, value),
        };
        self.push(
            OperationType::CU_STREAM_MEM_OP_ATOMIC_REDUCTION,
            |operation| {
                operation.atomicReduction.reductionOp = kind;
                operation.atomicReduction.dataType = if T::IS_WIDE {
                    DataType::CU_STREAM_ATOMIC_REDUCTION_UNSIGNED_64
                } else {
                    DataType::CU_STREAM_ATOMIC_REDUCTION_UNSIGNED_32
                };
                operation.atomicReduction.address = address;
                operation.atomicReduction.value = value.into();
            },
        )
    }

    fn with_flag<T: FlagValue>(
        &mut self,
        flag: &Flag<T>,
        add: impl FnOnce(&mut Self, u64) -> Result<&mut Self>,
    ) -> Result<&mut Self> {
        flag.ensure_reachable_from(&self.context)?;
        add(self, flag.address())?;
        self.flags
            .entry(flag.address())
            .or_insert_with(|| Arc::clone(&flag.word));
        Ok(self)
    }

    fn ensure_word<T: FlagValue>(&self, address: u64) -> Result<()> {
        ensure_width::<T>(&self.context)?;
        let size = size_of::<T>() as u64;
        if address != 0 && address.is_multiple_of(size) {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "a flag needs a non-null address aligned to {size} bytes, not {address:#x}"
        )))
    }

    fn push(
        &mut self,
        kind: OperationType,
        describe: impl FnOnce(&mut Operation),
    ) -> Result<&mut Self> {
        let mut operation = Operation::default();
        operation.operation = kind;
        describe(&mut operation);
        self.operations.push(operation);
        Ok(self)
    }
}

impl StreamRef {
    /// Queues every operation of `batch` (`cuStreamBatchMemOp`). A long batch takes several driver
    /// calls, so after an error its first operations may still run.
    #[doc(alias = "cuStreamBatchMemOp")]
    pub fn submit(&self, batch: &Batch) -> Result<()> {
        self.context()
            .ensure_owns("the batch", batch.context.raw())?;
        let enqueue = || {
            self.tracked.call_current(|driver, stream| {
                // The driver may write to each operation's `alias`, and threads share the batch.
                let mut copy = SmallVec::<[Operation; DRIVER_LIMIT + 1]>::new();
                batch.operations.chunks(DRIVER_LIMIT).try_for_each(|part| {
                    copy.clear();
                    copy.extend_from_slice(part);
                    let (count, operations) = (part.len() as u32, copy.as_mut_ptr());
                    // SAFETY: the flags are recorded below, and raw addresses were vouched for
                    // when added.
                    unsafe { driver.cuStreamBatchMemOp_v2(stream, count, operations, 0) }
                })
            })
        };
        let kind = if batch.has_wait {
            WorkKind::Stall
        } else {
            WorkKind::Signal
        };
        let usages = || batch.flags.values().map(|word| &word.allocation.usage);
        if let Some(capture) = &self.tracked.capture {
            let operands: Vec<_> = usages().map(Operand::hold).collect();
            return capture.add(&self.tracked, &operands, kind, enqueue);
        }
        self.ensure_trackable()?;
        self.numbered(kind, enqueue, |operation| {
            for usage in usages() {
                usage.record(&self.tracked, operation, Access::Hold, &(0..0));
            }
        })
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch")
            .field("len", &self.len())
            .field("device", &self.context.device())
            .finish()
    }
}
