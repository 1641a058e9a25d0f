//! Which weights stay on the GPU, and how large a ring the rest stream through. No driver call here.

use std::cmp::Reverse;

use super::ALIGNMENT;
use crate::error::{Error, Result};

/// The one allocation of an offloaded model.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    /// Where each weight lies, or none if it streams.
    pub offsets: Vec<Option<usize>>,
    /// The ring takes this many bytes from the start.
    pub ring_bytes: usize,
    /// The whole.
    pub bytes: usize,
}

/// What has to be placed.
pub struct Weights {
    /// The bytes of each, roughly in the order of use.
    pub sizes: Vec<usize>,
    /// Those that cannot stream.
    pub fixed: Vec<usize>,
    /// Sets that one operation may need together.
    pub groups: Vec<Vec<usize>>,
    /// What else counts against the budget.
    pub other_bytes: usize,
}

/// The few largest weights, such as embeddings, may cost less resident than a ring that fits them.
const MOST_OUTLIERS: usize = 16;

/// PyTorch's allocator hands out a large block in whole pages.
fn granule(bytes: usize) -> usize {
    if bytes >= 10 << 20 {
        2 << 20
    } else {
        ALIGNMENT
    }
}

impl Weights {
    /// Fills `budget`, or with none takes the least that keeps the link busy.
    pub fn place(&self, budget: Option<usize>) -> Result<Placement> {
        let mut named = self.groups.iter().flatten().chain(&self.fixed);
        if named.any(|&weight| weight >= self.sizes.len()) {
            return Err(Error::argument(
                "a group names a weight that does not exist",
            ));
        }
        let mut stays = vec![false; self.sizes.len()];
        self.fixed.iter().for_each(|&weight| stays[weight] = true);
        let least = self.bytes(&stays, true) + self.largest_group(&stays);
        let least = least.next_multiple_of(granule(least)) + self.other_bytes;
        if let Some(budget) = budget.filter(|&budget| budget < least) {
            return Err(Error::argument(format!(
                "the budget is too small: the least that works is {least} bytes, not {budget}"
            )));
        }

        // Each choice keeps one more of the largest weights.
        let mut by_size: Vec<usize> = (0..stays.len()).filter(|&it| !stays[it]).collect();
        by_size.sort_by_key(|&weight| Reverse(self.size(weight)));
        let mut trial = stays.clone();
        let mut choices = vec![(self.bytes(&trial, true), self.busy_ring(&trial))];
        for &weight in by_size.iter().take(MOST_OUTLIERS) {
            trial[weight] = true;
            choices.push((self.bytes(&trial, true), self.busy_ring(&trial)));
        }
        let room = match budget.map(|budget| budget - self.other_bytes) {
            Some(room) => room - room % granule(room),
            // A sixteenth more holds biases and norms, whose copies would cost more than their bytes.
            None => choices.iter().map(|it| it.0 + it.1).min().unwrap_or(0) / 16 * 17,
        };
        let fitting = (0..choices.len()).filter(|&it| choices[it].0 + choices[it].1 <= room);
        let Some(outliers) = fitting.min_by_key(|&it| choices[it].1) else {
            return Ok(self.lay_out(&stays, room - choices[0].0));
        };
        by_size[..outliers].iter().for_each(|&it| stays[it] = true);
        let (resident, ring) = choices[outliers];
        if self.bytes(&stays, false) <= room - resident {
            return Ok(self.lay_out(&vec![true; stays.len()], 0));
        }
        self.fill(&mut stays, &by_size[outliers..], room - resident - ring);
        Ok(self.lay_out(&stays, ring))
    }

    /// Keeps `left` more bytes: the tiny weights, then others spread evenly, so that the link has
    /// work while the resident ones compute.
    fn fill(&self, stays: &mut [bool], largest_first: &[usize], mut left: usize) {
        let tiny = largest_first.first().map_or(0, |&it| self.size(it) / 64);
        let keep = |stays: &mut [bool], left: &mut usize, weight: usize| {
            if !stays[weight] && self.size(weight) <= *left {
                (stays[weight], *left) = (true, *left - self.size(weight));
            }
        };
        let smallest_first = || largest_first.iter().rev().copied();
        (smallest_first().take_while(|&it| self.size(it) <= tiny))
            .for_each(|it| keep(stays, &mut left, it));
        let (share, all) = (left as u128, self.bytes(stays, false) as u128);
        let mut seen = 0;
        for weight in 0..stays.len() {
            seen += if stays[weight] {
                0
            } else {
                self.size(weight) as u128
            };
            if (share - left as u128 + self.size(weight) as u128) * all <= seen * share {
                keep(stays, &mut left, weight);
            }
        }
        smallest_first().for_each(|it| keep(stays, &mut left, it));
    }

    fn lay_out(&self, stays: &[bool], ring_bytes: usize) -> Placement {
        let mut bytes = ring_bytes;
        let place = |weight: usize| {
            stays[weight].then(|| {
                bytes += self.size(weight);
                bytes - self.size(weight)
            })
        };
        Placement {
            offsets: (0..stays.len()).map(place).collect(),
            ring_bytes,
            bytes,
        }
    }

    fn size(&self, weight: usize) -> usize {
        self.sizes[weight].next_multiple_of(ALIGNMENT)
    }

    fn sizes<'a>(&'a self, stays: &'a [bool], resident: bool) -> impl Iterator<Item = usize> {
        let chosen = (0..stays.len()).filter(move |&it| stays[it] == resident);
        chosen.map(|it| self.size(it))
    }

    fn bytes(&self, stays: &[bool], resident: bool) -> usize {
        self.sizes(stays, resident).sum()
    }

    /// The most that one operation may need of what streams.
    fn largest_group(&self, stays: &[bool]) -> usize {
        let bytes = |group: &Vec<usize>| {
            let streamed = group.iter().filter(|&&it| !stays[it]);
            streamed.map(|&it| self.size(it)).sum()
        };
        let groups = self.groups.iter().map(bytes);
        groups.chain(self.sizes(stays, false)).max().unwrap_or(0)
    }

    /// Room for one weight in use and one arriving, wherever the ring wraps around.
    fn busy_ring(&self, stays: &[bool]) -> usize {
        let largest = self.sizes(stays, false).max().unwrap_or(0);
        let wanted = (3 * largest).max(2 * self.largest_group(stays));
        wanted.min(self.bytes(stays, false))
    }
}
