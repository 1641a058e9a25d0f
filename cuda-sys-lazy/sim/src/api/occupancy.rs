//! How many blocks and clusters of a kernel fit on the device at once.

use cuda_sys_lazy::sys::CUlaunchConfig;

use super::device::*;
use super::function::volume;
use super::{Function, LaunchConfig};
use crate::ffi::{In, Out};
use crate::handle::Handle;
use crate::session::Session;
use crate::status::*;
use crate::thread::as_callback;

/// Gives the dynamic shared memory that a block of some size needs.
pub(crate) type SharedForBlock = unsafe extern "system" fn(i32) -> usize;

const SHARED_GRANULARITY: u64 = 128;
/// The multiprocessors of each group that a cluster has to lie within.
const GROUPS: [u64; 8] = [18, 18, 16, 16, 16, 16, 16, 16];

impl Function {
    /// The blocks that one multiprocessor holds.
    pub(super) fn resident_blocks(&self, threads: u64, dynamic_shared: u64) -> u64 {
        if !(1..=self.most_threads()).contains(&threads)
            || dynamic_shared > self.most_dynamic_shared
        {
            return 0;
        }
        let shared = self.entry.shared_bytes.min(SHARED_PER_MULTIPROCESSOR)
            + dynamic_shared
            + SHARED_RESERVED;
        (THREADS_PER_MULTIPROCESSOR / threads.next_multiple_of(WARP))
            .min(SHARED_PER_MULTIPROCESSOR / shared.next_multiple_of(SHARED_GRANULARITY))
            .min(BLOCKS_PER_MULTIPROCESSOR)
    }
}

fn positive(count: i32) -> Outcome<u64> {
    check_argument(count > 0, "a count of threads or blocks must be positive")
        .map(|()| count as u64)
}

impl Session<'_> {
    pub fn active_blocks(
        &self,
        out: Out<i32>,
        function: Handle,
        threads: i32,
        shared: u64,
        flags: u32,
    ) -> Outcome {
        check_argument(flags <= 1, "unknown flags")?;
        out.set(
            self.function(function)?
                .resident_blocks(positive(threads)?, shared) as i32,
        )
    }

    /// The largest block with which the most threads are resident, and the grid that fills the device with it.
    pub fn best_block(
        &self,
        [grid, block]: [Out<i32>; 2],
        function: Handle,
        (shared_for, shared): (Option<SharedForBlock>, u64),
        limit: i32,
        flags: u32,
    ) -> Outcome {
        check_argument(flags <= 1, "unknown flags")?;
        let function = self.function(function)?;
        let most = match limit {
            0 => function.most_threads(),
            _ => function.most_threads().min(positive(limit)?),
        };
        let candidates = (1..=most.div_ceil(WARP)).map(|warps| {
            let threads = most.min(warps * WARP);
            // SAFETY: the caller vouched for its function.
            let ask = |shared_for: SharedForBlock| unsafe { shared_for(threads as i32) } as u64;
            let shared = shared_for.map_or(shared, |it| as_callback(|| ask(it)));
            (threads, function.resident_blocks(threads, shared))
        });
        let best = candidates
            .filter(|it| it.1 > 0)
            .max_by_key(|(threads, blocks)| threads * blocks);
        let (threads, blocks) = best.unwrap_or_default();
        grid.set((blocks * MULTIPROCESSORS) as i32)?;
        block.set(threads as i32)
    }

    pub fn available_shared(
        &self,
        out: Out<u64>,
        function: Handle,
        blocks: i32,
        threads: i32,
    ) -> Outcome {
        let (function, blocks) = (self.function(function)?, positive(blocks)?);
        require(
            function.resident_blocks(positive(threads)?, 0) >= blocks,
            INVALID_VALUE,
        )?;
        let share = SHARED_PER_MULTIPROCESSOR / blocks / SHARED_GRANULARITY * SHARED_GRANULARITY;
        let room = share - SHARED_RESERVED - function.entry.shared_bytes;
        out.set(room.min(function.most_dynamic_shared))
    }

    pub fn active_clusters(
        &self,
        out: Out<i32>,
        function: Handle,
        config: In<CUlaunchConfig>,
    ) -> Outcome {
        let (function, config) = (self.function(function)?, LaunchConfig::read(config)?);
        let cluster = function
            .cluster_of(config.cluster)?
            .ok_or(INVALID_CLUSTER_SIZE)?;
        let blocks = function.resident_blocks(volume(config.block), config.shared_bytes.into());
        let clusters = GROUPS.map(|group| group * blocks / volume(cluster));
        out.set(clusters.iter().sum::<u64>() as i32)
    }

    pub fn largest_cluster(
        &self,
        out: Out<i32>,
        function: Handle,
        config: In<CUlaunchConfig>,
    ) -> Outcome {
        let (function, config) = (self.function(function)?, LaunchConfig::read(config)?);
        let fits = function.resident_blocks(volume(config.block), config.shared_bytes.into()) > 0;
        let largest = function
            .required_cluster()
            .map_or(function.largest_cluster(), volume);
        out.set(if fits { largest as i32 } else { 0 })
    }
}
