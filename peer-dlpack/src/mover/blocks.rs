//! Copies of the blocks that lists of indices pick, as a KV cache is swapped.

use std::collections::HashSet;
use std::slice;

use super::Mover;
use super::capture::maybe_captured;
use super::copy::{Groups, add_to_group};
use crate::device::Device;
use crate::error::{Error, Result, unless_full};
use crate::options::Options;
use crate::plan::{Blocks, Conflicts, Layout, check_indices, indices_meet};
use crate::route::Path;
use crate::tensor::Tensor;

/// Between two GPUs, shorter blocks are packed together rather than sent one by one.
const SHORTEST_DIRECT: usize = 1 << 20;

impl Mover {
    /// `dst[dst_index] = src[src_index]` along the first axis, for each of `dsts` and its partner
    /// in `srcs`: the layers of a cache, which share the indices.
    ///
    /// The blocks of a pair must have one shape and dtype, in any layout and on any devices. Nothing
    /// is written if an index is out of range, a destination is named twice, or lengths differ.
    /// A block that is also written is read first. Ordering is that of [`copy`](Self::copy).
    ///
    /// ```
    /// use peer_dlpack::{Mover, Options, Tensor};
    ///
    /// # fn main() -> peer_dlpack::Result<()> {
    /// let (mut cache, swap) = ([Tensor::from_vec(vec![0_u8; 4])], [Tensor::from_vec(vec![7_u8, 8])]);
    /// Mover::new()?.copy_blocks(&mut cache, &swap, &[3, 0], &[0, 1], &Options::new())?;
    /// assert_eq!(cache[0].as_slice::<u8>()?, [8, 0, 0, 7]);
    /// # Ok(()) }
    /// ```
    pub fn copy_blocks(
        &self,
        dsts: &mut [Tensor],
        srcs: &[Tensor],
        dst_index: &[usize],
        src_index: &[usize],
        options: &Options<'_>,
    ) -> Result<()> {
        if dsts.len() != srcs.len() {
            return Err(Error::argument(format!(
                "dst has {} layers, but src has {}; give one source for each destination",
                dsts.len(),
                srcs.len()
            )));
        }
        let indices = (dst_index, src_index);
        maybe_captured(options, |options| {
            self.copy_layers((dsts, srcs), indices, options)
        })
    }

    fn copy_layers(
        &self,
        (dsts, srcs): (&mut [Tensor], &[Tensor]),
        (dst_index, src_index): (&[usize], &[usize]),
        options: &Options<'_>,
    ) -> Result<()> {
        let fewest_blocks = |layers: &[Tensor]| {
            let counts = layers.iter().filter_map(|it| it.shape().first().copied());
            counts.min().unwrap_or(usize::MAX)
        };
        check_indices(
            (dst_index, fewest_blocks(dsts)),
            (src_index, fewest_blocks(srcs)),
        )?;
        ensure_distinct(dsts)?;
        let (hold, mut query) = (self.hold(dsts, srcs, options)?, self.query(options));
        let at_risk = layers_at_risk(dsts, srcs, || indices_meet(dst_index, src_index));
        let mut groups = Groups::new();
        for (member, (dst, src)) in dsts.iter().zip(srcs).enumerate() {
            let (dst_block, dst_stride) = dst.blocks("destination")?;
            let (src_block, src_stride) = src.blocks("source")?;
            if dst_block.shape() != src_block.shape() {
                return Err(Error::argument(format!(
                    "the shapes {:?} and {:?} differ after the first axis, so their blocks do not match",
                    dst.shape(),
                    src.shape()
                )));
            }
            let planned = self.plan_part((dst, &dst_block), (src, &src_block), &mut query)?;
            let is_due = !dst_index.is_empty() && !at_risk.contains(&member);
            let Some((path, plan)) = planned.filter(|_| is_due) else {
                continue;
            };
            let path = match path {
                Path::Direct(from, to) if plan.run < SHORTEST_DIRECT => Path::Relayed(from, to),
                other => other,
            };
            let strides = (dst_stride, src_stride);
            let blocks = Blocks {
                dst_index,
                src_index,
                strides,
            };
            add_to_group(&mut groups, member, path, plan, Some(blocks));
        }
        let in_turn: Vec<usize> = (0..at_risk.first().map_or(0, |_| src_index.len())).collect();
        let gather = |&member: &usize| self.gather(&srcs[member], (&in_turn, src_index), options);
        let temporaries = at_risk.iter().map(gather).collect::<Result<Vec<_>>>()?;
        for group in &groups {
            self.run(
                group,
                (dsts, srcs),
                hold.as_ref(),
                query.is_device_memory,
                options,
            )?;
        }
        (at_risk.iter().zip(&temporaries)).try_for_each(|(&member, temporary)| {
            let (dst, src) = (&mut dsts[member..=member], slice::from_ref(temporary));
            self.copy_blocks(dst, src, dst_index, &in_turn, options)
        })
    }

    /// The blocks of `src` at `src_index`, in a new tensor beside it or else on the host.
    fn gather(
        &self,
        src: &Tensor,
        (in_turn, src_index): (&[usize], &[usize]),
        options: &Options<'_>,
    ) -> Result<Tensor> {
        let shape = [&[src_index.len()], &src.shape()[1..]].concat();
        let layout = Layout::new(&shape, None, src.layout.element_bits())?;
        let new_on = |device| {
            let bytes = layout.byte_len();
            let (address, storage) =
                self.allocating(device, bytes, options.interrupt, |it| it(bytes))?;
            Result::<_>::Ok(src.like(layout.clone(), device, address, storage))
        };
        let mut gathered = [unless_full(new_on(self.beside(src, options)?))?
            .map_or_else(|| new_on(Device::Cpu), Ok)?];
        self.copy_blocks(
            &mut gathered,
            slice::from_ref(src),
            in_turn,
            src_index,
            options,
        )?;
        let [gathered] = gathered;
        Ok(gathered)
    }
}

/// A layer that is listed twice would have each of its blocks written twice.
fn ensure_distinct(dsts: &[Tensor]) -> Result<()> {
    let mut seen = HashSet::new();
    let is_repeat = |it: &Tensor| !it.is_empty() && !seen.insert(it.address());
    dsts.iter().position(is_repeat).map_or(Ok(()), |layer| {
        Err(Error::argument(format!(
            "dst[{layer}] starts where an earlier layer does; list each destination once"
        )))
    })
}

/// The layers whose source may be overwritten. One that is copied within itself is safe unless the
/// `indices_meet`.
fn layers_at_risk(dsts: &[Tensor], srcs: &[Tensor], indices_meet: impl Fn() -> bool) -> Vec<usize> {
    let extents = || dsts.iter().map(Tensor::extent);
    let read = srcs.iter().map(Tensor::extent);
    let mut at_risk = Conflicts::new(extents(), read, |_| true).overwritten;
    if !at_risk.is_empty() && !indices_meet() {
        at_risk.retain(|&member| {
            let (dst, src, read) = (&dsts[member], &srcs[member], srcs[member].extent());
            let writers = extents().filter(|it| it.start < read.end && read.start < it.end);
            let is_itself = (dst.address(), dst.shape(), dst.strides())
                == (src.address(), src.shape(), src.strides());
            !is_itself || writers.count() > 1
        });
    }
    at_risk
}
