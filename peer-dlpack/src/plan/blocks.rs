//! Copies of blocks that two lists of indices pick along the first axis.

use bytemuck::{Pod, Zeroable};

use super::launch::{THREADS, widest_word};
use super::{Axis, CopyPlan};
use crate::error::{Error, Result};
use crate::headroom::ensure_headroom;

/// Which blocks go where, in any number of layers that share their steps from block to block.
#[derive(Clone, Copy)]
pub(crate) struct Blocks<'a> {
    pub(crate) dst_index: &'a [usize],
    pub(crate) src_index: &'a [usize],
    /// In bytes, for the destination and the source.
    pub(crate) strides: (isize, isize),
}

/// The argument of the kernel `copy_blocks`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct BlocksArgument {
    table: u64,
    dst_stride: i64,
    src_stride: i64,
    run: u64,
    origins: u64,
    pairs: u64,
    word: u64,
}

impl Blocks<'_> {
    pub(crate) fn count(&self) -> usize {
        self.dst_index.len()
    }

    /// Each block's addresses, given those of block 0.
    pub(crate) fn addresses(&self, (dst, src): (u64, u64)) -> impl Iterator<Item = (u64, u64)> {
        let at = |origin: u64, index: usize, stride: isize| {
            origin.wrapping_add_signed(index as i64 * stride as i64)
        };
        let (pairs, strides) = (self.dst_index.iter().zip(self.src_index), self.strides);
        pairs.map(move |(&to, &from)| (at(dst, to, strides.0), at(src, from, strides.1)))
    }

    /// A plan for each block of each of `layers`, which are the plans of block 0.
    pub(crate) fn list(&self, layers: &[CopyPlan]) -> Result<Vec<CopyPlan>> {
        let count = layers.len().saturating_mul(self.count());
        ensure_headroom(count, size_of::<CopyPlan>() + CopyPlan::heap_bytes(layers))?;
        let mut plans = Vec::with_capacity(count);
        for layer in layers {
            let moved = |(dst, src)| CopyPlan {
                dst,
                src,
                ..layer.clone()
            };
            plans.extend(self.addresses((layer.dst, layer.src)).map(moved));
        }
        Ok(plans)
    }

    /// The addresses of each run of block 0, in `layers` whose runs are equally long.
    pub(crate) fn origins(layers: &[CopyPlan]) -> impl Iterator<Item = (u64, u64)> {
        layers.iter().flat_map(|layer| {
            let starts = (0..layer.bytes()).step_by(layer.run);
            starts.map(|position| layer.whole().addresses(position))
        })
    }

    /// The length of [`origins`](Self::origins).
    pub(crate) fn count_origins(layers: &[CopyPlan]) -> usize {
        layers.iter().map(|it| it.bytes() / it.run).sum()
    }

    /// The entries of the kernel's table.
    pub(crate) fn table(&self, layers: &[CopyPlan]) -> impl Iterator<Item = [u64; 2]> {
        let pairs = self.dst_index.iter().zip(self.src_index);
        let pairs = pairs.map(|(&dst, &src)| [dst as u64, src as u64]);
        Self::origins(layers).map(Into::into).chain(pairs)
    }

    /// The kernel's argument for the table at `table`, and the most blocks of threads that have work.
    pub(crate) fn launch(&self, layers: &[CopyPlan], table: u64) -> (BlocksArgument, usize) {
        const WARP: usize = 32;
        const WORDS_PER_WARP: usize = 4 * WARP;
        let word_of = |layer: &CopyPlan| {
            let (mut layer, (dst, src)) = (layer.clone(), self.strides);
            layer.axes.push(Axis { len: 1, dst, src });
            widest_word(&layer.whole())
        };
        let word = layers.iter().map(word_of).min().unwrap_or(1);
        let (run, origins) = (layers[0].run, Self::count_origins(layers));
        let warps = (run / word).div_ceil(WORDS_PER_WARP) * origins * self.count();
        let argument = BlocksArgument {
            table,
            dst_stride: self.strides.0 as i64,
            src_stride: self.strides.1 as i64,
            run: run as u64,
            origins: origins as u64,
            pairs: self.count() as u64,
            word: word as u64,
        };
        (argument, warps.div_ceil(THREADS as usize / WARP))
    }
}

/// Fails unless the indices are as many, lie below the counts of blocks, and name no destination twice.
pub(crate) fn check_indices(
    (dst_index, dst_blocks): (&[usize], usize),
    (src_index, src_blocks): (&[usize], usize),
) -> Result<()> {
    if dst_index.len() != src_index.len() {
        return Err(Error::argument(format!(
            "dst_index has {} indices, but src_index has {}; give one source for each destination",
            dst_index.len(),
            src_index.len()
        )));
    }
    for (side, indices, blocks) in [
        ("dst", dst_index, dst_blocks),
        ("src", src_index, src_blocks),
    ] {
        if let Some(place) = indices.iter().position(|&index| index >= blocks) {
            return Err(Error::argument(format!(
                "{side}_index[{place}] is {}, which is out of range: {side} has {blocks} blocks",
                indices[place]
            )));
        }
    }
    first_repeat(dst_index).map_or(Ok(()), |index| {
        Err(Error::argument(format!(
            "dst_index has {index} more than once; a block can have only one source"
        )))
    })
}

/// Whether a block is both read and written, if the two sides are one tensor.
pub(crate) fn indices_meet(dst_index: &[usize], src_index: &[usize]) -> bool {
    let mut written = dst_index.to_vec();
    written.sort_unstable();
    src_index.iter().any(|it| written.binary_search(it).is_ok())
}

fn first_repeat(indices: &[usize]) -> Option<usize> {
    let words = indices.iter().max()? / 64 + 1;
    // A bit for each block is quicker than sorting, unless the indices are few among very many.
    if words > 16 * indices.len() {
        let mut sorted = indices.to_vec();
        sorted.sort_unstable();
        return sorted.windows(2).find(|it| it[0] == it[1]).map(|it| it[0]);
    }
    let mut seen = vec![0_u64; words];
    indices.iter().copied().find(|index| {
        let (word, bit) = (&mut seen[index / 64], 1 << (index % 64));
        *word ^= bit;
        *word & bit == 0
    })
}
