//! Queueing stream memory operations.

use std::collections::VecDeque;

use crate::ffi::In;
use crate::handle::Handle;
use crate::memory::Origin;
use crate::session::Session;
use crate::status::*;
use crate::work::{Action, MemOp, Work};

const WAIT_32: u32 = 1;
const WRITE_32: u32 = 2;
const FLUSH: u32 = 3;
const WAIT_64: u32 = 4;
const WRITE_64: u32 = 5;
const BARRIER: u32 = 6;
const REDUCTION: u32 = 8;
const WAIT_FLUSH: u32 = 1 << 30;
const LONGEST_BATCH: u32 = 255;

/// `CUstreamBatchMemOpParams`. A program need not have initialised the bytes that its operation leaves unused.
#[repr(C, align(8))]
pub(crate) struct RawMemOp([u8; 48]);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Form {
    Legacy,
    V2,
}

/// An operation whose address is not yet checked.
struct Parsed {
    address: u64,
    width: u64,
    value: u64,
    action: Action,
}

impl Session<'_> {
    fn parse_wait(&self, address: u64, width: u64, value: u64, flags: u32) -> Outcome<Parsed> {
        let conditions = [
            Action::WaitAtLeast,
            Action::WaitEqual,
            Action::WaitAnd,
            Action::WaitNor,
        ];
        let action = *conditions
            .get((flags & !WAIT_FLUSH) as usize)
            .ok_or_else(|| bad_argument("unknown wait flags"))?;
        require(flags & WAIT_FLUSH == 0 || self.spec.flush, NOT_SUPPORTED)?;
        require(action != Action::WaitNor || self.spec.nor, NOT_SUPPORTED)?;
        Ok(Parsed {
            address,
            width,
            value,
            action,
        })
    }

    fn parse_write(&self, address: u64, width: u64, value: u64, flags: u32) -> Outcome<Parsed> {
        check_argument(flags <= 1, "unknown write flags")?;
        Ok(Parsed {
            address,
            width,
            value,
            action: Action::Write,
        })
    }

    /// `None` for a flush or a barrier: simulated writes are visible at once.
    fn parse(&self, raw: In<RawMemOp>, form: Form) -> Outcome<Option<Parsed>> {
        let (narrow, wide) = (
            |byte: usize| raw.cast::<u32>().at(byte / 4),
            |byte: usize| raw.cast::<u64>().at(byte / 8),
        );
        let parsed = match narrow(0)? {
            WAIT_32 => self.parse_wait(wide(8)?, 4, narrow(16)?.into(), narrow(24)?)?,
            WAIT_64 => self.parse_wait(wide(8)?, 8, wide(16)?, narrow(24)?)?,
            WRITE_32 => self.parse_write(wide(8)?, 4, narrow(16)?.into(), narrow(24)?)?,
            WRITE_64 => self.parse_write(wide(8)?, 8, wide(16)?, narrow(24)?)?,
            FLUSH => return require(self.spec.flush, NOT_SUPPORTED).map(|()| None),
            BARRIER if form == Form::V2 => {
                return check_argument(narrow(4)? <= 1, "unknown barrier flags").map(|()| None);
            }
            REDUCTION if form == Form::V2 && self.spec.version >= 13010 => {
                require(self.spec.reduction, NOT_SUPPORTED)?;
                let action = match narrow(8)? {
                    0 => Action::Add,
                    5 => Action::And,
                    6 => Action::Or,
                    _ => return Err(bad_argument("an unknown reduction")),
                };
                let (width, value) = match narrow(12)? {
                    0x0E => (4, narrow(24)?.into()),
                    0x16 => (8, wide(24)?),
                    _ => return Err(bad_argument("an unknown reduction type")),
                };
                Parsed {
                    address: wide(16)?,
                    width,
                    value,
                    action,
                }
            }
            other => {
                return Err(bad_argument(format!(
                    "this driver has no memory operation {other}"
                )));
            }
        };
        Ok(Some(parsed))
    }

    fn mem_op_lane(&mut self, stream: Handle, form: Form) -> Outcome<usize> {
        require(form == Form::V2 || self.spec.legacy_mem_ops, NOT_SUPPORTED)?;
        self.lane(stream)
    }

    pub fn wait_value(
        &mut self,
        form: Form,
        stream: Handle,
        address: u64,
        width: u64,
        value: u64,
        flags: u32,
    ) -> Outcome {
        let lane = self.mem_op_lane(stream, form)?;
        self.submit_mem_ops(lane, vec![self.parse_wait(address, width, value, flags)?])
    }

    pub fn write_value(
        &mut self,
        form: Form,
        stream: Handle,
        address: u64,
        width: u64,
        value: u64,
        flags: u32,
    ) -> Outcome {
        let lane = self.mem_op_lane(stream, form)?;
        self.submit_mem_ops(lane, vec![self.parse_write(address, width, value, flags)?])
    }

    pub fn batch_mem_ops(
        &mut self,
        form: Form,
        stream: Handle,
        count: u32,
        batch: In<RawMemOp>,
        flags: u32,
    ) -> Outcome {
        let lane = self.mem_op_lane(stream, form)?;
        check_argument(
            count <= LONGEST_BATCH,
            "a batch holds at most 255 operations",
        )?;
        check_argument(flags == 0, "flags must be 0")?;
        let parsed = (0..count as usize)
            .filter_map(|index| self.parse(batch.offset(index), form).transpose());
        self.submit_mem_ops(lane, parsed.collect::<Outcome<_>>()?)
    }

    fn submit_mem_ops(&mut self, lane: usize, batch: Vec<Parsed>) -> Outcome {
        let mut operations = VecDeque::with_capacity(batch.len());
        for Parsed {
            address,
            width,
            value,
            action,
        } in batch
        {
            require(width == 4 || self.spec.mem_ops64, NOT_SUPPORTED)?;
            check_argument(address % width == 0, "the flag is not aligned to its width")?;
            let memory = self
                .memory
                .resolve(address, width)?
                .filter(|memory| !matches!(memory.origin, Origin::Managed | Origin::Pool(_)));
            let memory = memory.ok_or_else(|| {
                bad_argument("a flag must be in unpooled device memory or pinned memory")
            })?;
            self.check_reach(self.lanes[lane].context, memory)?;
            operations.push_back(MemOp {
                place: memory.place(address),
                width,
                value,
                action,
            });
        }
        self.submit(lane, Work::MemOps(operations))
    }
}
