//! Living inside the interpreter: the GIL, signals, errors, logging, and the one mover.

pub mod driver;
pub mod error;
pub mod headroom;
pub mod interpreter;
pub mod logging;
pub mod mover;
pub mod release;
pub mod signals;
