//! The handles that the simulator gives out.

/// The machine's serial number above a counter. Only pool handles are ever reused.
pub(crate) type Handle = usize;

pub(crate) const SERIAL_SHIFT: u32 = 40;
