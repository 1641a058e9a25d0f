//! Copies into existing tensors: every check first, then one transfer for each path.

use std::collections::BTreeMap;
use std::ops::Range;
use std::slice;
use std::sync::Arc;

use cuda_safe::internal::{Fences, MoveHold};
use cuda_safe::sys::CUresult;
use smallvec::SmallVec;

use super::capture::maybe_captured;
use super::{Mover, RouteQuery};
use crate::device::Device;
use crate::error::{Error, Result, unless_full};
use crate::headroom::ensure_headroom;
use crate::host::Narrowing;
use crate::options::Options;
use crate::plan::{Axis, Blocks, Conflicts, CopyPlan, Layout, Lead};
use crate::route::{Path, RouteKind};
use crate::tensor::{Tensor, Use};
use crate::transfer::Transfer;

/// The members of a batch that share a path.
pub(super) struct Group<'a> {
    pub(super) path: Path,
    pub(super) members: SmallVec<[usize; 1]>,
    pub(super) plans: SmallVec<[CopyPlan; 1]>,
    /// What the host's threads do to the elements of an upload.
    pub(super) narrowing: Option<Arc<Narrowing>>,
    /// With these, each plan is that of block 0, and stands for one copy for each pair of indices.
    pub(super) blocks: Option<Blocks<'a>>,
}

impl Group<'_> {
    pub(super) fn new(path: Path) -> Self {
        Self {
            path,
            members: SmallVec::new(),
            plans: SmallVec::new(),
            narrowing: None,
            blocks: None,
        }
    }

    /// Its members among `tensors`, but one for each run of them that shares a record and a device.
    fn uses<'t>(
        &self,
        tensors: &'t [Tensor],
        usage: Use,
    ) -> impl Iterator<Item = (&'t Tensor, Use)> {
        let key = |member: usize| {
            (
                Arc::as_ptr(&tensors[member].storage),
                tensors[member].device(),
            )
        };
        let runs = self.members.chunk_by(move |&a, &b| key(a) == key(b));
        runs.map(move |run| (&tensors[run[0]], usage))
    }
}

pub(super) type Groups<'a> = SmallVec<[Group<'a>; 1]>;

/// Blocks share a group only if their strides and runs are equal too.
pub(super) fn add_to_group<'a>(
    groups: &mut Groups<'a>,
    member: usize,
    path: Path,
    plan: CopyPlan,
    blocks: Option<Blocks<'a>>,
) {
    let key = |blocks: Option<Blocks<'a>>, run| blocks.map(|it| (it.strides, run));
    let is_alike = |it: &Group<'a>| {
        it.path == path && key(it.blocks, it.plans[0].run) == key(blocks, plan.run)
    };
    let index = groups.iter().position(is_alike).unwrap_or(groups.len());
    if index == groups.len() {
        groups.push(Group {
            blocks,
            ..Group::new(path)
        });
    }
    groups[index].members.push(member);
    groups[index].plans.push(plan);
}

/// Whether the driver may have refused a copy of pageable memory because another thread has since
/// pinned a part of it.
fn is_split_by_new_pin(error: &Error, hold: Option<&Arc<MoveHold>>) -> bool {
    let status = error.cuda_error().and_then(cuda_safe::Error::status);
    status == Some(CUresult::CUDA_ERROR_INVALID_VALUE)
        && hold.is_some_and(|it| it.have_pins_changed())
}

impl Mover {
    /// Copies `src` into `dst`, which must have the same shape and dtype but may have any layout
    /// whose elements are distinct. If the two overlap, the copy goes through a temporary tensor.
    ///
    /// A request that is refused leaves `dst` untouched. Packed elements that end inside a byte
    /// take all of that byte.
    ///
    /// On a stream that is being [captured](Options::on), it is added to the graph.
    pub fn copy(&self, dst: &mut Tensor, src: &Tensor, options: &Options<'_>) -> Result<()> {
        self.copy_many(slice::from_mut(dst), slice::from_ref(src), options)
    }

    /// Copies each of `srcs` into the same place of `dsts`, in no fixed order, on any mix of
    /// devices. Small tensors share transfers. Every pair is checked before any is copied, and a
    /// source that overlaps any destination is read first.
    pub fn copy_many(
        &self,
        dsts: &mut [Tensor],
        srcs: &[Tensor],
        options: &Options<'_>,
    ) -> Result<()> {
        if dsts.len() != srcs.len() {
            return Err(Error::argument(format!(
                "{} destinations do not match {} sources",
                dsts.len(),
                srcs.len()
            )));
        }
        ensure_headroom(srcs.len(), 4 * size_of::<(usize, Range<u64>)>())?;
        let conflicts = Conflicts::new(
            dsts.iter().map(Tensor::extent),
            srcs.iter().map(Tensor::extent),
            |member| dsts[member].layout.has_gaps(),
        );
        maybe_captured(options, |options| {
            self.copy_all(dsts, srcs, &conflicts, options)
        })
    }

