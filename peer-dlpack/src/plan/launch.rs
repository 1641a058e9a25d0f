//! Choosing a kernel for a strided copy, and its argument. The structs mirror kernels/pack.cu.

use bytemuck::{Pod, Zeroable};
use smallvec::SmallVec;

use super::{Axis, Segment};

pub(crate) const THREADS: u32 = 256;
const WORDS_PER_BLOCK: usize = THREADS as usize * 4;
const TILE: usize = 64;
const WIDEST_WORD: u64 = 16;
/// The quick kernels count in 31 bits, over this many axes.
const NARROW_RANK: usize = 6;
const NARROW_WORDS: usize = 1 << 31;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct NarrowAxis {
    dst: i64,
    src: i64,
    len: u32,
    magic: u32,
    shift: u32,
    unused: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Strided {
    dst: u64,
    src: u64,
    first: u32,
    count: u32,
    rank: u32,
    word: u32,
    axes: [NarrowAxis; NARROW_RANK],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Wide {
    dst: u64,
    src: u64,
    first: u64,
    count: u64,
    rank: u32,
    word: u32,
    /// Destination stride, source stride and length. Each axis at least doubles a count that fits
    /// 63 bits, so this is room for all.
    axes: [[i64; 3]; 64],
}

/// One dense copy of a [`List`].
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Entry {
    pub(crate) address: u64,
    /// From the list's `packed` address.
    pub(crate) offset: u32,
    pub(crate) bytes: u32,
}

/// As many copies as fit a kernel's 4 KiB of arguments.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct List {
    pub(crate) packed: u64,
    /// Whether `packed` is the destination.
    pub(crate) gathers: u32,
    unused: u32,
    pub(crate) entries: [Entry; 248],
}

/// A kernel, its argument and its number of blocks.
pub(crate) enum Launch {
    Strided(Strided, u32),
    Tiled {
        argument: Strided,
        blocks: u32,
        shared_bytes: u32,
    },
    Wide(Box<Wide>, u32),
}

impl Launch {
    pub(crate) fn of(segment: &Segment<'_>) -> Self {
        let word = widest_word(segment);
        let mut axes = SmallVec::<[Axis; NARROW_RANK]>::new();
        if segment.run > word {
            axes.push(Axis {
                len: segment.run / word,
                dst: word as isize,
                src: word as isize,
            });
        }
        axes.extend_from_slice(segment.axes);
        let (first, count) = (
            segment.positions.start / word,
            segment.positions.len() / word,
        );
        let words: usize = axes.iter().map(|axis| axis.len).product();
        if axes.len() <= NARROW_RANK {
            if count == words
                && let Some(tiled) = Self::tiled(segment, &axes, word)
            {
                return tiled;
            }
            if words <= NARROW_WORDS {
                let argument = Strided {
                    first: first as u32,
                    count: count as u32,
                    ..narrow(segment, &axes, word)
                };
                return Self::Strided(argument, count.div_ceil(WORDS_PER_BLOCK) as u32);
            }
        }
        let mut wide = Box::new(Wide {
            dst: segment.dst,
            src: segment.src,
            first: first as u64,
            count: count as u64,
            rank: axes.len() as u32,
            word: word as u32,
            ..Wide::zeroed()
        });
        for (slot, axis) in wide.axes.iter_mut().zip(&axes) {
            *slot = [axis.dst as i64, axis.src as i64, axis.len as i64];
        }
        Self::Wide(wide, count.div_ceil(THREADS as usize).min(1 << 16) as u32)
    }

    /// A transposition, if each side is closest together along a different, long enough axis.
    fn tiled(segment: &Segment<'_>, axes: &[Axis], word: usize) -> Option<Self> {
        const SHORTEST: usize = TILE / 4;
        let closest = |stride: fn(&Axis) -> isize| {
            (0..axes.len())
                .filter(|&index| stride(&axes[index]) != 0)
                .min_by_key(|&index| stride(&axes[index]).unsigned_abs())
        };
        let (along_dst, along_src) = (closest(|axis| axis.dst)?, closest(|axis| axis.src)?);
        if along_dst == along_src
            || word > 8
            || axes[along_dst].len.min(axes[along_src].len) < SHORTEST
        {
            return None;
        }
        let others = (0..axes.len()).filter(|&index| index != along_dst && index != along_src);
        let axes: SmallVec<[Axis; NARROW_RANK]> = [along_dst, along_src]
            .into_iter()
            .chain(others)
            .map(|index| axes[index])
            .collect();
        let steps = |(index, axis): (usize, &Axis)| {
            if index < 2 {
                axis.len.div_ceil(TILE)
            } else {
                axis.len
            }
        };
        let blocks: usize = axes.iter().enumerate().map(steps).product();
        (blocks < NARROW_WORDS && axes.iter().all(|axis| axis.len <= NARROW_WORDS)).then(|| {
            Self::Tiled {
                argument: narrow(segment, &axes, word),
                blocks: blocks as u32,
                shared_bytes: (TILE * (TILE * word + word.max(4))) as u32,
            }
        })
    }
}

/// The largest power of two that divides every address and length of the copy.
pub(super) fn widest_word(segment: &Segment<'_>) -> usize {
    let lengths = segment.run | segment.positions.start | segment.positions.end;
    let strides = segment
        .axes
        .iter()
        .fold(0, |bits, axis| bits | axis.dst | axis.src);
    1 << (WIDEST_WORD | segment.dst | segment.src | lengths as u64 | strides as u64)
        .trailing_zeros()
}

fn narrow(segment: &Segment<'_>, axes: &[Axis], word: usize) -> Strided {
    let mut argument = Strided {
        dst: segment.dst,
        src: segment.src,
        rank: axes.len() as u32,
        word: word as u32,
        ..Strided::zeroed()
    };
    for (slot, axis) in argument.axes.iter_mut().zip(axes) {
        let (magic, shift) = reciprocal(axis.len as u32);
        *slot = NarrowAxis {
            dst: axis.dst as i64,
            src: axis.src as i64,
            len: axis.len as u32,
            magic,
            shift,
            unused: 0,
        };
    }
    argument
}

/// The constants with which `(high(n * magic) + n) >> shift` is `n / divisor`, for `n` below 2^31.
fn reciprocal(divisor: u32) -> (u32, u32) {
    let (divisor, power) = (u64::from(divisor), u64::from(divisor).next_power_of_two());
    (
        (((power - divisor) << 32) / divisor + 1) as u32,
        power.ilog2(),
    )
}
