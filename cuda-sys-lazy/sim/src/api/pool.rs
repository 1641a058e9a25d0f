//! Memory pools and stream-ordered allocation.

use std::collections::BTreeSet;

use super::location::{HOST_NUMA, Location};
use crate::ffi::{In, Out};
use crate::handle::Handle;
use crate::memory::{Origin, Place};
use crate::session::Session;
use crate::status::*;
use crate::work::Work;

pub(super) const READ_WRITE: u32 = 3;

/// `CUmemAccessDesc`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct AccessDescription {
    pub location: Location,
    pub flags: u32,
}

/// `CUmemPoolProps`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct PoolProperties {
    allocation_type: u32,
    handle_types: u32,
    location: Location,
    security_attributes: usize,
    max_size: u64,
    reserved: [u8; 56],
}

#[derive(Default)]
pub(crate) struct Pool {
    pub device: usize,
    /// The other devices that can reach its memory.
    pub grants: BTreeSet<usize>,
    is_default: bool,
    is_on_host: bool,
    destroyed: bool,
    max_size: u64,
    forbidden_reuse: [bool; 3],
    release_threshold: u64,
    used: u64,
    used_peak: u64,
    reserved: u64,
    reserved_peak: u64,
}

impl Pool {
    pub fn new(device: usize, is_default: bool) -> Self {
        Self {
            device,
            is_default,
            ..Self::default()
        }
    }

    /// Whether the program has to destroy it.
    pub fn is_owned(&self) -> bool {
        !self.is_default && !self.destroyed
    }
}

