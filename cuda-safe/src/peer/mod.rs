//! Peer access: which GPUs and contexts reach another's memory.

mod access;
mod plan;

pub use access::PeerAccess;
pub(crate) use access::change_accessors;
pub use plan::{PeerPlan, UnreachablePeers, plan_peer_access};
