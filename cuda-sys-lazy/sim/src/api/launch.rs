//! Kernel launches and their limits.

use cuda_sys_lazy::sys::{CUlaunchAttribute, CUlaunchConfig};

use super::Function;
use super::device::{LARGEST_BLOCK, LARGEST_GRID, MULTIPROCESSORS, THREADS_PER_BLOCK};
use super::function::volume;
use crate::ffi::In;
use crate::handle::Handle;
use crate::kernels::Invocation;
use crate::ptx::Entry;
use crate::session::Session;
use crate::status::*;
use crate::violation::Kind;
use crate::work::Work;

const COOPERATIVE: u32 = 2;
const CLUSTER_DIMENSION: u32 = 4;
/// Attributes that change nothing but speed. Overlap with the last kernel (6) is allowed, never promised.
const HINTS: [u32; 11] = [0, 1, 3, 5, 6, 8, 9, 10, 11, 14, 16];

/// The keys of `extra`.
const END: usize = 0;
const BUFFER: usize = 1;
const BUFFER_SIZE: usize = 2;

pub(crate) struct LaunchConfig {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    pub stream: Handle,
    pub is_cooperative: bool,
    pub cluster: Option<[u32; 3]>,
}

impl LaunchConfig {
    pub fn new(grid: [u32; 3], block: [u32; 3], shared_bytes: u32, stream: Handle) -> Self {
        Self {
            grid,
            block,
            shared_bytes,
            stream,
            is_cooperative: false,
            cluster: None,
        }
    }

    pub fn cooperative(self) -> Self {
        Self {
            is_cooperative: true,
            ..self
        }
    }

    pub fn read(pointer: In<CUlaunchConfig>) -> Outcome<Self> {
        let raw = pointer.at(0)?;
        let mut config = Self::new(
            [raw.gridDimX, raw.gridDimY, raw.gridDimZ],
            [raw.blockDimX, raw.blockDimY, raw.blockDimZ],
            raw.sharedMemBytes,
            raw.hStream as Handle,
        );
        let attributes: In<CUlaunchAttribute> = pointer
            .field(std::mem::offset_of!(CUlaunchConfig, attrs))
            .at(0)?;
        for index in 0..raw.numAttrs as usize {
            check_argument(!attributes.is_null(), "a null list of attributes")?;
            // Read by the word: a program need not have initialised the bytes that an attribute leaves unused.
            let attribute = attributes.offset(index);
            let value = attribute.field::<u32>(std::mem::offset_of!(CUlaunchAttribute, value));
            match attribute.cast().at(0)? {
                COOPERATIVE => config.is_cooperative = value.at(0)? != 0,
                CLUSTER_DIMENSION => {
                    config.cluster = Some(value.cast().at(0)?).filter(|it| *it != [0; 3])
                }
                id if HINTS.contains(&id) => {}
                id => return Err(not_modelled(format_args!("launch attribute {id}"))),
            }
        }
        Ok(config)
    }

    /// Limits that depend on the kernel give a bare status, since programs try a launch to learn them.
    fn check(&self, function: &Function) -> Outcome {
        let within = |sizes: [u32; 3], limits: [u32; 3]| {
            (sizes.iter().zip(limits)).all(|(size, limit)| (1..=limit).contains(size))
        };
        let threads = volume(self.block);
        check_argument(
            within(self.grid, LARGEST_GRID)
                && within(self.block, LARGEST_BLOCK)
                && threads <= THREADS_PER_BLOCK,
            "the grid or block is empty or too large",
        )?;
        let blocks = function.resident_blocks(threads, self.shared_bytes.into());
        let is_as_required = function
            .entry
            .required_block
            .is_none_or(|it| it == self.block);
        require(blocks > 0 && is_as_required, INVALID_VALUE)?;
        if let Some(cluster) = function.cluster_of(self.cluster)? {
            let divides =
                (self.grid.iter().zip(cluster)).all(|(grid, cluster)| grid % cluster == 0);
            require(divides, INVALID_CLUSTER_SIZE)?;
        }
        let is_resident = volume(self.grid) <= blocks * MULTIPROCESSORS;
        require(
            is_resident || !self.is_cooperative,
            COOPERATIVE_LAUNCH_TOO_LARGE,
        )
    }
}

/// The parameters of `entry`, from the one buffer that `extra` names.
fn unpack(extra: In<usize>, entry: &Entry) -> Outcome<Vec<Vec<u8>>> {
    let (mut buffer, mut size) = (None, 0);
    for pair in (0..).step_by(2).map(|index| extra.offset(index)) {
        match pair.at(0)? {
            END => break,
            BUFFER => buffer = Some(pair.cast::<In<u8>>().at(1)?),
            BUFFER_SIZE => size = pair.cast::<In<u64>>().at(1)?.at(0)?,
            _ => return Err(bad_argument("an unknown key in `extra`")),
        }
    }
    let read = |&(offset, length): &(u64, u64)| {
        let buffer = buffer.filter(|it| !it.is_null() && offset + length <= size);
        let buffer = buffer.ok_or_else(|| bad_argument("`extra` holds too few bytes"))?;
        buffer.offset(offset as usize).bytes(length as usize)
    };
    entry.parameters.iter().map(read).collect()
}

impl Session<'_> {
    pub fn launch(
        &mut self,
        handle: Handle,
        config: LaunchConfig,
        parameters: In<In<u8>>,
        extra: In<usize>,
    ) -> Outcome {
        let function = self.function(handle)?.clone();
        let (current, lane) = (self.current()?, self.lane(config.stream)?);
        if self.module(function.module)?.context != current || self.lanes[lane].context != current {
            return Err(misuse(
                INVALID_HANDLE,
                Kind::WrongContext,
                "function and stream must be of the current context",
            ));
        }
        config.check(&function)?;
        let Function { module, entry, .. } = function;
        let kernel = self.twin_of(&entry)?;
        let parameters = if extra.is_null() {
            let sizes = kernel.parameter_sizes.iter().enumerate();
            sizes
                .map(|(index, size)| parameters.at(index)?.bytes(*size))
                .collect()
        } else {
            check_argument(parameters.is_null(), "parameters are passed in both ways")
                .and_then(|()| unpack(extra, &entry))
        }?;
        let id = self.new_id();
        let invocation = Invocation {
            module,
            name: entry.name.clone(),
            kernel,
            grid: config.grid,
            block: config.block,
            parameters,
            id,
            arguments_id: id,
        };
        self.submit(lane, Work::Kernel(invocation))
    }
}