impl Session<'_> {
    fn pool(&mut self, handle: Handle) -> Outcome<&mut Pool> {
        if self.pools.get(&handle).is_none_or(|pool| pool.destroyed) {
            return Err(self.stale("pool", handle));
        }
        Ok(self.pools.entry(handle).or_default())
    }

    pub fn device_pool(&self, out: Out<Handle>, device: i32, default: bool) -> Outcome {
        let device = &self.devices[self.ordinal(device)?];
        require(self.spec.pools, NOT_SUPPORTED)?;
        out.set(if default {
            device.default_pool
        } else {
            device.current_pool
        })
    }

    pub fn set_device_pool(&mut self, device: i32, pool: Handle) -> Outcome {
        let device = self.ordinal(device)?;
        check_argument(
            self.pool(pool)?.device == device,
            "the pool is another device's",
        )?;
        self.devices[device].current_pool = pool;
        Ok(())
    }

    pub fn pool_create(&mut self, out: Out<Handle>, properties: In<PoolProperties>) -> Outcome {
        require(self.spec.pools, NOT_SUPPORTED)?;
        let properties = properties.at(0)?;
        let is_on_host = properties.location.kind == HOST_NUMA;
        let device = if is_on_host {
            0
        } else {
            self.located(properties.location)?
        };
        check_argument(
            properties.allocation_type == 1,
            "the allocation type must be pinned",
        )?;
        let is_zeroed = properties.reserved == [0; 56]
            && (properties.max_size == 0 || self.spec.version >= 12020);
        check_argument(is_zeroed, "bytes that this driver reserves are not zero")?;
        // A recycled handle keeps its grants, as users of the real driver have reported.
        let recycled = self
            .pools
            .iter()
            .find(|(_, pool)| pool.destroyed && pool.used == 0 && pool.device == device);
        let (handle, grants) = match recycled {
            Some((handle, pool)) => (*handle, pool.grants.clone()),
            None => (self.new_handle(), BTreeSet::new()),
        };
        out.set(handle)?;
        self.pools.insert(
            handle,
            Pool {
                grants,
                is_on_host,
                max_size: properties.max_size,
                ..Pool::new(device, false)
            },
        );
        Ok(())
    }

    pub fn pool_destroy(&mut self, handle: Handle) -> Outcome {
        let pool = self.pool(handle)?;
        check_argument(!pool.is_default, "a default pool cannot be destroyed")?;
        pool.destroyed = true;
        for device in self
            .devices
            .iter_mut()
            .filter(|device| device.current_pool == handle)
        {
            device.current_pool = device.default_pool;
        }
        Ok(())
    }

    pub fn pool_trim(&mut self, handle: Handle, keep: u64) -> Outcome {
        let pool = self.pool(handle)?;
        pool.reserved = pool.reserved.min(keep.max(pool.used));
        Ok(())
    }

    pub fn pool_attribute(&mut self, handle: Handle, attribute: u32, out: Out<u8>) -> Outcome {
        let pool = self.pool(handle)?;
        let value = match attribute {
            1..=3 => {
                return out
                    .cast()
                    .set(i32::from(!pool.forbidden_reuse[attribute as usize - 1]));
            }
            4 => pool.release_threshold,
            5 => pool.reserved,
            6 => pool.reserved_peak,
            7 => pool.used,
            8 => pool.used_peak,
            _ => return Err(INVALID_VALUE.into()),
        };
        out.cast().set(value)
    }

    pub fn pool_set_attribute(
        &mut self,
        handle: Handle,
        attribute: u32,
        value: Out<u8>,
    ) -> Outcome {
        let pool = self.pool(handle)?;
        match attribute {
            1..=3 => pool.forbidden_reuse[attribute as usize - 1] = value.cast::<i32>().get()? == 0,
            4 => pool.release_threshold = value.cast().get()?,
            6 if value.cast::<u64>().get()? == 0 => pool.reserved_peak = pool.reserved,
            8 if value.cast::<u64>().get()? == 0 => pool.used_peak = pool.used,
            _ => return Err(bad_argument("the attribute cannot be set to that")),
        }
        Ok(())
    }

    pub fn pool_access(
        &mut self,
        out: Out<u32>,
        handle: Handle,
        location: In<Location>,
    ) -> Outcome {
        let device = self.located(location.at(0)?)?;
        let pool = self.pool(handle)?;
        out.set(if device == pool.device || pool.grants.contains(&device) {
            READ_WRITE
        } else {
            0
        })
    }

    pub fn pool_set_access(
        &mut self,
        handle: Handle,
        list: In<AccessDescription>,
        count: usize,
    ) -> Outcome {
        let pool = self.pool(handle)?;
        let (owner, mut grants) = (pool.device, pool.grants.clone());
        if pool.is_on_host {
            return Err(not_modelled("access to a pool on the host"));
        }
        for index in 0..count {
            let AccessDescription { location, flags } = list.at(index)?;
            let device = self.located(location)?;
            match flags {
                READ_WRITE if device == owner => {}
                READ_WRITE => {
                    require(self.spec.can_access(device, owner), INVALID_DEVICE)?;
                    grants.insert(device);
                }
                0 => {
                    require(device != owner, INVALID_DEVICE)?;
                    if grants.remove(&device) {
                        self.check_revocation(self.call, device, |memory| {
                            memory.origin == Origin::Pool(handle)
                        });
                    }
                }
                _ => return Err(bad_argument("access is none or read-write")),
            }
        }
        self.pool(handle)?.grants = grants;
        Ok(())
    }

    pub fn allocate_async(
        &mut self,
        out: Out<u64>,
        size: u64,
        pool: Option<Handle>,
        stream: Handle,
    ) -> Outcome {
        let lane = self.lane(stream)?;
        require(self.spec.pools, NOT_SUPPORTED)?;
        self.forbid_beside_capture(lane)?;
        let handle = pool
            .unwrap_or(self.devices[self.context(self.lanes[lane].context)?.device].current_pool);
        let pool = self.pool(handle)?;
        out.set(0)?;
        if size == 0 {
            return Ok(());
        }
        require(
            pool.max_size == 0 || size <= pool.max_size - pool.used,
            OUT_OF_MEMORY,
        )?;
        let device = pool.device;
        let origin = if pool.is_on_host {
            Origin::HostPool(handle)
        } else {
            Origin::Pool(handle)
        };
        if self.is_captured(lane)? {
            return out.set(self.capture_allocation(lane, origin, size, device)?);
        }
        let birth = self.next_actor(lane);
        let allocation = self.allocate(origin, size, device, 0, None)?;
        allocation.birth = Some(birth);
        allocation.uses.note(birth);
        let place = allocation.place(allocation.base);
        let pool = self.pool(handle)?;
        pool.used += size;
        pool.used_peak = pool.used_peak.max(pool.used);
        pool.reserved = pool.reserved.max(pool.used);
        pool.reserved_peak = pool.reserved_peak.max(pool.reserved);
        out.set(place.base)?;
        self.submit(lane, Work::Nothing)
    }

    pub fn free_async(&mut self, address: u64, stream: Handle) -> Outcome {
        let lane = self.find_lane(stream)?;
        self.forbid_implicit_capture(lane)?;
        self.forbid_beside_capture(lane)?;
        require(self.spec.pools, NOT_SUPPORTED)?;
        if address == 0 {
            return Ok(());
        }
        let accepts = |origin: Origin| origin == Origin::Device || origin.pool().is_some();
        let place = self.freeable(address, accepts, INVALID_VALUE)?;
        self.lane_health(lane)?;
        if let Some(capture) = self.memory.at(place).and_then(|memory| memory.capture) {
            return self.free_graph_memory(lane, place, capture);
        }
        let why = "memory from outside the graph is freed in it";
        self.invalidate(self.lanes[lane].capture, INVALID_VALUE, why)?;
        self.memory.mark_freed(place);
        self.release_to_pool(place);
        self.submit(lane, Work::Free(place))
    }

    pub fn release_to_pool(&mut self, place: Place) {
        if let Some((Some(handle), size)) = self
            .memory
            .at(place)
            .filter(|memory| memory.capture.is_none())
            .map(|memory| (memory.origin.pool(), memory.size))
            && let Some(pool) = self.pools.get_mut(&handle)
        {
            pool.used -= size;
        }
    }
}
