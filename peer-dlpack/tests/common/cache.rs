//! Two caches of blocks, and the bytes that a copy between them should leave.

use peer_dlpack::{DType, Mover, Options, Result};

use super::{Block, View, Way, World, assert_same};

const LAYERS: usize = 2;

pub struct Swap<'w> {
    dst: Block<'w>,
    src: Block<'w>,
    /// The first layer of each, whose second lies `layer_bytes` further on.
    views: [View; 2],
    layer_bytes: usize,
    indices: [Vec<usize>; 2],
    expected: Vec<u8>,
}

impl<'w> Swap<'w> {
    /// `count` blocks of `runs` times `run` bytes. The source's runs lie far apart.
    pub fn new(world: &'w World, (from, to, _): Way, [count, runs, run]: [usize; 3]) -> Self {
        let blocks = 2 * count + 1;
        let (shape, layer_bytes) = ([blocks, runs, run], blocks * runs * run);
        let outermost_runs = [run, blocks * run, 1].map(|it| it as isize);
        let views = [
            View::row_major(DType::U8, &shape),
            View::new(DType::U8, &shape, &outermost_runs),
        ];
        let [dst, src] =
            [(to, 1), (from, 2)].map(|it| world.block(it.0, LAYERS * layer_bytes, it.1));
        let indices = [
            Vec::from_iter((0..count).map(|it| blocks - 1 - 2 * it)),
            Vec::from_iter((0..count).map(|it| it * it % blocks)),
        ];
        let (mut expected, source) = (dst.read(), src.read());
        for layer in (0..LAYERS).map(|it| it * layer_bytes) {
            for (to, from) in indices[0].iter().zip(&indices[1]) {
                for part in 0..runs {
                    let bytes = &source[layer + (part * blocks + from) * run..][..run];
                    expected[layer + (to * runs + part) * run..][..run].copy_from_slice(bytes);
                }
            }
        }
        Self {
            dst,
            src,
            views,
            layer_bytes,
            indices,
            expected,
        }
    }

    pub fn run(&self, mover: &Mover, options: &Options<'_>) -> Result<()> {
        let layers = |block: &Block<'_>, view: &View| {
            let layer = |index| block.view(&view.clone().at(index * self.layer_bytes));
            Vec::from_iter((0..LAYERS).map(layer))
        };
        let (mut dsts, srcs) = (
            layers(&self.dst, &self.views[0]),
            layers(&self.src, &self.views[1]),
        );
        mover.copy_blocks(
            &mut dsts,
            &srcs,
            &self.indices[0],
            &self.indices[1],
            options,
        )
    }

    /// Makes the destination's last block, which is copied to, wrong again.
    pub fn spoil(&self) {
        let last = self.expected.len() - 1;
        self.dst.write(last, &[!self.expected[last]]);
    }

    #[track_caller]
    pub fn assert_done(&self, case: impl std::fmt::Debug) {
        assert_same(&self.dst.read(), &self.expected, case);
    }
}
