//! One memory operation at a time.

use super::operation::ensure_width;
use super::{Flag, FlagValue, Until};
use crate::error::Result;
use crate::stream::StreamRef;
use crate::track::{Operand, WorkKind};

impl StreamRef {
    /// Queues a write to `flag`, seen only after the stream's earlier writes
    /// (`cuStreamWriteValue32`, `cuStreamWriteValue64`).
    #[doc(alias("cuStreamWriteValue32", "cuStreamWriteValue64"))]
    pub fn write_flag<T: FlagValue>(&self, flag: &Flag<T>, value: T) -> Result<()> {
        ensure_width::<T>(self.context())?;
        flag.ensure_reachable_from(self.context())?;
        let (address, value): (u64, u64) = (flag.address(), value.into());
        self.submit_tracked(&[Operand::hold(flag.usage())], WorkKind::Signal, || {
            // SAFETY: the flag has this width, and `submit_tracked` keeps it alive.
            self.tracked.call_current(|driver, stream| unsafe {
                if T::IS_WIDE {
                    driver.cuStreamWriteValue64_v2(stream, address, value, 0)
                } else {
                    driver.cuStreamWriteValue32_v2(stream, address, value as u32, 0)
                }
            })
        })
    }

    /// Holds later work on this stream until `flag` meets the condition
    /// (`cuStreamWaitValue32`, `cuStreamWaitValue64`).
    #[doc(alias("cuStreamWaitValue32", "cuStreamWaitValue64"))]
    pub fn wait_flag<T: FlagValue>(&self, flag: &Flag<T>, until: Until<T>) -> Result<()> {
        let (value, selector) = until.encode(self.context())?;
        flag.ensure_reachable_from(self.context())?;
        self.submit_tracked(&[Operand::hold(flag.usage())], WorkKind::Stall, || {
            // SAFETY: the flag has this width, and `submit_tracked` keeps it alive.
            self.tracked.call_current(|driver, stream| unsafe {
                if T::IS_WIDE {
                    driver.cuStreamWaitValue64_v2(stream, flag.address(), value, selector)
                } else {
                    driver.cuStreamWaitValue32_v2(stream, flag.address(), value as u32, selector)
                }
            })
        })
    }
}
