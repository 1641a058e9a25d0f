//! Finds out which stores make large uploads faster on this machine.
//!
//! Where the GPU reads the ring out of the CPU's cache, cached stores win by a fifth. Where it has
//! to fetch each line from a distant core, they lose by half. No system call tells the two apart.

use std::sync::Mutex;
use std::time::Duration;

use cuda_safe::internal::lock;

use crate::plan::Stores;

/// The loser is tried this often, and more often at first, since a slow sample may be bad luck.
const RETRY_EVERY: u64 = 16;

/// The recent rate of each kind of store.
#[derive(Default)]
pub(crate) struct StoreTuner(Mutex<Record>);

#[derive(Default)]
struct Record {
    uploads: u64,
    /// Recent bytes per second.
    streaming: f64,
    cached: f64,
}

impl StoreTuner {
    /// The stores for the next upload. The first streams, which is never far from the best.
    pub(crate) fn next(&self) -> Stores {
        let mut record = lock(&self.0);
        record.uploads += 1;
        let tries_loser =
            [2, 4, 8].contains(&record.uploads) || record.uploads.is_multiple_of(RETRY_EVERY);
        if (record.cached > record.streaming) == tries_loser {
            Stores::Streaming
        } else {
            Stores::Cached
        }
    }

    pub(crate) fn note(&self, stores: Stores, bytes: usize, took: Duration) {
        // A move may have waited on a stream, so a slow sample lowers the rate only by a little.
        const DECAY: f64 = 0.95;
        let mut record = lock(&self.0);
        let rate = match stores {
            Stores::Streaming => &mut record.streaming,
            Stores::Cached => &mut record.cached,
        };
        *rate = (bytes as f64 / took.as_secs_f64().max(f64::EPSILON)).max(*rate * DECAY);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_unlucky_sample_is_soon_put_right() {
        let tuner = StoreTuner::default();
        let upload = |index| {
            let stores = tuner.next();
            let millis = match stores {
                Stores::Streaming => 30,
                Stores::Cached if index == 1 => 90,
                Stores::Cached => 20,
            };
            tuner.note(stores, 1 << 30, Duration::from_millis(millis));
            stores
        };
        assert_eq!([0, 1, 2, 3, 4, 5, 6].map(upload)[3..], [Stores::Cached; 4]);
    }

    #[test]
    fn the_faster_stores_serve_nearly_every_upload_even_after_a_change() {
        let tuner = StoreTuner::default();
        for faster in [Stores::Cached, Stores::Streaming, Stores::Cached] {
            let upload = |_: &u32| {
                let stores = tuner.next();
                tuner.note(
                    stores,
                    1 << 30,
                    Duration::from_millis(if stores == faster { 20 } else { 40 }),
                );
                stores == faster
            };
            let _settling = (0..32).filter(upload).count();
            assert_eq!((0..32).filter(upload).count(), 30);
        }
    }
}
