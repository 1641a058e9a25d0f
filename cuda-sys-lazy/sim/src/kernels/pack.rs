//! Twins of the kernels in peer-dlpack/kernels/pack.cu. They follow the grid as those do, so a
//! launch with too few blocks leaves bytes unwritten here too.

use super::Launch;

pub(super) const STRIDED_BYTES: usize = 32 + 6 * 32;
pub(super) const WIDE_BYTES: usize = 40 + 64 * 24;
pub(super) const LIST_BYTES: usize = 16 + 248 * 16;
pub(super) const BLOCKS_BYTES: usize = 56;

const WORDS_PER_THREAD: u64 = 4;
const TILE: u64 = 64;

/// The struct that each kernel takes.
struct Argument(Vec<u8>);

impl Argument {
    fn of(launch: &Launch<'_>) -> Self {
        Self(launch.parameter(0).to_vec())
    }

    fn field(&self, offset: usize, size: usize) -> u64 {
        let mut bytes = [0; 8];
        bytes[..size].copy_from_slice(&self.0[offset..offset + size]);
        u64::from_le_bytes(bytes)
    }

    fn narrow_axes(&self) -> Vec<Axis> {
        let axis = |at| Axis {
            dst: self.field(at, 8),
            src: self.field(at + 8, 8),
            len: self.field(at + 16, 4),
            reciprocal: Some((self.field(at + 20, 4), self.field(at + 24, 4))),
        };
        (0..self.field(24, 4) as usize)
            .map(|index| axis(32 + 32 * index))
            .collect()
    }
}

struct Axis {
    dst: u64,
    src: u64,
    len: u64,
    reciprocal: Option<(u64, u64)>,
}

pub(super) fn copy_strided(launch: &mut Launch<'_>) {
    let argument = Argument::of(launch);
    let first = argument.field(16, 4);
    let count = argument
        .field(20, 4)
        .min(launch.threads() * WORDS_PER_THREAD);
    walk(
        launch,
        &argument,
        &argument.narrow_axes(),
        argument.field(28, 4),
        first..first + count,
    );
}

pub(super) fn copy_wide(launch: &mut Launch<'_>) {
    let argument = Argument::of(launch);
    let axis = |at| Axis {
        dst: argument.field(at, 8),
        src: argument.field(at + 8, 8),
        len: argument.field(at + 16, 8),
        reciprocal: None,
    };
    let axes: Vec<Axis> = (0..argument.field(32, 4) as usize)
        .map(|index| axis(40 + 24 * index))
        .collect();
    let first = argument.field(16, 8);
    walk(
        launch,
        &argument,
        &axes,
        argument.field(36, 4),
        first..first + argument.field(24, 8),
    );
}

pub(super) fn copy_tiled(launch: &mut Launch<'_>) {
    let argument = Argument::of(launch);
    let axes = argument.narrow_axes();
    let steps = |(index, axis): (usize, &Axis)| {
        if index < 2 {
            axis.len.div_ceil(TILE)
        } else {
            axis.len
        }
    };
    let axes: Vec<Axis> = axes
        .into_iter()
        .map(|axis| Axis {
            reciprocal: None,
            ..axis
        })
        .collect();
    if u64::from(launch.grid()[0]) == axes.iter().enumerate().map(steps).product() {
        let words = axes.iter().map(|axis| axis.len).product();
        walk(launch, &argument, &axes, argument.field(28, 4), 0..words);
    }
}

pub(super) fn copy_list(launch: &mut Launch<'_>) {
    let argument = Argument::of(launch);
    for entry in (0..launch.grid()[0] as usize).map(|block| 16 + 16 * block) {
        let (loose, packed) = (
            argument.field(entry, 8),
            argument.field(0, 8) + argument.field(entry + 8, 4),
        );
        let (dst, src) = if argument.field(8, 4) != 0 {
            (packed, loose)
        } else {
            (loose, packed)
        };
        copy(launch, dst, src, argument.field(entry + 12, 4));
    }
}

pub(super) fn copy_blocks(launch: &mut Launch<'_>) {
    let argument = Argument::of(launch);
    let [table, dst_stride, src_stride, run, origins, pairs, word] =
        std::array::from_fn(|index| argument.field(8 * index, 8));
    let mut entries = vec![0; 16 * (origins + pairs) as usize];
    launch.read(table, &mut entries);
    let entries = Argument(entries);
    let entry = |index: u64| [0, 8].map(|side| entries.field(16 * index as usize + side, 8));
    for [dst, src] in (0..origins).map(entry) {
        for [dst_index, src_index] in (origins..origins + pairs).map(entry) {
            let dst = dst.wrapping_add(dst_index.wrapping_mul(dst_stride));
            let src = src.wrapping_add(src_index.wrapping_mul(src_stride));
            if (dst | src | run).is_multiple_of(word) {
                copy(launch, dst, src, run);
            }
        }
    }
}

/// Moves these words, joining neighbours so that each access is checked once. A misaligned word,
/// which would fault on a GPU, is not moved.
fn walk(
    launch: &mut Launch<'_>,
    argument: &Argument,
    axes: &[Axis],
    word: u64,
    words: std::ops::Range<u64>,
) {
    let mut run = (0, 0, 0);
    for mut rest in words {
        let (mut dst, mut src) = (argument.field(0, 8), argument.field(8, 8));
        for axis in axes {
            let outer = axis.reciprocal.map_or_else(
                || rest / axis.len,
                |(magic, shift)| (((rest * magic) >> 32) + rest) >> shift,
            );
            let at = rest.wrapping_sub(outer * axis.len);
            dst = dst.wrapping_add(at.wrapping_mul(axis.dst));
            src = src.wrapping_add(at.wrapping_mul(axis.src));
            rest = outer;
        }
        if (dst, src) != (run.0 + run.2, run.1 + run.2) {
            copy(launch, run.0, run.1, run.2);
            run = (dst, src, 0);
        }
        if (dst | src).is_multiple_of(word) {
            run.2 += word;
        }
    }
    copy(launch, run.0, run.1, run.2);
}

fn copy(launch: &mut Launch<'_>, dst: u64, src: u64, bytes: u64) {
    if bytes > 0 {
        let mut moved = vec![0; bytes as usize];
        launch.read(src, &mut moved);
        launch.write(dst, &moved);
    }
}
