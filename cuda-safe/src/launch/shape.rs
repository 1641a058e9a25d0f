//! How many threads a launch has, and how they are grouped.

use cuda_sys_lazy::sys::{
    CUlaunchAttribute, CUlaunchAttributeID as Id, CUlaunchConfig, CUresult, CUstream,
};
use smallvec::SmallVec;

use crate::error::{Error, ErrorKind};

/// The grid, block and shared memory of a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaunchShape {
    pub(super) grid: [u32; 3],
    pub(super) block: [u32; 3],
    pub(super) shared_bytes: u32,
    cluster: Option<[u32; 3]>,
    is_cooperative: bool,
}

impl LaunchShape {
    /// `grid` blocks of `block` threads, each as x, y and z.
    pub fn new(grid: [u32; 3], block: [u32; 3]) -> Self {
        Self {
            grid,
            block,
            shared_bytes: 0,
            cluster: None,
            is_cooperative: false,
        }
    }

    /// `blocks` blocks of `threads` threads, along x.
    pub fn linear(blocks: u32, threads: u32) -> Self {
        Self::new([blocks, 1, 1], [threads, 1, 1])
    }

    /// Sets the dynamic shared memory of each block. It may be more than 48 KiB, up to the GPU's
    /// limit: the launch then opts the kernel in.
    pub fn with_shared_bytes(self, shared_bytes: u32) -> Self {
        Self {
            shared_bytes,
            ..self
        }
    }

    /// Groups the blocks into clusters of this size, which must divide the grid. It needs compute
    /// capability 9.0.
    pub fn with_cluster(self, cluster: [u32; 3]) -> Self {
        let cluster = Some(cluster);
        Self { cluster, ..self }
    }

    /// Runs all the blocks at once, so that they can synchronise with each other. The launch fails if
    /// they do not [fit](crate::Kernel::max_active_blocks).
    #[doc(alias = "cuLaunchCooperativeKernel")]
    pub fn cooperative(self) -> Self {
        Self {
            is_cooperative: true,
            ..self
        }
    }

    /// Gives the driver's refusal of this shape its remedy.
    #[cold]
    pub(super) fn explain(&self, error: Error) -> Error {
        let remedy = match error.status() {
            Some(CUresult::CUDA_ERROR_INVALID_VALUE) => "check it against the GPU's limits",
            Some(CUresult::CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES) => "use fewer threads in a block",
            Some(CUresult::CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE) => {
                "use no more blocks than `Kernel::max_active_blocks` on each multiprocessor"
            }
            Some(CUresult::CUDA_ERROR_INVALID_CLUSTER_SIZE) => {
                "use a cluster that divides the grid, of at most 8 blocks"
            }
            _ => return error,
        };
        error.restated(
            ErrorKind::InvalidArgument,
            &format!("the launch is {self:?}, so {remedy}"),
        )
    }

    #[inline]
    pub(super) fn has_attributes(&self) -> bool {
        self.is_cooperative || self.cluster.is_some()
    }

    /// Lends `call` the driver's description of a launch on `stream`.
    pub(super) fn with_config<R>(
        &self,
        stream: CUstream,
        call: impl FnOnce(&CUlaunchConfig) -> R,
    ) -> R {
        let mut attributes = SmallVec::<[CUlaunchAttribute; 2]>::new();
        if let Some([x, y, z]) = self.cluster {
            let mut attribute = CUlaunchAttribute::default();
            attribute.id = Id::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
            attribute.value.clusterDim.x = x;
            attribute.value.clusterDim.y = y;
            attribute.value.clusterDim.z = z;
            attributes.push(attribute);
        }
        if self.is_cooperative {
            let mut attribute = CUlaunchAttribute::default();
            attribute.id = Id::CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
            attribute.value.cooperative = 1;
            attributes.push(attribute);
        }
        let mut config = CUlaunchConfig::default();
        [config.gridDimX, config.gridDimY, config.gridDimZ] = self.grid;
        [config.blockDimX, config.blockDimY, config.blockDimZ] = self.block;
        (config.sharedMemBytes, config.hStream) = (self.shared_bytes, stream);
        (config.attrs, config.numAttrs) = (attributes.as_mut_ptr(), attributes.len() as u32);
        call(&config)
    }
}