    /// Sources that would be overwritten are copied aside before anything is written. Destinations
    /// that meet are written in turns: a batch of the driver's must not write a byte twice.
    pub(super) fn copy_all(
        &self,
        dsts: &mut [Tensor],
        srcs: &[Tensor],
        conflicts: &Conflicts,
        options: &Options<'_>,
    ) -> Result<()> {
        let (mut groups, mut later) = (Groups::new(), Vec::new());
        let mut query = self.query(options);
        let hold = self.hold(dsts, srcs, options)?;
        // Lists double as they grow, and a plan of many axes keeps them apart.
        let rank = srcs.iter().map(|src| src.shape().len()).max().unwrap_or(0);
        let axes = if rank > 2 {
            2 * rank * size_of::<Axis>()
        } else {
            0
        };
        let entry = size_of::<(usize, usize, Path, CopyPlan)>();
        ensure_headroom(srcs.len(), 3 * entry + axes)?;
        for (member, (dst, src)) in dsts.iter().zip(srcs).enumerate() {
            let Some((path, plan)) = self.plan(dst, src, &mut query)? else {
                continue;
            };
            match (conflicts.turn(member), conflicts.is_overwritten(member)) {
                (0, false) => add_to_group(&mut groups, member, path, plan, None),
                _ if plan.is_identity() => {}
                (turn, _) => later.push((turn, member, path, plan)),
            }
        }
        let mut temporaries = BTreeMap::new();
        for &(_, member, ..) in later.iter().filter(|it| conflicts.is_overwritten(it.1)) {
            let src = &srcs[member];
            let beside = unless_full(self.to(src, self.beside(src, options)?, options))?;
            let temporary = beside.map_or_else(|| self.to(src, Device::Cpu, options), Ok)?;
            temporaries.insert(member, temporary);
        }
        let run_all = |groups: &mut Groups<'_>, dsts: &[Tensor]| {
            groups.iter_mut().try_for_each(|group| {
                let (planned, hold) = (group.path, hold.as_ref());
                let path = planned.for_batch(&group.plans);
                let mut run = |path| {
                    group.path = path;
                    self.run(group, (dsts, srcs), hold, query.is_device_memory, options)
                };
                match run(path) {
                    Err(error) if path != planned && is_split_by_new_pin(&error, hold) => {
                        run(planned)
                    }
                    result => result,
                }
            })
        };
        run_all(&mut groups, dsts)?;
        later.sort_unstable_by_key(|&(turn, member, ..)| (turn, member));
        for turn in later.chunk_by(|a, b| a.0 == b.0) {
            groups.clear();
            for (_, member, path, plan) in turn {
                match temporaries.get(member) {
                    Some(temporary) => self.copy(&mut dsts[*member], temporary, options)?,
                    None => add_to_group(&mut groups, *member, *path, plan.clone(), None),
                }
            }
            run_all(&mut groups, dsts)?;
        }
        Ok(())
    }

    /// Keeps the host memory that we registered pinned, from the choice of its path to the end of
    /// its move. Another thread may pin it, or let go, at any time.
    pub(super) fn hold(
        &self,
        dsts: &[Tensor],
        srcs: &[Tensor],
        options: &Options<'_>,
    ) -> Result<Option<Arc<MoveHold>>> {
        let all = || dsts.iter().chain(srcs).filter(|it| !it.is_empty());
        let is_on_host = |it: &&Tensor| it.device() == Device::Cpu;
        // In a graph, a GPU also copies from host to host.
        let uses_gpu = options.capture.is_some() || !all().all(|it| is_on_host(&it));
        if !uses_gpu || !all().any(|it| is_on_host(&it)) {
            return Ok(None);
        }
        let extents = all().filter(is_on_host).map(Tensor::extent);
        Ok(Some(MoveHold::new(self.devices()?.cuda, extents)?))
    }

    /// Checks one pair, and plans it unless it is empty.
    fn plan(
        &self,
        dst: &Tensor,
        src: &Tensor,
        query: &mut RouteQuery<'_>,
    ) -> Result<Option<(Path, CopyPlan)>> {
        if dst.shape() != src.shape() {
            return Err(Error::argument(format!(
                "the destination's shape {:?} differs from the source's shape {:?}; a move never broadcasts or reshapes",
                dst.shape(),
                src.shape()
            )));
        }
        self.plan_part((dst, &dst.layout), (src, &src.layout), query)
    }

    /// The same for parts of one shape, each of which starts at its tensor's first element.
    pub(super) fn plan_part(
        &self,
        (dst, dst_part): (&Tensor, &Layout),
        (src, src_part): (&Tensor, &Layout),
        query: &mut RouteQuery<'_>,
    ) -> Result<Option<(Path, CopyPlan)>> {
        src.ensure_dtype(dst.dtype())?;
        if dst.layout.element_bits() != src.layout.element_bits() {
            return Err(Error::argument(
                "one tensor's flags say that its dtype is padded, and the other's do not",
            ));
        }
        dst.ensure_writable()?;
        dst.layout.ensure_no_self_overlap()?;
        if src.is_empty() || dst.is_empty() {
            return Ok(None);
        }
        let is_upload = src.device() == Device::Cpu && dst.device() != Device::Cpu;
        let lead = if is_upload { Lead::Src } else { Lead::Dst };
        let plan = CopyPlan::new((dst.address(), dst_part), (src.address(), src_part), lead)?;
        let is_on_host = src.device() == Device::Cpu && dst.device() == Device::Cpu;
        let path = if is_on_host {
            Path::Host
        } else {
            self.devices()?.path(dst, src, &plan, query)?
        };
        let captured = |stream| self.captured_path(path, [dst, src], stream);
        Ok(Some((query.capture.map_or(Ok(path), captured)?, plan)))
    }

    /// Carries out a group, and counts it. `is_device_memory` is the call's [`RouteQuery`]'s.
    pub(super) fn run(
        &self,
        group: &Group<'_>,
        (dsts, srcs): (&[Tensor], &[Tensor]),
        hold: Option<&Arc<MoveHold>>,
        is_device_memory: bool,
        options: &Options<'_>,
    ) -> Result<()> {
        // Noted first, since even a transfer that fails may have copied such bytes.
        for &member in &group.members {
            let pending = srcs[member].storage.arrivals.pending()?;
            dsts[member].storage.arrivals.note(pending);
        }
        self.transfer(group, (dsts, srcs), hold, is_device_memory, options)?;
        let copies = group.blocks.map_or(1, |it| it.count());
        let mut totals = [(0, 0); RouteKind::ALL.len()];
        for (&member, plan) in group.members.iter().zip(&group.plans) {
            let (dst, pending) = (&dsts[member], srcs[member].storage.arrivals.pending()?);
            let replaces = || group.blocks.is_none() && dst.fills_storage();
            dst.storage.arrivals.note_only(pending, replaces);
            let (moves, bytes) = &mut totals[group.path.kind(dst.device()) as usize];
            (*moves, *bytes) = (*moves + 1, *bytes + copies * plan.bytes());
        }
        for (kind, (moves, bytes)) in RouteKind::ALL.into_iter().zip(totals) {
            if moves > 0 {
                self.0.counters.add(kind, moves, bytes);
            }
        }
        Ok(())
    }

    fn transfer(
        &self,
        group: &Group<'_>,
        (dsts, srcs): (&[Tensor], &[Tensor]),
        hold: Option<&Arc<MoveHold>>,
        is_device_memory: bool,
        options: &Options<'_>,
    ) -> Result<()> {
        let uses = || {
            group
                .uses(dsts, Use::Write)
                .chain(group.uses(srcs, Use::Read))
        };
        let (mut after, mut between_launches) = (Fences::new(), Vec::new());
        // A graph follows the earlier work through what it declares.
        for (tensor, usage) in uses().filter(|_| options.capture.is_none()) {
            between_launches.extend(tensor.storage.begin_use(usage)?);
            tensor
                .storage
                .add_pending(&mut after, |earlier| usage.follows(earlier))?;
        }
        // Only a GPU that reaches both sides takes blocks as they are.
        let takes_blocks = matches!(group.path, Path::Local(_) | Path::Pinned(_));
        let listed = group.blocks.filter(|_| !takes_blocks);
        let listed = listed.map(|it| it.list(&group.plans)).transpose()?;
        let plans = listed.as_deref().unwrap_or(&group.plans);
        // SAFETY: `plan` checked each copy against its memory and chose the path for its kind. The
        // tensors are borrowed for the call, the destinations exclusively, and note the fence below.
        let mut transfer = unsafe { Transfer::new(&self.0.staging, options, plans, &after) };
        transfer.is_device_memory = is_device_memory;
        transfer.narrowing = group.narrowing.as_ref();
        transfer.blocks = group.blocks.filter(|_| takes_blocks);
        if group.path == Path::Host {
            return transfer.on_host();
        }
        let (devices, path) = (self.devices()?, group.path);
        let run = || devices.run(path, self.choice(options), &mut transfer);
        if let Some(stream) = options.capture {
            return self.add_to_graph(stream, (uses(), hold), run);
        }
        // Another thread's capture would make the driver refuse our allocations and waits.
        let result = devices.cuda.beside_captures(run);
        if let Some(fence) = transfer.fence.get().filter(|it| !it.is_known_done()) {
            devices.note_pending(fence);
            hold.inspect(|it| it.until_fence(fence));
            // What only our threads read is free again.
            let has_read_host = result.is_ok() && matches!(path, Path::Upload(..));
            uses()
                .filter(|(tensor, _)| !(has_read_host && tensor.device() == Device::Cpu))
                .for_each(|(tensor, usage)| tensor.storage.note(fence, usage, &after));
        }
        result
    }
}
