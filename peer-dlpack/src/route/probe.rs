//! The test copy that proves peer access. Some machines advertise it, and then drop or scramble
//! the data with no error, or never finish.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use cuda_safe::internal::{Backoff, delay_exit};
use cuda_safe::sys::CUresult;
use cuda_safe::{
    Context, Device, DeviceBuffer, Error, ErrorKind, PeerAccess, Pool, Result, Stream, StreamRef,
    log_at,
};

use crate::hang::{PairLock, TestCopy};

/// Enough for many pages and packets, and little enough for a millisecond.
const WORDS: usize = 1 << 17;
/// The driver may send small copies another way, so one is tried too.
const SMALL_WORDS: usize = 3;
const COPY_DEADLINE: Duration = Duration::from_secs(1);

/// One end of a probe.
pub(crate) struct Side {
    pub(crate) context: Context,
    pub(crate) source: Source,
}

/// Where the memory of one end comes from.
pub(crate) enum Source {
    Plain,
    /// A pool that lets the other end in, and what keeps it alive if it is another library's.
    Pool {
        pool: Pool,
        _owner: Option<Box<dyn Send>>,
    },
    /// A mapping of the probe's own, which lets this GPU in.
    Mapped(Device),
}

/// A test copy from `src` to `dst`.
pub(crate) struct Probe {
    pub(crate) src: Side,
    pub(crate) dst: Side,
    /// Whether the destination's GPU makes the copy. In a move, the source's does.
    pub(crate) pulls: bool,
}

/// What a probe found.
#[derive(Clone)]
pub(crate) enum ProbeResult {
    Works,
    /// There is no peer access.
    Absent(String),
    /// There is, and it cannot be trusted.
    Broken(String),
    /// The copy has not ended, though both GPUs answer. It is still watched.
    Hung,
    /// The probe could not be made this time.
    Inconclusive(String),
}

impl ProbeResult {
    pub(crate) fn reason(&self) -> String {
        match self {
            Self::Works => "peer access is on, and a test pattern arrived exact".into(),
            Self::Hung => format!(
                "peer access is advertised, but a test copy did not finish within {COPY_DEADLINE:?}"
            ),
            Self::Absent(reason) | Self::Broken(reason) | Self::Inconclusive(reason) => {
                reason.clone()
            }
        }
    }
}

impl Probe {
    /// The context that makes the copy, and the one whose memory it reaches into.
    fn accessor_and_owner(&self) -> (&Context, &Context) {
        match self.pulls {
            true => (&self.dst.context, &self.src.context),
            false => (&self.src.context, &self.dst.context),
        }
    }

    /// Takes as long as the GPUs do, and calls `on_hang` if the copy seems never to end. Only a
    /// fault, which no route survives, is an error.
    pub(super) fn run(self, on_hang: impl Fn()) -> Result<ProbeResult> {
        match self.with_access(on_hang) {
            Err(error) if error.kind() != ErrorKind::DeviceFault => Ok(ProbeResult::Inconclusive(
                format!("peer access could not be checked, and will be again: {error}"),
            )),
            found => found,
        }
    }

    /// Turns access on for the test, and off again unless it passes. Access that was on already
    /// stays on: another library, or an earlier verdict, relies on it.
    fn with_access(&self, on_hang: impl Fn()) -> Result<ProbeResult> {
        let (accessor, owner) = self.accessor_and_owner();
        let pair = PairLock::acquire((accessor.clone(), owner.clone()), &on_hang);
        if !accessor.device().can_access_memory_of(owner.device())? {
            return Ok(ProbeResult::Absent(format!(
                "the driver reports no peer access from {} to {}",
                accessor.device(),
                owner.device()
            )));
        }
        let copier = accessor.create_stream()?;
        let access = match accessor.enable_access_to(owner) {
            Err(error) if is_lasting(&error) => {
                return Ok(ProbeResult::Absent(format!(
                    "peer access could not be enabled: {error}"
                )));
            }
            access => access?,
        };
        let result = self.send_pattern(&copier, &pair, on_hang);
        pair.set(TestCopy::NotQueued);
        if access == PeerAccess::NewlyEnabled && !matches!(result, Ok(ProbeResult::Works)) {
            // A copy that is still queued needs the access.
            let disable = |is_idle| Ok(is_idle && accessor.disable_access_to(owner)?);
            let disabled = copier.synchronize_timeout(COPY_DEADLINE).and_then(disable);
            if !matches!(disabled, Ok(true)) {
                log_at!(Debug, "peer access stays on after a failed check");
            }
        }
        result
    }

