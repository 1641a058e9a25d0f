//! Every interleaving of a few threads on the release queue's entries.

use std::sync::Arc;

use loom::sync::atomic::AtomicUsize;
use loom::sync::atomic::Ordering::SeqCst;
use loom::thread;

use super::entries::Entries;
use super::{Kind, Label, Point, Position};
use crate::error::Result;

/// A stream's number, its count of finished operations, and one of those.
struct Operation(usize, Arc<AtomicUsize>, usize);

impl Point for Operation {
    fn position(&self) -> Position {
        ([self.0; 3], self.2 as u64)
    }

    fn poll(&self) -> Option<Result<()>> {
        (self.1.load(SeqCst) >= self.2).then_some(Ok(()))
    }
}

#[derive(Default)]
struct Model {
    entries: Entries,
    finished: [Arc<AtomicUsize>; 2],
    released: AtomicUsize,
}

impl Model {
    /// Adds an entry behind each `(stream, operation)`, and says whether a thread must start.
    fn push(self: &Arc<Self>, after: &'static [(usize, usize)]) -> bool {
        let point =
            |&(it, n): &(usize, _)| Arc::new(Operation(it, self.finished[it].clone(), n)) as _;
        let model = Arc::clone(self);
        let release = move |_| {
            assert!(
                after
                    .iter()
                    .all(|&(it, n)| model.finished[it].load(SeqCst) >= n)
            );
            model.released.fetch_add(1, SeqCst);
        };
        let (label, points) = (Label::new(Kind::Tensor, 0, 1), after.iter().map(point));
        self.entries
            .push(label, points.collect(), Box::new(release))
    }

    fn collect(&self) {
        self.entries.poll();
        while let Some(entry) = self.entries.take((Kind::Buffer, 0), Kind::Owner, |_| true) {
            self.entries.run(entry, |release| release());
        }
    }

    /// Runs `first` and `second` side by side.
    fn race<A: 'static, B>(
        self: &Arc<Self>,
        first: fn(&Arc<Self>) -> A,
        second: fn(&Arc<Self>) -> B,
    ) -> (A, B) {
        let model = Arc::clone(self);
        let (other, second) = (thread::spawn(move || first(&model)), second(self));
        (other.join().unwrap(), second)
    }
}

fn check(scenario: fn(&Arc<Model>)) {
    loom::model(move || scenario(&Arc::default()));
}

#[test]
fn two_collectors_release_each_entry_once_and_after_its_points() {
    check(|model| {
        model.push(&[(0, 1), (1, 1)]);
        model.finished[1].store(1, SeqCst);
        let finish = |it: &Arc<Model>| (it.finished[0].store(1, SeqCst), it.collect());
        model.race(|it| it.collect(), finish);
        model.collect();
        assert_eq!(model.released.load(SeqCst), 1);
        assert!(!model.entries.needs_polling());
    });
}

#[test]
fn bytes_count_until_their_release_has_run_and_a_stalled_stream_holds_up_no_other() {
    check(|model| {
        model.push(&[(0, 1)]);
        model.push(&[(1, 1)]);
        model.finished[1].store(1, SeqCst);
        let watch = |it: &Arc<Model>| it.entries.bytes(|_| true) + it.released.load(SeqCst);
        assert!(model.race(|it| it.collect(), watch).1 >= 2);
        assert_eq!(
            (model.entries.bytes(|_| true), model.released.load(SeqCst)),
            (1, 1)
        );
    });
}

#[test]
fn an_entry_always_has_exactly_one_thread() {
    check(|model| {
        assert!(model.push(&[]));
        let serve = |it: &Arc<Model>| (it.collect(), it.entries.stop_thread(false)).1;
        let (has_stopped, must_start) = model.race(serve, |it| it.push(&[(0, 1)]));
        assert_eq!(has_stopped, must_start);
    });
}
