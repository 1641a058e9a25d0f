//! Reading the arguments that name a device, a stream, a route, a layout or a socket.

pub mod device;
pub mod layout;
#[cfg(target_os = "linux")]
pub mod socket;
pub mod stream;

use peer_dlpack::RouteChoice;
use pyo3::prelude::*;

use crate::runtime::error::OrRaise;

/// A call's `route`, with "auto" left to the environment.
#[derive(Clone, Copy)]
pub struct Choice {
    pub route: RouteChoice,
    /// The call itself said "staged", so even a tensor that is already in place is copied.
    pub forces_copy: bool,
}

impl Choice {
    /// Takes the GIL's token because Python changes the environment under it.
    pub fn read(_: Python<'_>, argument: &str) -> PyResult<Self> {
        let asked = match argument {
            "auto" => RouteChoice::Auto,
            other => other.parse::<RouteChoice>().or_raise()?,
        };
        let route = match asked {
            RouteChoice::Auto => RouteChoice::from_env().or_raise()?,
            forced => forced,
        };
        Ok(Self {
            route,
            forces_copy: asked == RouteChoice::Staged,
        })
    }
}
