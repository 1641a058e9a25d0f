//! Questions about addresses.

use crate::ffi::{In, Out};
use crate::memory::{Allocation, Origin};
use crate::session::Session;
use crate::status::*;

const DEVICE_POINTER: u32 = 3;
const HOST_POINTER: u32 = 4;
const RANGE_START: u32 = 11;
const NO_DEVICE: i32 = -2;

/// Writes one attribute. Those of unknown memory are zero, but for its host pointer and ordinal.
fn write_attribute(
    out: Out<u8>,
    attribute: u32,
    address: u64,
    memory: Option<&Allocation>,
) -> Outcome {
    let narrow = |value: fn(&Allocation) -> u32| out.cast().set(memory.map_or(0, value));
    let wide = |value: &dyn Fn(&Allocation) -> u64| out.cast().set(memory.map_or(0, value));
    match attribute {
        HOST_POINTER if memory.is_none() => out.cast().set(address),
        9 if memory.is_none() => out.cast().set(NO_DEVICE),
        // Both are addresses as devices see them, and none sees this memory.
        DEVICE_POINTER | RANGE_START
            if memory.is_some_and(|it| matches!(it.origin, Origin::HostPool(_))) =>
        {
            out.cast().set(0_u64)
        }
        1 => wide(&|memory| memory.context as u64),
        2 => narrow(|memory| if memory.origin.is_host() { 1 } else { 2 }), // memory type
        DEVICE_POINTER => wide(&|_| address),
        HOST_POINTER => wide(&|memory| {
            if memory.origin.is_device_only() {
                0
            } else {
                address
            }
        }),
        7 => wide(&|memory| memory.id),
        8 => narrow(|memory| (memory.origin == Origin::Managed).into()),
        9 => narrow(|memory| memory.device as u32),
        RANGE_START => wide(&|memory| memory.base),
        12 => wide(&|memory| memory.size),
        13 => narrow(|_| 1),                                            // mapped
        16 => narrow(|memory| if memory.is_read_only { 1 } else { 3 }), // access
        17 => wide(&|memory| memory.origin.pool().unwrap_or(0) as u64),
        _ => Err(not_modelled(format_args!("pointer attribute {attribute}"))),
    }
}

impl Session<'_> {
    pub fn pointer_attribute(&self, out: Out<u8>, attribute: u32, address: u64) -> Outcome {
        let memory = self.memory.backed_around(address).ok_or(INVALID_VALUE)?;
        require(
            !(attribute == HOST_POINTER && memory.origin.is_device_only()),
            INVALID_VALUE,
        )?;
        // The answer is for the current context's kernels.
        if attribute == DEVICE_POINTER && self.top() != 0 {
            require(self.check_reach(self.top(), memory).is_ok(), INVALID_VALUE)?;
        }
        write_attribute(out, attribute, address, Some(memory))
    }

    pub fn pointer_attributes(
        &self,
        count: u32,
        attributes: In<u32>,
        outs: In<Out<u8>>,
        address: u64,
    ) -> Outcome {
        let memory = self.memory.backed_around(address);
        (0..count as usize).try_for_each(|index| {
            write_attribute(outs.at(index)?, attributes.at(index)?, address, memory)
        })
    }

    pub fn address_range(&self, base: Out<u64>, size: Out<u64>, address: u64) -> Outcome {
        self.current()?;
        let memory = self.memory.backed_around(address).ok_or(NOT_FOUND)?;
        base.set_if_wanted(memory.base);
        size.set_if_wanted(memory.size);
        Ok(())
    }

    pub fn host_memory(&self, address: u64) -> Outcome<&Allocation> {
        self.current()?;
        Ok(self
            .memory
            .live_around(address)
            .filter(|memory| memory.origin.is_host())
            .ok_or(INVALID_VALUE)?)
    }

    pub fn host_device_pointer(&self, out: Out<u64>, address: u64, flags: u32) -> Outcome {
        check_argument(flags == 0, "flags must be 0")?;
        self.host_memory(address)?;
        out.set(address)
    }
}
