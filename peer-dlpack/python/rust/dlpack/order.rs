//! Which streams one call must follow. The library's [`internal::Order`] does the ordering.

use cuda_safe::internal::has_work;
use cuda_safe::{Cuda, RawStream, StreamRef};
use peer_dlpack::{Device, Mover, Options, RouteChoice, Tensor, internal};
use pyo3::prelude::*;
use smallvec::smallvec;

use super::frameworks;
use crate::Few;
use crate::args::device::gpu_of;
use crate::args::stream::{self, Foreign, Named};
use crate::runtime::error::OrRaise;
use crate::runtime::interpreter::released;
use crate::runtime::mover;
use crate::runtime::signals::tolerate;

/// Who may have queued work on memory whose producer names no stream.
#[derive(Clone, Copy, PartialEq)]
pub enum Users {
    /// PyTorch and CuPy, on their current streams.
    Frameworks,
    /// They, and any other library, on the legacy default stream.
    Anyone,
}

impl Users {
    /// Their streams on `gpu` that hold work, or for a move that `is_captured` are captured too.
    pub fn busy_streams(
        self,
        py: Python<'_>,
        gpu: usize,
        is_captured: bool,
    ) -> PyResult<Vec<Foreign>> {
        let legacy = (self == Self::Anyone).then_some(RawStream::LEGACY);
        let (mut seen, mut busy) = (Few::new(), Vec::new());
        for raw in frameworks::current_streams(py, gpu)?.chain(legacy) {
            if !seen.contains(&raw) {
                seen.push(raw);
                for stream in stream::all_named(py, gpu, raw)? {
                    let counts = match is_captured {
                        true => {
                            stream.as_raw() != RawStream::LEGACY
                                && stream.is_capturing().or_raise()?
                        }
                        false => has_work(&stream).or_raise()?,
                    };
                    if counts {
                        busy.push(stream);
                    }
                }
            }
        }
        Ok(busy)
    }
}

/// The streams of one call, and what has been asked to find them.
pub struct Order {
    pub streams: internal::Order<'static>,
    /// The GPUs on which these users' streams have been followed.
    followed: Few<(usize, Users)>,
    /// The default stream that a call with no GPU tensor named, until a tensor gives it GPUs.
    unplaced: Option<RawStream>,
    /// The driver, or none if it has not been started, once that has been asked.
    driver: Option<Option<Cuda>>,
    /// Whether signal handlers run during the move, and can end it.
    is_interruptible: bool,
}

impl Order {
    pub fn empty() -> PyResult<Self> {
        Ok(Self {
            streams: internal::Order::new(mover::get()?),
            followed: Few::new(),
            unplaced: None,
            driver: None,
            is_interruptible: true,
        })
    }

    pub fn uninterruptible(mut self) -> Self {
        self.is_interruptible = false;
        self
    }

    /// Orders on a `stream` argument. A default stream is that of `dst`, or else of the sources.
    pub fn new(
        py: Python<'_>,
        named: Option<Named>,
        dst: Device,
        sources: impl Iterator<Item = Device>,
    ) -> PyResult<Self> {
        let mut order = Self::empty()?;
        let mut gpus = Few::from_iter(gpu_of(dst));
        for gpu in sources.filter_map(gpu_of) {
            if !gpus.contains(&gpu) {
                gpus.push(gpu);
            }
        }
        if !gpus.is_empty() {
            // The move is about to start the driver, and will report a failure itself.
            order.driver = Some(tolerate(py, mover::cuda(py))?);
        }
        match named {
            Some(Named { raw, gpu: None }) if raw.is_default() && gpu_of(dst).is_none() => {
                order.unplaced = Some(raw);
                order.place_on(py, &gpus)?;
            }
            Some(named) => order.add_caller(py, named.locate(py, &gpus)?)?,
            None => {}
        }
        Ok(order)
    }

    /// With only host tensors, a default stream is that of each GPU that reaches one.
    pub fn place_default_stream(&mut self, py: Python<'_>, tensor: &Tensor) -> PyResult<()> {
        if self.unplaced.is_none() {
            return Ok(());
        }
        let gpus = self.gpus_of(py, tensor)?;
        self.place_on(py, &gpus)
    }

    fn place_on(&mut self, py: Python<'_>, gpus: &[usize]) -> PyResult<()> {
        let Some(raw) = self.unplaced.take_if(|_| !gpus.is_empty()) else {
            return Ok(());
        };
        (gpus.iter()).try_for_each(|&gpu| self.add_caller(py, stream::borrow(py, gpu, raw)?))
    }

    fn add_caller(&mut self, py: Python<'_>, caller: Foreign) -> PyResult<()> {
        // A green context's default stream may as well have been meant as the primary context's.
        if caller.as_raw() == RawStream::LEGACY && !caller.context().is_primary() {
            let primary = mover::context(py, caller.device().ordinal())?.default_stream();
            self.follow(primary)?;
        }
        self.streams.add_caller(caller).or_raise()
    }

    /// The stream that producers on `gpu` should order behind their work.
    pub fn stream_on(&mut self, py: Python<'_>, gpu: usize) -> PyResult<&StreamRef> {
        mover::context(py, gpu)?;
        self.streams.stream_on(gpu).or_raise()
    }

    /// Starts the move after the work on a producer's stream.
    pub fn follow(&mut self, producer: Foreign) -> PyResult<()> {
        self.streams.follow(producer).or_raise()
    }

    /// Starts the move after the work that `users` may have queued on `tensor`.
    pub fn follow_users(&mut self, py: Python<'_>, tensor: &Tensor, users: Users) -> PyResult<()> {
        for gpu in self.gpus_of(py, tensor)? {
            if !self.followed.contains(&(gpu, users)) {
                self.followed.push((gpu, users));
                let mut streams = users
                    .busy_streams(py, gpu, self.streams.is_captured())?
                    .into_iter();
                streams.try_for_each(|it| self.follow(it))?;
            }
        }
        Ok(())
    }

    /// The GPUs whose streams may hold work on `tensor`.
    pub fn gpus_of(&mut self, py: Python<'_>, tensor: &Tensor) -> PyResult<Few<usize>> {
        if let Some(gpu) = gpu_of(tensor.device()) {
            return Ok(smallvec![gpu]);
        }
        let driver = match self.driver {
            Some(driver) => driver,
            None => *self.driver.insert(frameworks::started_driver(py)?),
        };
        driver.map_or(Ok(Few::new()), |cuda| {
            frameworks::gpus_that_reach(cuda, tensor)
        })
    }

    /// Runs a move without the GIL. It blocks if `blocks`, or if the caller gave no stream.
    pub fn run<T: Send>(
        &self,
        py: Python<'_>,
        route: RouteChoice,
        blocks: bool,
        work: impl FnOnce(&Mover, &Options<'_>) -> peer_dlpack::Result<T> + Send,
    ) -> PyResult<T> {
        let mover = mover::get()?;
        released(py, |interrupted| {
            let mut options = self.streams.apply(Options::new().route(route));
            if self.is_interruptible {
                options = options.interrupt(interrupted);
            }
            work(mover, &if blocks { options.blocking() } else { options })
        })
    }
}
