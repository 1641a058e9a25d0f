//! Launch shapes, kernels' attributes and parameters, modules' variables and logs, and limits.

use cuda_safe::sys::{CUdevice_attribute as Device, CUfunction_attribute as Attribute, CUlimit};
use cuda_safe::{DeviceBuffer, ErrorKind, Kernel, LaunchShape, Module, Result};

use crate::common::{ADD_PTX, Lab, add, add_kernel, refused, soon};

const INVALID: ErrorKind = ErrorKind::InvalidArgument;

fn load_shared(lab: &Lab) -> Result<Module> {
    if let Some(machine) = lab.simulator() {
        machine.register_kernel("touch_shared", &[], |_| ());
    }
    lab.context.load_ptx(include_str!("../common/shared.ptx"))
}

fn add_one(
    lab: &Lab,
    kernel: &Kernel,
    data: &mut DeviceBuffer<u32>,
    shape: LaunchShape,
) -> Result<()> {
    let count = data.len() as u32;
    let work = lab.stream.work().arg_mut(data).value(count).value(1_u32);
    // SAFETY: these are the kernel's parameters, and it stays within `count`.
    unsafe { work.launch(kernel, shape) }
}

#[test]
fn a_launch_may_ask_for_all_the_shared_memory_that_the_gpu_has() -> Result<()> {
    let lab = Lab::new();
    let kernel = load_shared(&lab)?.kernel("touch_shared")?;
    let most = Device::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN;
    let most = lab.context.device().attribute(most)? as u32;
    let launch = |bytes| {
        let shape = LaunchShape::linear(1, 32).with_shared_bytes(bytes);
        // SAFETY: the kernel has no parameter, and reads only its shared memory.
        unsafe { lab.stream.work().launch(&kernel, shape) }
    };
    let limit = Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
    [4, most, 49 << 10].into_iter().try_for_each(launch)?;
    assert_eq!(kernel.attribute(limit)? as u32, most);
    kernel.set_attribute(limit, 8)?;
    launch(most)?;
    refused(launch(most + 1), INVALID, &["touch_shared", "too many"]);
    assert_eq!(kernel.max_active_blocks(32, most)?, 1);
    lab.stream.synchronize()
}

#[test]
fn a_cooperative_launch_must_fit_the_gpu_at_once() -> Result<()> {
    let lab = Lab::new();
    let (kernel, mut data) = (add_kernel(&lab.context)?, lab.stream.alloc_zeroed(99)?);
    let processors = Device::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
    let processors = lab.context.device().attribute(processors)? as u32;
    let (blocks, threads) = kernel.best_occupancy(0)?;
    assert_eq!(blocks, processors * kernel.max_active_blocks(threads, 0)?);
    let shape = |blocks| LaunchShape::linear(blocks, threads).cooperative();
    add_one(&lab, &kernel, &mut data, shape(blocks))?;
    let too_many = add_one(&lab, &kernel, &mut data, shape(blocks + 1));
    refused(too_many, INVALID, &["max_active_blocks"]);
    let too_wide = add_one(&lab, &kernel, &mut data, LaunchShape::linear(1, 1025));
    refused(too_wide, INVALID, &["1025", "limits"]);
    assert!(
        lab.simulator()
            .is_none_or(|it| it.take_violations().len() == 1)
    );
    assert_eq!(lab.stream.to_vec(&data)?, [1; 99]);
    Ok(())
}

#[test]
fn clusters_must_divide_the_grid() -> Result<()> {
    let lab = Lab::new();
    let (kernel, mut data) = (add_kernel(&lab.context)?, lab.stream.alloc_zeroed(99)?);
    let shape = |blocks| LaunchShape::linear(blocks, 32).with_cluster([2, 1, 1]);
    let launched = add_one(&lab, &kernel, &mut data, shape(4));
    let has_clusters = lab.context.device().compute_capability()?.0 >= 9;
    assert_eq!(launched.is_ok(), has_clusters, "{launched:?}");
    if has_clusters {
        assert!(kernel.max_active_clusters(shape(4))? > 0);
        refused(
            add_one(&lab, &kernel, &mut data, shape(5)),
            INVALID,
            &["divides"],
        );
    }
    assert_eq!(lab.stream.to_vec(&data)?, [u32::from(has_clusters); 99]);
    Ok(())
}

#[test]
fn arguments_are_checked_where_the_driver_can_tell() -> Result<()> {
    let lab = Lab::new();
    let (kernel, mut data) = (
        add_kernel(&lab.context)?,
        lab.stream.alloc_zeroed::<u32>(4)?,
    );
    let shape = LaunchShape::linear(1, 4);
    // SAFETY: both are refused.
    unsafe {
        let too_few = lab.stream.work().arg_mut(&mut data).value(4_u32);
        refused(
            too_few.launch(&kernel, shape),
            INVALID,
            &["add_u32", "[8, 4, 4]", "[8, 4]"],
        );
        let too_wide = lab
            .stream
            .work()
            .arg_mut(&mut data)
            .value(4_usize)
            .value(1_u32);
        refused(too_wide.launch(&kernel, shape), INVALID, &["[8, 8, 4]"]);
    }
    assert_eq!(lab.stream.to_vec(&data)?, [0; 4]);

    let old = Lab::simulated("version=12.0");
    let mut data = old.stream.alloc_zeroed(4)?;
    add(&old.stream, &add_kernel(&old.context)?, &mut data, 1)?;
    assert_eq!(old.stream.to_vec(&data)?, [1; 4]);
    Ok(())
}

#[test]
fn a_load_error_has_the_compilers_log() {
    let lab = Lab::new();
    let unclosed = ADD_PTX.trim_end().trim_end_matches('}');
    refused(
        lab.context.load_ptx(unclosed),
        INVALID,
        &["cuModuleLoadData", "compiler reports", "line"],
    );
}

#[test]
fn a_variable_has_one_buffer_which_keeps_its_module() -> Result<()> {
    let lab = Lab::new();
    let module = load_shared(&lab)?;
    let mut table = module.global::<u32>("table")?;
    refused(
        module.global::<u32>("table"),
        INVALID,
        &["table", "already"],
    );
    refused(module.global::<u32>("odd"), INVALID, &["6 bytes"]);
    refused(module.global::<u8>("missing"), INVALID, &["name"]);
    assert_eq!(module.global::<u16>("odd")?.len(), 3);
    lab.stream.fill(&mut table.slice_mut(..2)?, 9)?;
    drop(table);
    assert!(soon(|| module.global::<u32>("table").is_ok()));
    let table = module.global::<u32>("table")?;
    drop(module);
    lab.cuda.reclaim()?;
    assert_eq!(lab.stream.to_vec(&table)?, [9, 9, 3, 4]);
    Ok(())
}

#[test]
fn a_limit_can_be_raised() -> Result<()> {
    let lab = Lab::new();
    let (context, heap) = (
        lab.context.device().create_context()?,
        CUlimit::CU_LIMIT_MALLOC_HEAP_SIZE,
    );
    let wanted = 2 * context.limit(heap)?;
    context.set_limit(heap, wanted)?;
    assert!(context.limit(heap)? >= wanted);
    Ok(())
}
