//! A barrier between streams that leaves its flags as it found them.

use super::{Batch, Flag, Until};
use crate::error::{Error, Result};

impl Batch {
    /// Adds a barrier: later work runs once the streams of all ranks have come to theirs.
    ///
    /// All ranks pass the same `flags`: one for each pair, so the square of their number, and all
    /// zero at first. Each signal is taken back by the rank that has seen it, and is not given again
    /// before that. So the batch is right any number of times, also in a graph, where a wait for a
    /// counter would pass early from the second launch on.
    ///
    /// ```
    /// # fn main() -> cuda_safe::Result<()> {
    /// # let rig = cuda_sim::Rig::new();
    /// # let cuda = cuda_safe::Cuda::with_driver(rig.driver())?;
    /// # let context = cuda.device(0)?.primary_context()?;
    /// let flags = context.create_host_flags::<u32>(2 * 2)?;
    /// let streams = [context.create_stream()?, context.create_stream()?];
    /// for (rank, stream) in streams.iter().enumerate() {
    ///     stream.submit(context.create_batch().arrive_and_wait(&flags, rank)?)?;
    /// }
    /// streams[0].synchronize()?;
    /// # Ok(()) }
    /// ```
    pub fn arrive_and_wait(&mut self, flags: &[Flag<u32>], rank: usize) -> Result<&mut Self> {
        let ranks = flags.len().isqrt();
        if ranks * ranks != flags.len() || rank >= ranks {
            return Err(Error::invalid(format!(
                "rank {rank} cannot use a barrier of {} flags; n ranks, counted from 0, need n * n",
                flags.len()
            )));
        }
        let peers = || (1..ranks).map(|step| (rank + step) % ranks);
        let mut longer = self.clone();
        for signal in peers().map(|peer| &flags[peer * ranks + rank]) {
            longer.wait(signal, Until::Equal(0))?.write(signal, 1)?;
        }
        for signal in peers().map(|peer| &flags[rank * ranks + peer]) {
            longer.wait(signal, Until::Equal(1))?.write(signal, 0)?;
        }
        *self = longer;
        Ok(self)
    }
}
