//! Launching the kernels of kernels/pack.cu.

mod lazy;

use bytemuck::Zeroable;
use cuda_safe::{Context, Kernel, LaunchShape, StreamRef};

pub(crate) use self::lazy::LazyKernels;
use crate::error::Result;
use crate::plan::{Blocks, CopyPlan, Entry, Launch, List, Segment, THREADS};

const PTX: &str = include_str!("../../kernels/pack.ptx");
/// One block moves an entry of a list, so longer copies are cut up to keep the GPU busy.
const LONGEST_ENTRY: usize = 32 << 10;

/// The kernels, loaded in one context.
pub(crate) struct Kernels {
    strided: Kernel,
    tiled: Kernel,
    wide: Kernel,
    list: Kernel,
    blocks: Kernel,
}

impl Kernels {
    pub(crate) fn load(context: &Context) -> cuda_safe::Result<Self> {
        let module = context.load_ptx(PTX)?;
        Ok(Self {
            strided: module.kernel("copy_strided")?,
            tiled: module.kernel("copy_tiled")?,
            wide: module.kernel("copy_wide")?,
            list: module.kernel("copy_list")?,
            blocks: module.kernel("copy_blocks")?,
        })
    }

    /// Queues a copy of any layout.
    ///
    /// # Safety
    ///
    /// The stream's context must reach both sides, which must stay valid and free of conflicting
    /// access until the copy has run.
    pub(crate) unsafe fn copy(&self, stream: &StreamRef, segment: &Segment<'_>) -> Result<()> {
        let (kernel, work, blocks, shared_bytes) = match Launch::of(segment) {
            Launch::Strided(argument, blocks) => {
                (&self.strided, stream.work().value(argument), blocks, 0)
            }
            Launch::Tiled {
                argument,
                blocks,
                shared_bytes,
            } => (
                &self.tiled,
                stream.work().value(argument),
                blocks,
                shared_bytes,
            ),
            Launch::Wide(argument, blocks) => {
                (&self.wide, stream.work().value(*argument), blocks, 0)
            }
        };
        let shape = LaunchShape::linear(blocks, THREADS).with_shared_bytes(shared_bytes);
        // SAFETY: each kernel takes that one struct and touches only the segment's bytes.
        Ok(unsafe { work.launch(kernel, shape) }?)
    }

    /// Queues all the `blocks` of `layers` in one launch, of up to `most_threads`.
    ///
    /// # Safety
    ///
    /// As for [`copy`](Self::copy), and so for their table, which must lie at `table`.
    pub(crate) unsafe fn copy_blocks(
        &self,
        stream: &StreamRef,
        (blocks, layers): (&Blocks<'_>, &[CopyPlan]),
        table: u64,
        most_threads: u32,
    ) -> Result<()> {
        let (argument, grid) = blocks.launch(layers, table);
        let shape =
            LaunchShape::linear(grid.min((most_threads / THREADS) as usize) as u32, THREADS);
        // SAFETY: the kernel takes that one struct, and touches only the table and the blocks.
        Ok(unsafe { stream.work().value(argument).launch(&self.blocks, shape) }?)
    }

    /// Queues flat copies into (if `gathers`) or out of the scratch memory at `packed`, many to a
    /// launch.
    ///
    /// # Safety
    ///
    /// As for [`copy`](Self::copy), and that side of each must lie within 4 GiB after `packed`.
    pub(crate) unsafe fn copy_all<'a>(
        &self,
        stream: &StreamRef,
        segments: impl Iterator<Item = Segment<'a>>,
        packed: u64,
        gathers: bool,
    ) -> Result<()> {
        let entries_of = |segment: Segment<'a>| {
            segment
                .positions
                .clone()
                .step_by(LONGEST_ENTRY)
                .map(move |position| {
                    let (dst, src) = segment.addresses(position);
                    let (address, staged) = if gathers { (src, dst) } else { (dst, src) };
                    let bytes = (segment.positions.end - position).min(LONGEST_ENTRY);
                    Entry {
                        address,
                        offset: (staged - packed) as u32,
                        bytes: bytes as u32,
                    }
                })
        };
        let mut entries = segments.flat_map(entries_of).peekable();
        while entries.peek().is_some() {
            let mut list = List::zeroed();
            (list.packed, list.gathers) = (packed, gathers.into());
            let slots = list.entries.iter_mut().zip(&mut entries);
            let blocks = slots.map(|(slot, entry)| *slot = entry).count();
            let shape = LaunchShape::linear(blocks as u32, THREADS);
            // SAFETY: the kernel takes that one struct, and each block touches only its entry's bytes.
            unsafe { stream.work().value(list).launch(&self.list, shape) }?;
        }
        Ok(())
    }
}
