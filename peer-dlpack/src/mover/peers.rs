//! The routes between a mover's GPUs, and the proofs behind them.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use cuda_safe::Pool;
use cuda_safe::internal::Interrupt;
use smallvec::SmallVec;

use super::{DeviceSet, Mover};
use crate::error::{Error, ErrorKind, Result};
use crate::route::{Link, Probe, ProbeResult, Proof, Route, RouteChoice, RouteKind, Side};

/// How long a move waits for a proof before it takes the staged route for now.
const SHORT_WAIT: Duration = Duration::from_secs(3);
/// How long a call waits that has no use for the staged route.
const LONG_WAIT: Duration = Duration::from_secs(30);

/// One call's questions about routes.
pub(super) struct RouteQuery<'a> {
    choice: RouteChoice,
    deadline: Duration,
    interrupt: Interrupt<'a>,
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
                Ok([self.side(src, None)?, self.side(dst, None)?])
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

    pub(super) fn side(&self, index: usize, pool: Option<Pool>) -> Result<Side> {
        Ok(Side {
            context: self.gpu(index)?.context.clone(),
            pool,
            _pool_owner: None,
        })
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

    /// What the peer's writes to `pool`, and then its reads, find. None if that takes too long.
    fn prove_pool(&self, pool: &Pool, owner: usize, peer: usize) -> Result<Option<ProbeResult>> {
        let prove = |pulls| -> Result<_> {
            let plain = self.side(peer, None)?;
            let pooled = self.side(owner, Some(pool.clone()))?;
            let (src, dst) = if pulls {
                (pooled, plain)
            } else {
                (plain, pooled)
            };
            Proof::start(Probe { src, dst, pulls }).wait(LONG_WAIT, None)
        };
        match prove(false)? {
            Some(ProbeResult::Works) => prove(true),
            result => Ok(result),
        }
    }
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
        let refusal = |peer: usize, reason: &str| {
            Error::new(
                ErrorKind::RouteImpossible,
                format!(
                    "cuda:{peer} cannot use a pool on cuda:{owner}: {reason}; leave it out, and move tensors to it instead"
                ),
            )
        };
        let before = pool.accessors()?;
        // A peer that has access already is proved too: it may have got it with no proof.
        let (mut accessors, mut others) = (before.clone(), Vec::new());
        for &peer in peers {
            let device = devices.device(peer)?;
            if device != pool.device() && !others.contains(&peer) {
                accessors.push(device);
                others.push(peer);
            }
        }
        for &peer in &others {
            let route = devices.route(peer, owner, &mut RouteQuery::for_proof())?;
            if route.kind != RouteKind::Direct {
                return Err(refusal(peer, &route.reason));
            }
        }
        pool.set_accessors(&accessors)?;
        for &peer in &others {
            let (failure, is_copying) = match devices.prove_pool(pool, owner, peer) {
                Ok(Some(ProbeResult::Works)) => continue,
                Ok(Some(found)) => (
                    refusal(peer, &found.reason()),
                    matches!(found, ProbeResult::Hung),
                ),
                Ok(None) => (
                    refusal(peer, "the check is still waiting for a busy GPU"),
                    true,
                ),
                Err(error) => (error, false),
            };
            let kept = is_copying.then(|| devices.device(peer)).transpose()?;
            pool.set_accessors(&[&before[..], kept.as_slice()].concat())?;
            return Err(failure);
        }
        Ok(())
    }
}
