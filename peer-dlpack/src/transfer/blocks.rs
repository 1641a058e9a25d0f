//! Blocks within a GPU, or between it and pinned memory: by the copy engines, or by one kernel.
//!
//! The engines need no multiprocessor, so they do not wait for other streams' kernels. But each
//! copy costs the host half a microsecond, and more if it is short.

use std::time::Duration;
use std::{ptr, slice};

use cuda_safe::StreamRef;

use super::Transfer;
use super::captured::pin_for_graph;
use super::engines::{MOST_TRANSFERS, copy_by_engine, copy_in_batches};
use crate::error::Result;
use crate::kernels::Kernels;
use crate::plan::{Blocks, CopyPlan, Segment};
use crate::pool::Gpu;

/// From here the link takes longer for a run than the host does to queue it in a batch.
const SHORTEST_BATCHED: usize = 32 << 10;
/// A block of more runs is a strided copy of its own, and no entry of the table.
const MOST_RUNS_PER_BLOCK: usize = 1 << 14;
/// Enough to fill the link, and few enough to leave most of the GPU to other streams.
const THREADS_FOR_LINK: u32 = 1 << 14;
const THREADS_WITHIN_GPU: u32 = 1 << 19;

impl<'a> Transfer<'a, '_> {
    /// As [`on_gpu`](Self::on_gpu), for plans of block 0 whose runs are equally long.
    pub(crate) fn blocks_on_gpu(
        &mut self,
        gpu: &'a Gpu,
        blocks: Blocks<'_>,
        crosses_link: bool,
    ) -> Result<()> {
        let (layers, interrupt) = (self.plans, self.options.interrupt);
        let may_batch = self.may_batch(gpu);
        let kernels = kernels_for(gpu, (&blocks, layers), (crosses_link, may_batch))?;
        let is_listed = layers
            .iter()
            .all(|it| it.bytes() / it.run <= MOST_RUNS_PER_BLOCK);
        let table = match kernels.filter(|_| is_listed) {
            Some(_) => self.lease_table(gpu, &blocks)?,
            None => None,
        };
        let is_batched = self.is_device_memory
            && table.is_none()
            && (layers[0].run >= SHORTEST_BATCHED || layers.iter().all(CopyPlan::is_flat));
        let most_threads = match crosses_link {
            true => THREADS_FOR_LINK,
            false => THREADS_WITHIN_GPU,
        };
        // SAFETY: the transfer's promise, and the table is leased.
        let enqueue = |stream: &StreamRef| unsafe {
            if let Some((kernels, table)) = kernels.zip(table) {
                return kernels.copy_blocks(stream, (&blocks, layers), table, most_threads);
            } else if is_batched {
                let runs = Blocks::origins(layers).flat_map(|it| blocks.addresses(it));
                let copies = runs.map(|(dst, src)| (dst, src, layers[0].run));
                return copy_in_batches(stream, copies, interrupt);
            }
            layers.iter().try_for_each(|layer| {
                (blocks.addresses((layer.dst, layer.src))).try_for_each(|(dst, src)| {
                    let segment = Segment {
                        dst,
                        src,
                        ..layer.whole()
                    };
                    match kernels {
                        Some(kernels) => kernels.copy(stream, &segment),
                        None => copy_by_engine(stream, &segment, interrupt),
                    }
                })
            })
        };
        // The driver takes no batch on a default stream.
        let suits = |stream: &StreamRef| !(is_batched && stream.as_raw().is_default());
        self.run_on(gpu, suits, self.options.blocks(), enqueue)
    }

    /// The address of the kernel's table, in pinned memory. None if there is no such memory.
    fn lease_table(&mut self, gpu: &'a Gpu, blocks: &Blocks<'_>) -> Result<Option<u64>> {
        let len = Blocks::count_origins(self.plans) + blocks.count();
        let address = match self.options.capture {
            Some(stream) => pin_for_graph::<[u64; 2]>(gpu, stream, len)?,
            None => match gpu.lease_table(len)? {
                Some(lease) => self.table.insert(lease).get().address(),
                None => return Ok(None),
            },
        };
        let start = ptr::with_exposed_provenance_mut::<[u64; 2]>(address as usize);
        // SAFETY: the table is ours and idle, and has at least `len` entries.
        let entries = unsafe { slice::from_raw_parts_mut(start, len) };
        (entries.iter_mut().zip(blocks.table(self.plans))).for_each(|(to, entry)| *to = entry);
        Ok(Some(address))
    }
}

/// The kernels, unless the engines do as well or the kernels cannot serve.
fn kernels_for<'a>(
    gpu: &'a Gpu,
    (blocks, layers): (&Blocks<'_>, &[CopyPlan]),
    (crosses_link, may_batch): (bool, bool),
) -> Result<Option<&'a Kernels>> {
    let (context, runs) = (&gpu.context, Blocks::count_origins(layers) * blocks.count());
    let is_long = crosses_link && layers[0].run >= SHORTEST_BATCHED;
    if runs <= MOST_TRANSFERS || is_long && may_batch {
        return Ok(None);
    }
    // A kernel needs the memory mapped at its own address, which registered memory may not be.
    for address in layers.iter().flat_map(|it| [it.dst, it.src]) {
        if crosses_link && !context.can_reach(address)? {
            return Ok(None);
        }
    }
    let lost = match may_batch && layers.iter().all(CopyPlan::is_flat) {
        true => Duration::from_micros(2 * runs as u64),
        false => Segment::time_of_calls(runs as u64),
    };
    gpu.kernels.if_worth(|| lost)
}
