//! The routes between a mover's GPUs, and the proofs behind them.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use cuda_safe::internal::Interrupt;
use cuda_safe::{Device, PointerInfo, Pool, StreamRef};
use smallvec::SmallVec;

use super::{DeviceSet, Mover};
use crate::error::{Error, ErrorKind, Result};
use crate::route::{Link, Probe, ProbeResult, Proof, Route, RouteChoice, RouteKind, Side, Source};

/// How long a move waits for a proof before it takes the staged route for now.
const SHORT_WAIT: Duration = Duration::from_secs(3);
/// How long a call waits that has no use for the staged route.
const LONG_WAIT: Duration = Duration::from_secs(30);

/// One call's questions about routes.
pub(super) struct RouteQuery<'a> {
    choice: RouteChoice,
    deadline: Duration,
    interrupt: Interrupt<'a>,
    /// The stream whose graph the call adds to.
    pub(super) capture: Option<&'a StreamRef>,
    /// The GPU allocations of the last source and destination.
    pub(super) allocations: [Option<PointerInfo>; 2],
    /// Whether every GPU tensor so far lies in a GPU's own memory, and not in managed or pinned.
    pub(super) is_device_memory: bool,
    /// The threads that could write host memory, or zero if the call may not wait for them.
    pub(super) host_threads: usize,
    /// So that a batch repeats no inconclusive probe.
    answers: SmallVec<[(Link, Arc<Route>); 2]>,
}

impl<'a> RouteQuery<'a> {
    pub(super) fn new(choice: RouteChoice, interrupt: Interrupt<'a>) -> Self {
        let is_direct = choice == RouteChoice::Direct;
        Self {
            choice,
            deadline: if is_direct { LONG_WAIT } else { SHORT_WAIT },
            interrupt,
            capture: None,
            allocations: [None, None],
            is_device_memory: true,
            host_threads: 0,
            answers: SmallVec::new(),
        }
    }

    /// For a call whose purpose is the proof.
    pub(super) fn for_proof() -> Self {
        Self {
            deadline: LONG_WAIT,
            ..Self::new(RouteChoice::Auto, None)
        }
    }
}

impl DeviceSet {
    /// The route between plain memory of two GPUs.
    pub(super) fn route(
        &self,
        src: usize,
        dst: usize,
        query: &mut RouteQuery<'_>,
    ) -> Result<Arc<Route>> {
        static FORCED: LazyLock<Arc<Route>> = LazyLock::new(|| {
            Route::new(RouteKind::Staged, "the staged route was asked for").into()
        });
        static LOCAL: LazyLock<Arc<Route>> =
            LazyLock::new(|| Route::new(RouteKind::Local, "both are on one GPU").into());
        self.device(src).and(self.device(dst))?;
        let route = match query.choice {
            RouteChoice::Staged => Arc::clone(&FORCED),
            _ if src == dst => Arc::clone(&LOCAL),
            _ => self.verdict(Link::plain(src, dst), query, || {
                Ok([
                    self.side(src, Source::Plain)?,
                    self.side(dst, Source::Plain)?,
                ])
            })?,
        };
        if query.choice == RouteChoice::Direct && route.kind == RouteKind::Staged {
            return Err(Error::new(
                ErrorKind::RouteImpossible,
                format!(
                    "there is no direct route from cuda:{src} to cuda:{dst}: {}; use the route auto or staged",
                    route.reason
                ),
            ));
        }
        Ok(route)
    }

    pub(super) fn side(&self, index: usize, source: Source) -> Result<Side> {
        let context = self.gpu(index)?.context.clone();
        Ok(Side { context, source })
    }

    /// The verdict on `link`, from a probe between `sides` if it is not known.
    pub(super) fn verdict(
        &self,
        link: Link,
        query: &mut RouteQuery<'_>,
        sides: impl FnOnce() -> Result<[Side; 2]>,
    ) -> Result<Arc<Route>> {
        if let Some((_, route)) = query.answers.iter().find(|(earlier, _)| *earlier == link) {
            return Ok(Arc::clone(route));
        }
        let probe = || {
            sides().map(|[src, dst]| Probe {
                src,
                dst,
                pulls: false,
            })
        };
        let route = self
            .verdicts
            .get_or_prove(link, (query.deadline, query.interrupt), probe)?;
        query.answers.push((link, Arc::clone(&route)));
        Ok(route)
    }

