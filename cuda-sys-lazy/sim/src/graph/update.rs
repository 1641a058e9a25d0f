//! Giving an executable the parameters of another graph of the same shape.

use std::mem::{discriminant, replace};

use super::Task;
use super::node::{Node, exits};
use crate::clock::Clock;
use crate::ffi::Out;
use crate::handle::Handle;
use crate::session::Session;
use crate::status::*;
use crate::work::{MemOp, Work};

const TOPOLOGY_CHANGED: u32 = 2;
const NODE_TYPE_CHANGED: u32 = 3;
const PARAMETERS_CHANGED: u32 = 5;
const UNSUPPORTED_FUNCTION_CHANGE: u32 = 7;

/// `CUgraphExecUpdateResultInfo`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct UpdateResult {
    result: u32,
    node: Handle,
    from_node: Handle,
}

/// Why `new` cannot take the place of `old`, if it cannot.
fn forbidden_change(old: &Node, new: &Node) -> Option<u32> {
    if old.dependencies.len() != new.dependencies.len() {
        return Some(TOPOLOGY_CHANGED);
    }
    let (Task::Work(before), Task::Work(after)) = (&old.task, &new.task) else {
        return (discriminant(&old.task) != discriminant(&new.task)).then_some(NODE_TYPE_CHANGED);
    };
    let form = |operation: &MemOp| (operation.is_wait(), operation.width);
    match (before, after) {
        _ if discriminant(before) != discriminant(after) => Some(NODE_TYPE_CHANGED),
        (Work::Kernel(_), _) => (old.context != new.context).then_some(UNSUPPORTED_FUNCTION_CHANGE),
        (Work::MemOps(before), Work::MemOps(after)) => {
            (!before.iter().map(form).eq(after.iter().map(form))).then_some(PARAMETERS_CHANGED)
        }
        _ => (old.operand_devices != new.operand_devices).then_some(PARAMETERS_CHANGED),
    }
}

/// Pairs the nodes as CUDA does: the exits in their order, then the dependencies of each pair in theirs.
fn compare(old: &[Node], new: &[Node]) -> Result<(), UpdateResult> {
    let refusal = |result, node| UpdateResult {
        result,
        node,
        from_node: 0,
    };
    let (old_exits, new_exits) = (exits(old), exits(new));
    if old.len() != new.len() || old_exits.len() != new_exits.len() {
        return Err(refusal(TOPOLOGY_CHANGED, 0));
    }
    let mut partners = vec![None; new.len()];
    let mut pairs: Vec<_> = old_exits.into_iter().zip(new_exits).collect();
    while let Some((before, after)) = pairs.pop() {
        let (old, new) = (&old[before], &new[after]);
        match partners[after].replace(before) {
            Some(partner) if partner == before => continue,
            Some(_) => return Err(refusal(TOPOLOGY_CHANGED, new.handle)),
            None => {}
        }
        if let Some(result) = forbidden_change(old, new) {
            return Err(refusal(result, new.handle));
        }
        pairs.extend(
            old.dependencies
                .iter()
                .copied()
                .zip(new.dependencies.iter().copied()),
        );
    }
    Ok(())
}

impl Session<'_> {
    pub fn executable_update(
        &mut self,
        handle: Handle,
        graph: Handle,
        out: Out<UpdateResult>,
    ) -> Outcome {
        let (nodes, objects) = self.contents(graph)?;
        let refusal = compare(&self.executable(handle)?.nodes, &nodes).err();
        out.set(refusal.unwrap_or_default())?;
        require(refusal.is_none(), GRAPH_UPDATE_FAILED)?;
        self.hold_objects(&objects);
        let executable = self.executable(handle)?;
        executable.nodes = nodes;
        let old = replace(&mut executable.objects, objects);
        self.release_objects(&old, &Clock::default());
        Ok(())
    }
}
