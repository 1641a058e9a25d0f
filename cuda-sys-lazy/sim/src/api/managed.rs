//! Hints about managed memory. They are checked, and move nothing: every device and the host reach it anyway.

use super::Location;
use crate::handle::Handle;
use crate::memory::{Origin, Place};
use crate::session::Session;
use crate::status::*;
use crate::work::Work;

const SET_PREFERRED_LOCATION: u32 = 3;
const SET_ACCESSED_BY: u32 = 5;
const UNSET_ACCESSED_BY: u32 = 6;

impl Session<'_> {
    fn managed(&self, address: u64, size: u64) -> Outcome<Place> {
        let memory = self.memory.resolve(address, size)?;
        let memory = memory.filter(|it| it.origin == Origin::Managed && size > 0);
        Ok(memory.ok_or(INVALID_VALUE)?.place(address))
    }

    fn check_location(&self, location: Location) -> Outcome {
        match location.is_host() {
            true => Ok(()),
            false => self.located(location).map(drop),
        }
    }

    pub fn prefetch(
        &mut self,
        address: u64,
        size: u64,
        location: Location,
        flags: u32,
        stream: Handle,
    ) -> Outcome {
        let lane = self.lane(stream)?;
        check_argument(flags == 0, "flags must be 0")?;
        let place = self.managed(address, size)?;
        self.check_location(location)?;
        self.forbid_capture_of(lane)?;
        let actor = self.next_actor(lane);
        self.note_use(place, actor);
        self.submit(lane, Work::Nothing)
    }

    pub fn advise(&self, address: u64, size: u64, advice: u32, location: Location) -> Outcome {
        self.current()?;
        check_argument((1..=UNSET_ACCESSED_BY).contains(&advice), "unknown advice")?;
        self.managed(address, size)?;
        match advice {
            SET_PREFERRED_LOCATION | SET_ACCESSED_BY | UNSET_ACCESSED_BY => {
                self.check_location(location)
            }
            _ => Ok(()),
        }
    }
}