    /// The `peers` other than `owner`, each once, if all have a direct route to its plain memory.
    fn direct_peers(&self, owner: usize, peers: &[usize]) -> Result<Vec<usize>> {
        let (holder, mut others) = (self.device(owner)?, Vec::new());
        for &peer in peers {
            if self.device(peer)? != holder && !others.contains(&peer) {
                others.push(peer);
            }
        }
        for &peer in &others {
            let route = self.route(peer, owner, &mut RouteQuery::for_proof())?;
            if route.kind != RouteKind::Direct {
                return Err(refusal(peer, owner, &route.reason));
            }
        }
        Ok(others)
    }

    /// Proves that `peer` writes, and then reads, memory of `owner` from `source` exactly. The
    /// error comes with whether a test copy is still running.
    fn prove_access(
        &self,
        (peer, owner): (usize, usize),
        source: impl Fn() -> Source,
    ) -> Result<(), (Error, bool)> {
        let prove = |pulls| -> Result<_> {
            let (plain, held) = (self.side(peer, Source::Plain)?, self.side(owner, source())?);
            let (src, dst) = if pulls { (held, plain) } else { (plain, held) };
            Proof::start(Probe { src, dst, pulls }).wait(LONG_WAIT, None)
        };
        let refuse = |reason: &str, is_copying| Err((refusal(peer, owner, reason), is_copying));
        [false, true]
            .into_iter()
            .try_for_each(|pulls| match prove(pulls) {
                Ok(Some(ProbeResult::Works)) => Ok(()),
                Ok(Some(found)) => refuse(&found.reason(), matches!(found, ProbeResult::Hung)),
                Ok(None) => refuse("the check is still waiting for a busy GPU", true),
                Err(error) => Err((error, false)),
            })
    }
}

fn refusal(peer: usize, owner: usize, reason: &str) -> Error {
    Error::new(
        ErrorKind::RouteImpossible,
        format!(
            "cuda:{peer} cannot use a pool on cuda:{owner}: {reason}; leave it out, and move tensors to it instead"
        ),
    )
}

/// The devices of `peers`, once it is proved that they write and read mapped memory of the GPU
/// `owner` exactly. The rest is as for [`Mover::share_pool`].
pub fn prove_mapped_access(mover: &Mover, owner: usize, peers: &[usize]) -> Result<Vec<Device>> {
    let devices = mover.devices()?;
    let prove = |peer| {
        let device = devices.device(peer)?;
        let proved = devices.prove_access((peer, owner), || Source::Mapped(device));
        proved.map(|()| device).map_err(|(error, _)| error)
    };
    devices
        .direct_peers(owner, peers)?
        .into_iter()
        .map(prove)
        .collect()
}

impl Mover {
    /// Lets the GPUs `peers` reach `pool`'s memory too, once it is proved that they write and read it
    /// exactly. That turns on their peer access to the pool's GPU, as a direct move does.
    ///
    /// Where the link is missing or broken, it fails with
    /// [`RouteImpossible`](ErrorKind::RouteImpossible) and the pool stays as it was, except that a
    /// test copy which hangs keeps its access.
    pub fn share_pool(&self, pool: &Pool, peers: &[usize]) -> Result<()> {
        let devices = self.devices()?;
        let owner = devices.index_of(pool.device()).ok_or_else(|| {
            Error::argument(format!(
                "{pool:?} is on none of this mover's GPUs; make it from `Mover::context`"
            ))
        })?;
        // A peer that has access already is proved too: it may have got it with no proof.
        let (before, others) = (pool.accessors()?, devices.direct_peers(owner, peers)?);
        let with = |more: &[usize]| -> Result<Vec<Device>> {
            let more = more.iter().map(|&peer| devices.device(peer));
            before.iter().copied().map(Ok).chain(more).collect()
        };
        pool.set_accessors(&with(&others)?)?;
        let source = || Source::Pool {
            pool: pool.clone(),
            _owner: None,
        };
        for peer in others {
            if let Err((failure, is_copying)) = devices.prove_access((peer, owner), source) {
                pool.set_accessors(&with(is_copying.then_some(peer).as_slice())?)?;
                return Err(failure);
            }
        }
        Ok(())
    }
}
