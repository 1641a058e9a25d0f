//! The statuses that the simulator returns, and whether returning one is the caller's fault.

use crate::violation::Kind;

pub(crate) const INVALID_VALUE: u32 = 1;
pub(crate) const OUT_OF_MEMORY: u32 = 2;
pub(crate) const NOT_INITIALIZED: u32 = 3;
pub(crate) const DEINITIALIZED: u32 = 4;
pub(crate) const NO_DEVICE: u32 = 100;
pub(crate) const INVALID_DEVICE: u32 = 101;
pub(crate) const INVALID_IMAGE: u32 = 200;
pub(crate) const INVALID_CONTEXT: u32 = 201;
pub(crate) const UNSUPPORTED_LIMIT: u32 = 215;
pub(crate) const PEER_ACCESS_UNSUPPORTED: u32 = 217;
pub(crate) const INVALID_PTX: u32 = 218;
pub(crate) const UNSUPPORTED_PTX_VERSION: u32 = 222;
pub(crate) const JIT_COMPILATION_DISABLED: u32 = 223;
pub(crate) const FILE_NOT_FOUND: u32 = 301;
pub(crate) const OPERATING_SYSTEM: u32 = 304;
pub(crate) const INVALID_HANDLE: u32 = 400;
pub(crate) const ILLEGAL_STATE: u32 = 401;
pub(crate) const NOT_FOUND: u32 = 500;
pub(crate) const NOT_READY: u32 = 600;
pub(crate) const ILLEGAL_ADDRESS: u32 = 700;
pub(crate) const LAUNCH_TIMEOUT: u32 = 702;
pub(crate) const PEER_ACCESS_ALREADY_ENABLED: u32 = 704;
pub(crate) const PEER_ACCESS_NOT_ENABLED: u32 = 705;
pub(crate) const CONTEXT_IS_DESTROYED: u32 = 709;
pub(crate) const ALREADY_REGISTERED: u32 = 712;
pub(crate) const NOT_REGISTERED: u32 = 713;
pub(crate) const LAUNCH_FAILED: u32 = 719;
pub(crate) const COOPERATIVE_LAUNCH_TOO_LARGE: u32 = 720;
pub(crate) const NOT_PERMITTED: u32 = 800;
pub(crate) const NOT_SUPPORTED: u32 = 801;
pub(crate) const CAPTURE_UNSUPPORTED: u32 = 900;
pub(crate) const CAPTURE_INVALIDATED: u32 = 901;
pub(crate) const CAPTURE_MERGE: u32 = 902;
pub(crate) const CAPTURE_UNMATCHED: u32 = 903;
pub(crate) const CAPTURE_UNJOINED: u32 = 904;
pub(crate) const CAPTURE_ISOLATION: u32 = 905;
pub(crate) const CAPTURE_IMPLICIT: u32 = 906;
pub(crate) const CAPTURED_EVENT: u32 = 907;
pub(crate) const CAPTURE_WRONG_THREAD: u32 = 908;
pub(crate) const GRAPH_UPDATE_FAILED: u32 = 910;
pub(crate) const INVALID_CLUSTER_SIZE: u32 = 912;
pub(crate) const UNKNOWN: u32 = 999;

/// A failed call. It carries a violation unless a correct program may provoke the status on purpose.
#[derive(Debug)]
pub(crate) struct Failure {
    pub status: u32,
    pub violation: Option<(Kind, String)>,
}

pub(crate) type Outcome<T = ()> = Result<T, Failure>;

impl From<u32> for Failure {
    fn from(status: u32) -> Self {
        Self {
            status,
            violation: None,
        }
    }
}

pub(crate) fn misuse(status: u32, kind: Kind, message: impl Into<String>) -> Failure {
    Failure {
        status,
        violation: Some((kind, message.into())),
    }
}

pub(crate) fn bad_argument(message: impl Into<String>) -> Failure {
    misuse(INVALID_VALUE, Kind::InvalidArgument, message)
}

pub(crate) fn not_modelled(what: impl std::fmt::Display) -> Failure {
    misuse(
        NOT_SUPPORTED,
        Kind::NotModelled,
        format!("{what} is not modelled"),
    )
}

/// Fails with a bare status unless `condition` holds.
pub(crate) fn require(condition: bool, status: u32) -> Outcome {
    if condition {
        Ok(())
    } else {
        Err(status.into())
    }
}

/// Fails with an invalid-argument violation unless `condition` holds.
pub(crate) fn check_argument(condition: bool, message: &str) -> Outcome {
    if condition {
        Ok(())
    } else {
        Err(bad_argument(message))
    }
}
