//! The kinds of GPU memory that moves meet, and which of them a machine has.

use anyhow::Result;
use cuda_safe::{Cuda, Device};
use cuda_sys_lazy::sys::CUdevice_attribute as Attribute;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// From `cuMemAlloc`.
    Plain,
    /// From a pool that no other GPU may reach.
    ClosedPool,
    /// From a pool that the GPU on the move's other side may reach.
    OpenPool,
    Managed,
    /// From `cuMemCreate` and `cuMemMap`, as PyTorch's expandable segments are.
    Mapped,
}

/// The kinds that a check can make on each GPU.
pub struct Kinds {
    /// Each GPU's kinds that need no peer, other than plain memory.
    by_gpu: Vec<Vec<Kind>>,
    /// Each (owner, peer) for which a pool may be opened.
    grants: Vec<(usize, usize)>,
}

impl Kind {
    pub const OPTIONAL: [Self; 4] = [
        Self::ClosedPool,
        Self::OpenPool,
        Self::Managed,
        Self::Mapped,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Plain => "plain",
            Self::ClosedPool => "closed_pool",
            Self::OpenPool => "open_pool",
            Self::Managed => "managed",
            Self::Mapped => "mapped",
        }
    }
}

impl Kinds {
    /// Unless `may_grant`, no pool is opened to a peer.
    pub fn of(cuda: Cuda, may_grant: bool) -> Result<Self> {
        let by_gpu: Vec<_> = cuda.devices().map(supported).collect::<Result<_>>()?;
        let mut grants = Vec::new();
        for (owner, kinds) in cuda.devices().zip(&by_gpu) {
            for peer in cuda.devices().filter(|peer| may_grant && *peer != owner) {
                if kinds.contains(&Kind::ClosedPool) && peer.can_access_memory_of(owner)? {
                    grants.push((owner.ordinal(), peer.ordinal()));
                }
            }
        }
        Ok(Self { by_gpu, grants })
    }

    pub fn gpus(&self) -> usize {
        self.by_gpu.len()
    }

    /// Whether `gpu` has this kind, for a move whose other side is on `peer`.
    pub fn has(&self, kind: Kind, gpu: usize, peer: usize) -> bool {
        match kind {
            Kind::Plain => true,
            Kind::OpenPool => self.grants.contains(&(gpu, peer)),
            _ => self.by_gpu[gpu].contains(&kind),
        }
    }

    /// The kinds that no move of `gpu` can have.
    pub fn left_out(&self, gpu: usize) -> impl Iterator<Item = Kind> {
        let is_absent = move |kind: &Kind| !(0..self.gpus()).any(|peer| self.has(*kind, gpu, peer));
        Kind::OPTIONAL.into_iter().filter(is_absent)
    }
}

fn supported(device: Device) -> Result<Vec<Kind>> {
    let has = |attribute| device.attribute(attribute).map(|value| value != 0);
    let capabilities = device.capabilities()?;
    let kinds = [
        (Kind::ClosedPool, capabilities.pools),
        (
            Kind::Managed,
            has(Attribute::CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY)?,
        ),
        (Kind::Mapped, capabilities.virtual_memory),
    ];
    let kinds = kinds.into_iter();
    Ok(kinds
        .filter_map(|(kind, has)| has.then_some(kind))
        .collect())
}
