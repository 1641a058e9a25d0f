//! A mover on a machine with at least two devices.

use std::sync::OnceLock;
use std::thread;

use cuda_sim::{Machine, Rig};
use peer_dlpack::cuda_safe::internal::Kind;
use peer_dlpack::cuda_safe::{Context, Cuda, Stream};
use peer_dlpack::{Builder, Device, Mover, Options, Route, Tensor};

use super::{Block, Place, View, Way, assert_same, blocking, pattern, pause, soon};

/// Declare it first. On the simulator, dropping it fails the test on any violation or leak.
pub struct World {
    pub mover: Mover,
    pub cuda: Cuda,
    stand_ins: Option<Vec<Context>>,
    /// The test's own, to fill and read memory.
    streams: [OnceLock<Stream>; 2],
    host: Host,
}

enum Host {
    Rig(Rig),
    Machine(Machine),
}

impl World {
    /// The simulator, or one real GPU on which two contexts stand in for two devices.
    pub fn new() -> Self {
        static REAL: OnceLock<Vec<Context>> = OnceLock::new();
        let rig = Rig::new();
        let cuda = Cuda::with_driver(rig.driver()).unwrap();
        let open = || {
            let gpu = cuda.device(0).unwrap();
            vec![
                gpu.primary_context().unwrap(),
                gpu.create_context().unwrap(),
            ]
        };
        let is_real = rig.machine().is_none();
        let stand_ins = is_real.then(|| REAL.get_or_init(open).clone());
        Self::on(cuda, stand_ins, Host::Rig(rig))
    }

    /// Two real GPUs. A pass on the simulator would be mistaken for a pass on them.
    pub fn with_two_gpus() -> Self {
        let rig = Rig::new();
        assert!(rig.machine().is_none(), "set CUDA_TEST_GPU=1");
        let cuda = Cuda::with_driver(rig.driver()).unwrap();
        assert!(cuda.device_count() >= 2, "this test needs two GPUs");
        Self::on(cuda, None, Host::Rig(rig))
    }

    pub fn simulated(spec: &str) -> Self {
        let machine = Machine::new(spec).unwrap();
        let cuda = Cuda::with_driver(machine.driver()).unwrap();
        Self::on(cuda, None, Host::Machine(machine))
    }

    fn on(cuda: Cuda, stand_ins: Option<Vec<Context>>, host: Host) -> Self {
        Self {
            mover: builder(cuda, &stand_ins).build().unwrap(),
            cuda,
            stand_ins,
            streams: Default::default(),
            host,
        }
    }

    pub fn limited_to(self, pinned_limit: usize) -> Self {
        self.mover.set_pinned_limit(pinned_limit).unwrap();
        self
    }

    /// Loading kernels waits for a stalled stream, so tests that stall one do that first.
    pub fn warm(self) -> Self {
        let gpus = [Device::Cuda(0), Device::Cuda(1)];
        self.mover.warm_up(&gpus).unwrap();
        self
    }

    /// For another mover on the same devices.
    pub fn builder(&self) -> Builder {
        builder(self.cuda, &self.stand_ins)
    }

    pub fn simulator(&self) -> Option<&Machine> {
        self.host.machine()
    }

    pub fn machine(&self) -> &Machine {
        self.simulator().expect("this test needs the simulator")
    }

    /// Runs the work that nothing holds back, and the releases that follow it.
    pub fn let_work_run(&self) {
        self.simulator().map_or_else(pause, Machine::run_ready);
        self.cuda.release_queue().collect(Kind::Owner);
        assert!(soon(
            || self.cuda.release_queue().bytes(|it| it.is_running) == 0
        ));
    }

    /// How many traced calls have a name that starts so.
    pub fn calls(&self, prefix: &str) -> usize {
        let calls = self.machine().calls();
        calls.iter().filter(|c| c.name.starts_with(prefix)).count()
    }

    pub fn route(&self, src: usize, dst: usize) -> Route {
        let (src, dst) = (Device::Cuda(src), Device::Cuda(dst));
        self.mover.route(src, dst, &blocking()).unwrap()
    }

    pub fn context(&self, gpu: usize) -> &Context {
        self.own_stream(gpu).context()
    }

    pub fn new_stream(&self, gpu: usize) -> Stream {
        self.context(gpu).create_stream().unwrap()
    }

    pub fn own_stream(&self, gpu: usize) -> &Stream {
        self.streams[gpu].get_or_init(|| {
            let context = match &self.stand_ins {
                Some(contexts) => contexts[gpu].clone(),
                None => self.cuda.device(gpu).unwrap().primary_context().unwrap(),
            };
            context.create_stream().unwrap()
        })
    }

    /// A block that holds `pattern(len, seed)`.
    pub fn block(&self, place: Place, len: usize, seed: u64) -> Block<'_> {
        Block::holding(self, place, &pattern(len, seed))
    }

    /// A tensor that owns `bytes`, with one axis.
    pub fn tensor(&self, place: Place, bytes: &[u8]) -> Tensor {
        Block::holding(self, place, bytes).view(&View::bytes(bytes.len()))
    }

    /// Moves a pattern, and compares every byte.
    #[track_caller]
    pub fn assert_moves(&self, way @ (from, to, route): Way, len: usize) {
        let (src, dst) = (self.block(from, len, 1), self.block(to, len, 2));
        let options = Options::new().route(route);
        let moved = self.mover.copy(&mut dst.whole(), &src.whole(), &options);
        moved.unwrap_or_else(|error| panic!("{way:?}: {error}"));
        assert_same(&dst.read(), &pattern(len, 1), way);
    }

    /// The bytes of a dense tensor as they are now. It waits for no pending move.
    pub fn peek(&self, tensor: &Tensor) -> Vec<u8> {
        self.read(tensor.device(), tensor.address(), tensor.byte_len())
    }

    pub fn read(&self, device: Device, address: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.copy(device, bytes.as_mut_ptr() as u64, address, len);
        bytes
    }

    pub(super) fn copy(&self, device: Device, dst: u64, src: u64, len: usize) {
        match device {
            _ if len == 0 => {}
            Device::Cuda(gpu) => {
                // SAFETY: callers pass live memory, and the copy ends before they go on.
                unsafe { self.own_stream(gpu).copy_raw(dst, src, len) }.unwrap();
                self.own_stream(gpu).synchronize().unwrap();
            }
            // SAFETY: callers pass live host memory.
            _ => unsafe { (dst as *mut u8).copy_from(src as *const u8, len) },
        }
    }
}

fn builder(cuda: Cuda, stand_ins: &Option<Vec<Context>>) -> Builder {
    let builder = Mover::builder().cuda(cuda);
    match stand_ins {
        Some(contexts) => builder.contexts(contexts.clone()),
        None => builder,
    }
}

impl Host {
    fn machine(&self) -> Option<&Machine> {
        match self {
            Self::Rig(rig) => rig.machine(),
            Self::Machine(machine) => Some(machine),
        }
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if thread::panicking() {
            return;
        }
        let is_healthy = self.mover.synchronize().is_ok();
        assert!(is_healthy || self.simulator().is_some(), "the GPU faulted");
    }
}

impl Drop for Host {
    /// Other threads may still be releasing things, which the machine would report as leaks.
    fn drop(&mut self) {
        if let Some(machine) = self.machine().filter(|_| !thread::panicking()) {
            let mut polls = 0..1000;
            soon(|| machine.live().active_devices.is_empty() || polls.next().is_none());
        }
    }
}
