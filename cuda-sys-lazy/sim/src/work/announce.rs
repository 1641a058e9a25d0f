//! What is noted about work when it is queued, by its own call or by a graph's launch.

use super::{Link, Transfer, Work};
use crate::clock::Actor;
use crate::memory::Place;
use crate::state::State;

impl State {
    /// Notes what `actor` will use, so that a release under it shows, and fixes what depends on the moment.
    pub(super) fn announce(&mut self, work: &mut Work, actor: Actor) {
        match work {
            Work::Transfer(transfer) => self.announce_transfer(transfer, actor),
            Work::Fill(fill) => self.note_use(fill.place, actor),
            Work::MemOps(operations) => {
                for operation in operations {
                    self.announce_mem_op(operation, actor);
                }
            }
            Work::Kernel(invocation) => {
                invocation.id = self.new_id();
                if let Some(module) = self.modules.get_mut(&invocation.module) {
                    module.launches.note(actor);
                }
            }
            Work::Nothing | Work::Callback(_) | Work::Free(_) | Work::Release(_) => {}
        }
    }

    fn announce_transfer(&mut self, transfer: &mut Transfer, actor: Actor) {
        let places = [transfer.source.place(), transfer.target.place()];
        let [from, to] = places.map(|place| self.memory.at(place?));
        transfer.link = (from.zip(to)).map_or(Link::Sound, |(from, to)| self.copy_link(from, to));
        let width = transfer.shape.width;
        // Behind a gate the host may rightly fill the source later.
        let is_sampled = self.gates == 0 && width == transfer.shape.bytes() && width > 8;
        let sampled = from.filter(|from| is_sampled && from.origin.is_host());
        transfer.source_sample = sampled.zip(places[0]).map(|(from, Place { offset, .. })| {
            (from.device_writes, from.sample(offset..offset + width))
        });
        for place in places.into_iter().flatten() {
            self.note_use(place, actor);
        }
    }

    pub fn note_use(&mut self, place: Place, actor: Actor) {
        if let Some(allocation) = self.memory.get(place) {
            allocation.note_use(place.offset..place.offset + 1, actor);
        }
    }
}
