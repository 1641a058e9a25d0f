//! Kernels as the driver describes them: their attributes and parameters.

use std::sync::Arc;

use super::device::{
    COMPUTE_CAPABILITY, SHARED_PER_BLOCK, SHARED_PER_BLOCK_OPT_IN, THREADS_PER_BLOCK,
};
use crate::ffi::Out;
use crate::handle::Handle;
use crate::ptx::Entry;
use crate::session::Session;
use crate::status::*;

/// Nothing is compiled, so every kernel gets the most registers that do not limit its occupancy.
const REGISTERS: u64 = 32;

const MAX_DYNAMIC_SHARED: u32 = 8;
const CARVEOUT: u32 = 9;
const CLUSTER_WIDTH: u32 = 11;
const CLUSTER_DEPTH: u32 = 13;
const NON_PORTABLE_CLUSTERS: u32 = 14;
const CLUSTER_POLICY: u32 = 15;

#[derive(Clone)]
pub(crate) struct Function {
    pub module: Handle,
    pub entry: Arc<Entry>,
    pub most_dynamic_shared: u64,
    /// Zeros if the function requires no size of cluster.
    cluster: [u32; 3],
    allows_large_clusters: bool,
    carveout: i32,
    cluster_policy: i32,
}

/// The number of threads or blocks in something of these dimensions.
pub(super) fn volume(sizes: [u32; 3]) -> u64 {
    (sizes.iter()).fold(1, |total: u64, size| total.saturating_mul((*size).into()))
}

impl Function {
    pub fn new(module: Handle, entry: Entry) -> Self {
        Self {
            module,
            most_dynamic_shared: SHARED_PER_BLOCK.saturating_sub(entry.shared_bytes),
            cluster: entry.required_cluster.unwrap_or_default(),
            allows_large_clusters: false,
            carveout: -1,
            cluster_policy: 0,
            entry: Arc::new(entry),
        }
    }

    pub fn most_threads(&self) -> u64 {
        let declared = self.entry.required_block.or(self.entry.largest_block);
        declared
            .map_or(THREADS_PER_BLOCK, volume)
            .min(THREADS_PER_BLOCK)
    }

    pub fn required_cluster(&self) -> Option<[u32; 3]> {
        Some(self.cluster).filter(|it| *it != [0; 3])
    }

    /// In blocks.
    pub fn largest_cluster(&self) -> u64 {
        if self.allows_large_clusters { 16 } else { 8 }
    }

    /// The cluster of a launch that asks for `wanted`, if it has one.
    pub fn cluster_of(&self, wanted: Option<[u32; 3]>) -> Outcome<Option<[u32; 3]>> {
        let required = self.required_cluster();
        let is_valid = match wanted.or(required) {
            Some(cluster) => {
                required.is_none_or(|it| it == cluster)
                    && (1..=self.largest_cluster()).contains(&volume(cluster))
            }
            None => !self.entry.needs_cluster,
        };
        require(is_valid, INVALID_CLUSTER_SIZE).map(|()| wanted.or(required))
    }
}

impl Session<'_> {
    /// A function whose context is healthy.
    pub fn function(&self, handle: Handle) -> Outcome<&Function> {
        let function = self
            .functions
            .get(&handle)
            .ok_or_else(|| self.stale("function", handle))?;
        self.health(self.module(function.module)?.context)?;
        Ok(function)
    }

    pub fn function_attribute(&self, out: Out<i32>, attribute: u32, handle: Handle) -> Outcome {
        let function = self.function(handle)?;
        let (module, entry) = (self.module(function.module)?, &function.entry);
        let value = match attribute {
            0 => function.most_threads(),
            1 => entry.shared_bytes,
            2 => module.constant_bytes,
            3 => entry.local_bytes,
            4 => REGISTERS,
            5 => module.target.into(),      // PTX version
            6 => COMPUTE_CAPABILITY.into(), // binary version
            7 => 0,                         // caching of loads in L1
            MAX_DYNAMIC_SHARED => function.most_dynamic_shared,
            CARVEOUT => return out.set(function.carveout),
            10 => entry.needs_cluster.into(),
            CLUSTER_WIDTH..=CLUSTER_DEPTH => {
                function.cluster[(attribute - CLUSTER_WIDTH) as usize].into()
            }
            NON_PORTABLE_CLUSTERS => function.allows_large_clusters.into(),
            CLUSTER_POLICY => return out.set(function.cluster_policy),
            _ => return Err(INVALID_VALUE.into()),
        };
        out.set(value.try_into().unwrap_or(i32::MAX))
    }

    pub fn function_set_attribute(
        &mut self,
        handle: Handle,
        attribute: u32,
        value: i32,
    ) -> Outcome {
        let mut function = self.function(handle)?.clone();
        let room = SHARED_PER_BLOCK_OPT_IN.saturating_sub(function.entry.shared_bytes);
        match (attribute, value) {
            (MAX_DYNAMIC_SHARED, 0..) if value as u64 <= room => {
                function.most_dynamic_shared = value as u64
            }
            (CARVEOUT, -1..=100) => function.carveout = value,
            (CLUSTER_WIDTH..=CLUSTER_DEPTH, 0..) => {
                require(function.entry.required_cluster.is_none(), NOT_PERMITTED)?;
                function.cluster[(attribute - CLUSTER_WIDTH) as usize] = value as u32;
            }
            (NON_PORTABLE_CLUSTERS, _) => function.allows_large_clusters = value != 0,
            (CLUSTER_POLICY, 0..=2) => function.cluster_policy = value,
            _ => return Err(INVALID_VALUE.into()),
        }
        self.functions.insert(handle, function);
        Ok(())
    }

    /// The preference is a hint that no call reads back.
    pub fn function_set_cache(&self, handle: Handle, preference: u32) -> Outcome {
        self.function(handle)?;
        check_argument(preference <= 3, "an unknown cache preference")
    }

    pub fn parameter_info(
        &self,
        handle: Handle,
        index: usize,
        offset: Out<u64>,
        size: Out<u64>,
    ) -> Outcome {
        let parameters = &self.function(handle)?.entry.parameters;
        let parameter = parameters.get(index).ok_or(INVALID_VALUE)?;
        size.set_if_wanted(parameter.1);
        offset.set(parameter.0)
    }
}
