//! The body of a message: tensors, as places within segments. No system call here.
//!
//! It is the counts, then each segment, then each tensor followed by its shape and strides, in the
//! machine's byte order. Its descriptors come in this order: a signal's page and its sender's
//! lifeline, the leases, and one for each segment that has bytes.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, bytes_of, pod_read_unaligned};
use cuda_safe::Uuid;

use super::refused;
use crate::dtype::DType;
use crate::error::Result;
use crate::ffi::{FLAG_IS_SUBBYTE_TYPE_PADDED, FLAG_READ_ONLY};
use crate::plan::{Dims, Layout};

/// What a sender says. One that was decoded describes nothing outside the sizes that it states.
#[derive(Default)]
pub(crate) struct Message {
    /// Whether the sender gave a list, and not one tensor.
    pub(crate) is_list: bool,
    /// The slot and the value that say when the tensors are written.
    pub(crate) signal: Option<(u32, u32)>,
    pub(crate) leases: usize,
    pub(crate) segments: Vec<SegmentInfo>,
    pub(crate) tensors: Vec<TensorInfo>,
}

/// A device, as every process names it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Place {
    Host,
    Gpu(Uuid),
}

pub(crate) struct SegmentInfo {
    pub(crate) place: Place,
    /// The same in every message that has this memory.
    pub(crate) id: u128,
    /// Zero for the segment of an empty tensor, which has no descriptor.
    pub(crate) bytes: u64,
}

