//! The limits of a launch, and occupancy.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use cuda_sys_lazy::sys::*;

use crate::Check;
use crate::common::*;

const MAX_DYNAMIC_SHARED: CUfunction_attribute = CUfunction_attribute(8);

const BOUNDED_PTX: &CStr = c"
.version 7.0
.target sm_75
.address_size 64
.visible .entry at_most() .maxntid 64, 1, 1 { ret; }
.visible .entry exactly() .reqntid 64, 1, 1 { ret; }
";

/// A launch of `add_u32` that touches nothing, or of a kernel with no parameters.
#[derive(Clone, Copy, Default)]
struct Shape {
    grid: u32,
    block: u32,
    shared: u32,
    cooperative: bool,
    cluster: u32,
}

impl Shape {
    fn new(grid: u32, block: u32) -> Self {
        Self {
            grid,
            block,
            ..Self::default()
        }
    }

    fn with_config<T>(self, body: impl FnOnce(&CUlaunchConfig) -> T) -> T {
        let mut attributes = [CUlaunchAttribute::default(); 2];
        if self.cooperative {
            attributes[0].id = CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
            attributes[0].value.cooperative = 1;
        }
        if self.cluster > 0 {
            let mut cluster = CUlaunchAttributeValue_clusterDim::default();
            (cluster.x, cluster.y, cluster.z) = (self.cluster, 1, 1);
            attributes[1].id = CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
            attributes[1].value.clusterDim = cluster;
        }
        let mut config = CUlaunchConfig::default();
        (config.gridDimX, config.gridDimY, config.gridDimZ) = (self.grid, 1, 1);
        (config.blockDimX, config.blockDimY, config.blockDimZ) = (self.block, 1, 1);
        config.sharedMemBytes = self.shared;
        (config.attrs, config.numAttrs) = (attributes.as_mut_ptr(), 2);
        body(&config)
    }

    fn launch(self, gpu: Gpu, function: CUfunction) -> u32 {
        let mut zero = 0_u64;
        let mut parameters = [(&raw mut zero).cast::<c_void>(); 3];
        self.with_config(|config| {
            status!(gpu.cuLaunchKernelEx(config, function, parameters.as_mut_ptr(), null_mut()))
        })
    }
}

fn add(gpu: Gpu) -> CUfunction {
    gpu.function(gpu.module(ADD_PTX), c"add_u32")
}

fn resident(gpu: Gpu, function: CUfunction, threads: i32, shared: usize) -> i32 {
    get!(gpu.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, threads, shared))
}

pub fn limits(gpu: Gpu, check: &Check) {
    let (add, opt_in) = (add(gpu), gpu.attribute(97));
    let with_shared = |shared| {
        Shape {
            shared,
            ..Shape::new(1, 32)
        }
        .launch(gpu, add)
    };
    let allowed = || -> i32 { get!(gpu.cuFuncGetAttribute(MAX_DYNAMIC_SHARED, add)) };
    let allow = |bytes| status!(gpu.cuFuncSetAttribute(add, MAX_DYNAMIC_SHARED, bytes));
    check.equal("dynamic shared memory at first", allowed(), 48 << 10);
    check.equal(
        "48 KiB, and a byte more",
        [0, 1].map(|it| with_shared((48 << 10) + it)),
        [0, 1],
    );
    check.equal(
        "allowing too much, and the most",
        [1, 0].map(|it| allow(opt_in + it)),
        [1, 0],
    );
    check.equal("reading that back", allowed(), opt_in);
    check.equal(
        "the most, and a byte more",
        [0, 1].map(|it| with_shared(opt_in as u32 + it)),
        [0, 1],
    );
    check.equal(
        "setting a read-only attribute",
        status!(gpu.cuFuncSetAttribute(add, CUfunction_attribute(0), 32)),
        1,
    );
    check.equal(
        "a cache preference",
        status!(gpu.cuFuncSetCacheConfig(add, CUfunc_cache(1))),
        0,
    );
    check.equal("an empty grid", Shape::new(0, 32).launch(gpu, add), 1);

    let module = gpu.module(BOUNDED_PTX);
    let (at_most, exactly) = (
        gpu.function(module, c"at_most"),
        gpu.function(module, c"exactly"),
    );
    let threads: i32 = get!(gpu.cuFuncGetAttribute(CUfunction_attribute(0), at_most));
    check.equal("the threads of .maxntid 64", threads, 64);
    let by_block = |function| [32, 64, 128].map(|block| Shape::new(1, block).launch(gpu, function));
    check.equal(
        "32, 64 and 128 threads under .maxntid",
        by_block(at_most),
        [0, 0, 1],
    );
    check.equal("and under .reqntid", by_block(exactly), [1, 0, 1]);

    let most = (resident(gpu, add, 256, 0) * gpu.attribute(16)) as u32;
    let cooperative = |grid| {
        Shape {
            cooperative: true,
            ..Shape::new(grid, 256)
        }
        .launch(gpu, add)
    };
    check.equal(
        "a cooperative grid that fits, and a block more",
        [most, most + 1].map(cooperative),
        [0, 720],
    );
    let by_own_call = |grid| {
        status!(gpu.cuLaunchCooperativeKernel(
            at_most,
            grid,
            1,
            1,
            64,
            1,
            1,
            0,
            null_mut(),
            null_mut()
        ))
    };
    check.equal(
        "cuLaunchCooperativeKernel",
        [1, 1 << 20].map(by_own_call),
        [0, 720],
    );

    let memory = gpu.alloc(4);
    gpu.fill(memory, 0, 4, null_mut());
    let (mut buffer, mut size) = ([memory, 5 << 32 | 1], 16_usize);
    let mut extra = [
        CU_LAUNCH_PARAM_BUFFER_POINTER,
        buffer.as_mut_ptr().cast(),
        CU_LAUNCH_PARAM_BUFFER_SIZE,
        (&raw mut size).cast(),
        CU_LAUNCH_PARAM_END,
    ];
    ok!(gpu.cuLaunchKernel(
        add,
        1,
        1,
        1,
        1,
        1,
        1,
        0,
        null_mut(),
        null_mut(),
        extra.as_mut_ptr()
    ));
    check.equal(
        "parameters in one buffer",
        gpu.download(memory, 1, null_mut()),
        vec![5],
    );
}

