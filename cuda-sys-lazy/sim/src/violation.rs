//! The side log of faults found in the program under test.

use std::fmt;
use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, OnceLock};

use crate::thread::lock;

/// A program in a faulty loop must not exhaust memory.
const MOST_KEPT: usize = 10_000;

/// The kind of fault that a [`Violation`] reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Kind {
    /// Two accesses to the same bytes, one of them a write, with no ordering between them.
    Race,
    /// Memory or a module was used after its release, or it or access to it was released under unfinished work.
    UseAfterFree,
    /// A release of something that is not allocated.
    DoubleFree,
    /// An access outside its allocation.
    OutOfBounds,
    /// No context, or not the one that the call needs.
    WrongContext,
    /// A handle that was destroyed or never made.
    StaleHandle,
    /// Something was never released.
    Leak,
    /// A wait that nothing released.
    Deadlock,
    /// A driver call from a host function, a stream callback or a kernel.
    CallFromCallback,
    /// A driver call in a child forked after `cuInit`.
    CallAfterFork,
    /// A call that invalidated a stream capture.
    Capture,
    /// An argument that no correct program passes.
    InvalidArgument,
    /// A call, or a form of one, that the simulator does not model.
    NotModelled,
    /// A panic in a simulated kernel or in the simulator.
    Panic,
}

/// One fault of the program under test.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Violation {
    /// What went wrong.
    pub kind: Kind,
    /// The calls and objects involved.
    pub message: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.kind, self.message)
    }
}

/// Has its own lock, so that a call made under the machine's lock (from a kernel) can still be reported.
#[derive(Default)]
pub(crate) struct Log {
    entries: Mutex<Vec<Violation>>,
    total: AtomicU64,
    /// A file to which every process of a program appends its violations, a line each.
    file: OnceLock<PathBuf>,
}

impl Log {
    /// Creates the file at once, which shows that the driver was used.
    pub fn copy_to(&self, path: PathBuf) {
        self.file.get_or_init(|| path);
        self.append("");
    }

    /// Opens the file each time, since a program may close descriptors that it does not know.
    fn append(&self, text: &str) {
        if let Some(path) = self.file.get() {
            let file = File::options().create(true).append(true).open(path);
            let _ = file.and_then(|mut file| file.write_all(text.as_bytes()));
        }
    }

    pub fn report(&self, kind: Kind, message: String) {
        let violation = Violation { kind, message };
        self.total.fetch_add(1, Ordering::Relaxed);
        // `eprintln!` panics on a closed pipe, which aborts when this runs at exit.
        let _ = writeln!(io::stderr(), "cuda-sim: {violation}");
        self.append(&format!("{violation}\n"));
        let mut entries = lock(&self.entries);
        if entries.len() < MOST_KEPT {
            entries.push(violation);
        }
    }

    /// Takes no lock: its holder may have been a thread that the child does not have.
    pub fn report_after_fork(&self, call: &str) {
        self.total.fetch_add(1, Ordering::Relaxed);
        let line = format!(
            "{:?}: {call} in a child forked after cuInit\n",
            Kind::CallAfterFork
        );
        self.append(&line);
        #[cfg(unix)]
        {
            use std::os::fd::FromRawFd;
            // SAFETY: standard error is only borrowed: the file is never dropped.
            let mut stderr = std::mem::ManuallyDrop::new(unsafe { File::from_raw_fd(2) });
            let _ = stderr.write_all(format!("cuda-sim: {line}").as_bytes());
        }
    }

    pub fn total(&self) -> u64 {
        self.total.load(Ordering::Relaxed)
    }

    pub fn entries(&self) -> Vec<Violation> {
        lock(&self.entries).clone()
    }

    pub fn take(&self) -> Vec<Violation> {
        std::mem::take(&mut lock(&self.entries))
    }
}