pub(crate) struct TensorInfo {
    pub(crate) segment: usize,
    pub(crate) lease: Option<usize>,
    /// Of the first element, in bytes.
    pub(crate) offset: u64,
    pub(crate) dtype: DType,
    pub(crate) flags: u64,
    pub(crate) layout: Layout,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Counts {
    is_list: u32,
    slot: u32,
    /// Zero for no signal.
    value: u32,
    leases: u32,
    segments: u32,
    tensors: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RawSegment {
    is_on_gpu: u64,
    uuid: [u8; 16],
    id: [u8; 16],
    bytes: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RawTensor {
    offset: u64,
    segment: u32,
    /// Counted from one. Zero for none.
    lease: u32,
    code: u8,
    bits: u8,
    lanes: u16,
    flags: u16,
    rank: u16,
}

impl Place {
    pub(crate) fn of(gpu: Option<cuda_safe::Device>) -> Result<Self> {
        Ok(gpu
            .map(|it| it.uuid())
            .transpose()?
            .map_or(Self::Host, Self::Gpu))
    }
}

impl Message {
    pub(crate) fn descriptors(&self) -> usize {
        let with_bytes = self.segments.iter().filter(|it| it.bytes > 0).count();
        2 * usize::from(self.signal.is_some()) + self.leases + with_bytes
    }

    /// For each segment, the bytes of its tensor, if it has only one and that has no gaps.
    pub(crate) fn sole_extents(&self) -> Vec<Option<Range<u64>>> {
        let mut found = vec![(0, None); self.segments.len()];
        for TensorInfo {
            segment,
            offset,
            layout,
            ..
        } in &self.tensors
        {
            let extent = layout.extent_at(*offset).filter(|_| layout.is_dense());
            found[*segment] = (found[*segment].0 + 1, extent);
        }
        (found
            .into_iter()
            .map(|(count, extent)| extent.filter(|_| count == 1)))
        .collect()
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let (slot, value) = self.signal.unwrap_or_default();
        let counts = Counts {
            is_list: self.is_list.into(),
            slot,
            value,
            leases: self.leases as u32,
            segments: self.segments.len() as u32,
            tensors: self.tensors.len() as u32,
        };
        let mut body = bytes_of(&counts).to_vec();
        for segment in &self.segments {
            let (is_on_gpu, uuid) = match segment.place {
                Place::Host => (0, [0; 16]),
                Place::Gpu(uuid) => (1, *uuid.as_bytes()),
            };
            let (id, bytes) = (segment.id.to_ne_bytes(), segment.bytes);
            body.extend(bytes_of(&RawSegment {
                is_on_gpu,
                uuid,
                id,
                bytes,
            }));
        }
        for tensor in &self.tensors {
            body.extend(bytes_of(&RawTensor {
                offset: tensor.offset,
                segment: tensor.segment as u32,
                lease: tensor.lease.map_or(0, |it| it as u32 + 1),
                code: tensor.dtype.code(),
                bits: tensor.dtype.bits(),
                lanes: tensor.dtype.lanes(),
                flags: tensor.flags as u16,
                rank: tensor.layout.shape().len() as u16,
            }));
            body.extend(bytemuck::cast_slice::<usize, u8>(tensor.layout.shape()));
            body.extend(bytemuck::cast_slice::<isize, u8>(tensor.layout.strides()));
        }
        body
    }

    /// Allocates no more than `body`'s length justifies, whatever its counts say.
    pub(crate) fn decode(mut body: &[u8]) -> Result<Self> {
        let body = &mut body;
        let counts: Counts = take(body)?;
        let is_possible = counts.is_list == 1 || (counts.is_list, counts.tensors) == (0, 1);
        if !is_possible || counts.leases.max(counts.segments) > counts.tensors {
            return Err(refused("has impossible counts"));
        }
        let mut message = Self {
            is_list: counts.is_list == 1,
            signal: (counts.value != 0).then_some((counts.slot, counts.value)),
            leases: counts.leases as usize,
            ..Self::default()
        };
        for _ in 0..counts.segments {
            let RawSegment {
                is_on_gpu,
                uuid,
                id,
                bytes,
            } = take(body)?;
            let place = match is_on_gpu {
                _ if isize::try_from(bytes).is_err() => None,
                0 => Some(Place::Host),
                1 => Some(Place::Gpu(uuid.into())),
                _ => None,
            };
            let place = place.ok_or_else(|| refused("has memory of an unknown kind or size"))?;
            let id = u128::from_ne_bytes(id);
            message.segments.push(SegmentInfo { place, id, bytes });
        }
        for _ in 0..counts.tensors {
            message.tensors.push(message.decode_tensor(body)?);
        }
        match body.len() {
            0 => Ok(message),
            left => Err(refused(format_args!(
                "has {left} bytes after its last tensor"
            ))),
        }
    }

    fn decode_tensor(&self, body: &mut &[u8]) -> Result<TensorInfo> {
        let raw: RawTensor = take(body)?;
        let shape: Dims<usize> = (0..raw.rank).map(|_| take(body)).collect::<Result<_>>()?;
        let strides: Dims<isize> = (0..raw.rank).map(|_| take(body)).collect::<Result<_>>()?;
        let (dtype, flags) = (
            DType::new(raw.code, raw.bits, raw.lanes),
            u64::from(raw.flags),
        );
        let padding = u64::from(!raw.bits.is_multiple_of(8)) * FLAG_IS_SUBBYTE_TYPE_PADDED;
        let bits = dtype.stored_bits(flags & padding != 0);
        let layout = Layout::new(&shape, Some(&strides), bits)
            .map_err(|error| refused(format_args!("has a tensor whose {error}")))?;
        let (segment, lease) = (raw.segment as usize, raw.lease as usize);
        let is_known = flags & !(FLAG_READ_ONLY | padding) == 0 && lease <= self.leases;
        let Some(&SegmentInfo { bytes, .. }) = self.segments.get(segment).filter(|_| is_known)
        else {
            return Err(refused("has a tensor with unknown memory or flags"));
        };
        if layout
            .extent_at(raw.offset)
            .is_none_or(|extent| extent.end > bytes)
        {
            return Err(refused(format_args!(
                "describes more than its memory holds: shape {shape:?} with strides {strides:?} of \
                 {dtype} at byte {} of {bytes}",
                raw.offset
            )));
        }
        Ok(TensorInfo {
            segment,
            lease: lease.checked_sub(1),
            offset: raw.offset,
            dtype,
            flags,
            layout,
        })
    }
}

fn take<T: Pod>(body: &mut &[u8]) -> Result<T> {
    let bytes = body.split_off(..size_of::<T>());
    bytes
        .map(pod_read_unaligned)
        .ok_or_else(|| refused("is shorter than its counts say"))
}
