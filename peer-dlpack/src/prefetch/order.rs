//! Learning the order in which weights are used. No driver call here.
//!
//! It needs no mark of where a pass begins: it remembers what followed each weight, and each pair of
//! them, since a tied weight is followed by different ones in its two places.

use std::collections::{HashMap, VecDeque};
use std::iter;

/// Past this many pairs they are learnt again, so that random routing cannot fill the host.
const MOST_PAIRS: usize = 1 << 18;

/// What came next the last time.
#[derive(Clone, Copy)]
struct Next {
    weight: usize,
    /// False where the last two times differed. A wrong load would delay the right one.
    is_steady: bool,
}

/// A weight that came into use a short while ago.
struct Recent {
    weight: usize,
    /// How many others had followed it when it was last used.
    reused_after: usize,
}

pub(super) struct UseOrder {
    sizes: Vec<usize>,
    after_one: Vec<Option<Next>>,
    after_two: HashMap<[usize; 2], Next>,
    /// The last two weights to come into use.
    last: [usize; 2],
    /// Newest first. Using one of these again, as a loop over experts does, is no step of the order.
    recent: VecDeque<Recent>,
    /// What `recent` may still take.
    room: isize,
    /// Each weight's `reused_after`, from its last turn.
    reused_after: Vec<usize>,
}

impl UseOrder {
    /// Until it has seen otherwise, it expects the order of `sizes`.
    pub(super) fn new(sizes: Vec<usize>, ring_bytes: usize) -> Self {
        Self {
            after_one: vec![None; sizes.len()],
            after_two: HashMap::new(),
            last: [sizes.len().saturating_sub(1); 2],
            recent: VecDeque::new(),
            // The rest of the ring is for what arrives meanwhile.
            room: (ring_bytes / 3 * 2) as isize,
            reused_after: vec![0; sizes.len()],
            sizes,
        }
    }

    pub(super) fn note(&mut self, weight: usize) {
        if let Some(age) = self.recent.iter().position(|it| it.weight == weight) {
            self.recent[age].reused_after = age;
            return;
        }
        let after = |known: Option<Next>| Next {
            weight,
            is_steady: known.is_none_or(|it| it.weight == weight),
        };
        if self.after_two.len() >= MOST_PAIRS {
            self.after_two.clear();
        }
        if !self.recent.is_empty() {
            let next = after(self.after_two.get(&self.last).copied());
            self.after_two.insert(self.last, next);
            self.after_one[self.last[1]] = Some(after(self.after_one[self.last[1]]));
        }
        self.last = [self.last[1], weight];
        self.room -= self.sizes[weight] as isize;
        while self.room < 0
            && let Some(oldest) = self.recent.pop_back()
        {
            self.room += self.sizes[oldest.weight] as isize;
            self.reused_after[oldest.weight] = oldest.reused_after;
        }
        let reused_after = 0;
        self.recent.push_front(Recent {
            weight,
            reused_after,
        });
    }

    /// The recent weights that are likely to be used again.
    pub(super) fn in_use(&self) -> impl Iterator<Item = usize> {
        let is_due = |age, it: &Recent| age <= it.reused_after.max(self.reused_after[it.weight]);
        (self.recent.iter().enumerate())
            .filter_map(move |(age, it)| is_due(age, it).then_some(it.weight))
    }

    /// The weights that are expected next, for as long as that is steady. It may go round for ever.
    pub(super) fn upcoming(&self) -> impl Iterator<Item = usize> {
        let step = |pair: &[usize; 2]| {
            let known = self.after_two.get(pair).copied();
            match known.or(*self.after_one.get(pair[1])?) {
                Some(next) => next.is_steady.then_some([pair[1], next.weight]),
                None => Some([pair[1], (pair[1] + 1) % self.sizes.len()]),
            }
        };
        iter::successors(step(&self.last), step).map(|pair| pair[1])
    }
}