pub fn occupancy(gpu: Gpu, check: &Check) {
    let add = add(gpu);
    let [multiprocessors, threads, shared, blocks, reserved] =
        [16, 39, 81, 106, 111].map(|it| gpu.attribute(it));
    check.unpromised(
        "the device's figures",
        [shared, gpu.attribute(97), blocks, reserved],
        [228 << 10, 227 << 10, 32, 1024],
    );
    check.equal("small blocks", resident(gpu, add, 32, 0), blocks);
    check.equal(
        "threads count in whole warps",
        resident(gpu, add, 225, 0),
        threads / 256,
    );
    check.equal(
        "shared memory",
        resident(gpu, add, 32, 32 << 10),
        shared / ((32 << 10) + reserved),
    );
    check.unpromised(
        "more shared memory than is allowed",
        resident(gpu, add, 32, 64 << 10),
        0,
    );
    check.unpromised("too many threads", resident(gpu, add, 2048, 0), 0);

    unsafe extern "system" fn shared_for(threads: i32) -> usize {
        if threads > 128 { 1 << 20 } else { 0 }
    }
    let best = |shared_for, limit| {
        let (mut grid, mut block) = (0, 0);
        ok!(gpu.cuOccupancyMaxPotentialBlockSize(&mut grid, &mut block, add, shared_for, 0, limit));
        (grid, block)
    };
    let filling = |block| (threads / block * multiprocessors, block);
    check.equal("the best block up to 256", best(None, 256), filling(256));
    check.equal(
        "the best block whose memory fits",
        best(Some(shared_for), 0),
        filling(128),
    );
    let room: usize = get!(gpu.cuOccupancyAvailableDynamicSMemPerBlock(add, 8, 32));
    check.holds(
        "some memory is left for 8 blocks",
        (1..=shared as usize / 8).contains(&room),
    );
    check.unpromised(
        "blocks with that memory, and with more",
        [0, 128].map(|it| resident(gpu, add, 32, room + it)),
        [8, 7],
    );
}

pub fn clusters(gpu: Gpu, check: &Check) {
    check.unpromised("cluster launches", gpu.attribute(120), 1);
    if gpu.attribute(120) == 0 {
        return;
    }
    let add = add(gpu);
    let shape = |grid, cluster| Shape {
        cluster,
        ..Shape::new(grid, 128)
    };
    check.equal(
        "clusters that divide the grid",
        shape(8, 4).launch(gpu, add),
        0,
    );
    check.equal("and that do not", shape(6, 4).launch(gpu, add), 912);
    check.equal("a cluster of 16", shape(16, 16).launch(gpu, add), 912);
    let largest = || -> i32 {
        shape(16, 0).with_config(|it| get!(gpu.cuOccupancyMaxPotentialClusterSize(add, it)))
    };
    check.equal("the largest portable cluster", largest(), 8);
    let clusters: i32 =
        shape(8, 4).with_config(|it| get!(gpu.cuOccupancyMaxActiveClusters(add, it)));
    let blocks = resident(gpu, add, 128, 0) * gpu.attribute(16);
    check.holds(
        "resident clusters are resident blocks",
        (1..=blocks / 4).contains(&clusters),
    );
    ok!(gpu.cuFuncSetAttribute(add, CUfunction_attribute(14), 1));
    check.unpromised(
        "with larger ones allowed",
        (largest(), shape(16, 16).launch(gpu, add)),
        (16, 0),
    );
    ok!(gpu.cuCtxSynchronize());
}