    fn send_pattern(
        &self,
        copier: &StreamRef,
        pair: &PairLock,
        on_hang: impl Fn(),
    ) -> Result<ProbeResult> {
        // Each word depends on its place, and on a seed, so that nothing left by an earlier probe fits.
        let seed = RandomState::new().hash_one(0);
        let pattern: Vec<u64> = (0..WORDS as u64)
            .map(|index| (index ^ seed).wrapping_mul(0x9e37_79b9_7f4a_7c15))
            .collect();
        let opposite: Vec<u64> = pattern.iter().map(|word| !word).collect();
        let source = End::new(&self.src, &pattern)?;
        let mut target = End::new(&self.dst, &opposite)?;
        pair.set(TestCopy::MayHang);
        for part in [0..SMALL_WORDS, SMALL_WORDS..WORDS] {
            let mut dst = target.words.slice_mut(part.clone())?;
            copier.copy(&mut dst, &source.words.slice(part)?)?;
        }
        if !copier.synchronize_timeout(COPY_DEADLINE / 2)? {
            // A GPU that is merely busy holds these up too.
            source.echo().and_then(|()| target.echo())?;
            if !copier.synchronize_timeout(COPY_DEADLINE / 2)? {
                // cuda-safe makes no blocking free while a host function is pending.
                copier.host_function(|| ())?;
                pair.set(TestCopy::Hung);
                on_hang();
                // Keep watching: the copy may end after all.
                Backoff::default()
                    .until(|| delay_exit(|| copier.is_done()).unwrap_or(Ok(false)))?;
            }
        }
        pair.set(TestCopy::NotQueued);
        let arrived = target.stream.to_vec(&target.words.slice(..WORDS)?)?;
        source.free();
        target.free();
        Ok(judge(&arrived, &pattern, &opposite))
    }
}

/// Whether a refusal of peer access would only be repeated.
fn is_lasting(error: &Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::PeerUnreachable | ErrorKind::Unsupported | ErrorKind::InvalidDevice
    ) || matches!(
        error.status(),
        Some(CUresult::CUDA_ERROR_MAP_FAILED | CUresult::CUDA_ERROR_NOT_PERMITTED)
    )
}

fn judge(arrived: &[u64], pattern: &[u64], opposite: &[u64]) -> ProbeResult {
    if arrived == opposite {
        return ProbeResult::Broken(
            "peer access is advertised, but a test copy was dropped: nothing arrived".into(),
        );
    }
    let words = arrived.iter().zip(pattern);
    match words.filter(|(got, sent)| got != sent).count() {
        0 => ProbeResult::Works,
        wrong => ProbeResult::Broken(format!(
            "peer access is advertised, but a test copy was corrupted: {wrong} of {WORDS} words were wrong"
        )),
    }
}

/// The memory of one side, and a stream of its context.
struct End {
    /// At least one word longer than the pattern, for [`End::echo`].
    words: DeviceBuffer<u64>,
    stream: Stream,
}

impl End {
    fn new(side: &Side, contents: &[u64]) -> Result<Self> {
        let stream = side.context.create_stream()?;
        let mut words = match &side.source {
            Source::Plain => side.context.alloc_unpooled(WORDS + 1)?,
            Source::Pool { pool, .. } => stream.alloc_from(pool, WORDS + 1)?,
            Source::Mapped(peer) => {
                let physical = (side.context).create_physical((WORDS + 1) * size_of::<u64>())?;
                let mapping = side.context.map(&physical)?;
                mapping.set_accessors(&[*peer])?;
                mapping.into()
            }
        };
        stream.upload(&mut words.slice_mut(..WORDS)?, contents)?;
        Ok(Self { words, stream })
    }

    /// Returns once this GPU has made a copy that crosses no peer link.
    fn echo(&self) -> Result<()> {
        self.stream
            .to_vec(&self.words.slice(WORDS..=WORDS)?)
            .map(drop)
    }

    /// Dropped plain memory would make a later call wait for the whole GPU.
    fn free(self) {
        let freed = self.stream.free(self.words);
        // After a failure it has been dropped as usual.
        let _ = freed.and_then(|()| self.stream.completion()?.synchronize());
    }
}
