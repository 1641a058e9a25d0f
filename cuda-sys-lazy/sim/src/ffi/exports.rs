//! Every modelled export, by its exact name.

use std::ffi::{c_char, c_void};

use cuda_sys_lazy::sys::{CUDA_MEMCPY2D, CUDA_MEMCPY3D_PEER, CUlaunchConfig};

use super::arguments::{In, Out, Traced};
use super::dispatch::{LIBRARY, LIBRARY_PER_THREAD, Thunk, dispatch};
use super::resolve::proc_address;
use crate::api::Form::{Legacy, V2};
use crate::api::Mode::{Async, Sync};
use crate::api::{
    AccessDescription, AllocationProperties, End, JitOptions, LaunchConfig, Location,
    PoolProperties, RawMemOp, SharedForBlock,
};
use crate::graph::{CaptureInfo, UpdateResult};
use crate::handle::Handle;
use crate::memory::Origin;
use crate::work::{HostFunction, StreamCallback};

exports! { |s, slot|
    cuInit(flags: u32) => s.init(flags);
    cuDriverGetVersion(out: Out<i32>) => out.set(s.spec.version);
    cuGetProcAddress [11030] (name: In<u8>, out: Out<*const c_void>, version: i32, flags: u64)
        => proc_address((&s.spec, slot), name, out, version, flags, Out::UNWANTED);
    cuGetProcAddress_v2 [12000] (name: In<u8>, out: Out<*const c_void>, version: i32, flags: u64, result: Out<u32>)
        => proc_address((&s.spec, slot), name, out, version, flags, result);
    cuGetErrorName(status: u32, out: Out<*const c_char>) => s.error_name(status, out);
    cuGetErrorString(status: u32, out: Out<*const c_char>) => s.error_name(status, out);

    cuDeviceGetCount(out: Out<i32>) => out.set(s.devices.len() as i32);
    cuDeviceGet(out: Out<i32>, ordinal: i32) => out.set(s.ordinal(ordinal)? as i32);
    cuDeviceGetName(out: Out<u8>, capacity: i32, device: i32) => s.device_name(out, capacity, device);
    cuDeviceGetUuid(out: Out<[u8; 16]>, device: i32) => s.device_uuid(out, device);
    cuDeviceGetUuid_v2 [11040] (out: Out<[u8; 16]>, device: i32) => s.device_uuid(out, device);
    cuDeviceGetPCIBusId(out: Out<u8>, capacity: i32, device: i32) => s.device_bus_id(out, capacity, device);
    cuDeviceGetByPCIBusId(out: Out<i32>, id: In<u8>) => s.device_by_bus_id(out, id);
    cuDeviceGetAttribute(out: Out<i32>, attribute: u32, device: i32) => s.device_attribute(out, attribute, device);
    cuDeviceTotalMem_v2(out: Out<u64>, device: i32) => s.ordinal(device).and_then(|_| out.set(s.spec.memory));
    cuMemGetInfo_v2(free: Out<u64>, total: Out<u64>) => s.memory_info(free, total);

    cuDevicePrimaryCtxRetain(out: Out<Handle>, device: i32) => s.primary_retain(out, device);
    cuDevicePrimaryCtxRelease_v2(device: i32) => s.primary_release(device);
    cuDevicePrimaryCtxGetState(device: i32, flags: Out<u32>, active: Out<i32>) => s.primary_state(device, flags, active);
    cuDevicePrimaryCtxSetFlags_v2(device: i32, flags: u32) => s.primary_set_flags(device, flags);
    cuCtxCreate_v2(out: Out<Handle>, flags: u32, device: i32) => s.context_create(out, flags, device, false);
    cuCtxCreate_v3 [11040] (out: Out<Handle>, affinities: usize, count: i32, flags: u32, device: i32)
        => s.context_create(out, flags, device, count != 0);
    cuCtxCreate_v4 [12050] (out: Out<Handle>, parameters: In<u8>, flags: u32, device: i32)
        => s.context_create(out, flags, device, !parameters.is_null());
    cuCtxDestroy_v2(context: Handle) => s.context_destroy(context);
    cuCtxPushCurrent_v2(context: Handle) => s.context_push(context);
    cuCtxPopCurrent_v2(out: Out<Handle>) => s.context_pop(out);
    cuCtxSetCurrent(context: Handle) => s.context_set(context);
    cuCtxGetCurrent(out: Out<Handle>) => out.set(s.top());
    cuCtxGetDevice(out: Out<i32>) => out.set(s.asked_context(0)?.device as i32);
    cuCtxGetDevice_v2 [13000] (out: Out<i32>, context: Handle) => out.set(s.asked_context(context)?.device as i32);
    cuCtxGetFlags(out: Out<u32>) => out.set(s.asked_context(0)?.flags);
    cuCtxGetId [12000] (context: Handle, out: Out<u64>) => out.set(s.asked_context(context)?.id);
    cuCtxGetApiVersion(context: Handle, out: Out<u32>) => s.asked_context(context).and_then(|_| out.set(3020));
    cuCtxGetStreamPriorityRange(least: Out<i32>, greatest: Out<i32>) => s.priority_range(least, greatest);
    cuCtxSetFlags [12010] (flags: u32) => s.set_context_flags(flags);
    cuCtxGetLimit(out: Out<u64>, limit: u32) => s.get_limit(out, limit);
    cuCtxSetLimit(limit: u32, value: u64) => s.set_limit(limit, value);
    cuCtxGetCacheConfig(out: Out<u32>) => s.cache_preference(out);
    cuCtxSetCacheConfig(preference: u32) => s.set_cache_preference(preference);
    cuCtxSynchronize() => s.context_synchronize(0);
    cuCtxSynchronize_v2 [13000] (context: Handle) => s.context_synchronize(context);

    cuDeviceGetDevResource [12040] (device: i32, out: Out<u32>, kind: u32) => s.device_resource(device, out, kind);
    cuDevResourceGenerateDesc [12040] (out: Out<Handle>, resources: usize, count: u32) => out.set(s.new_handle());
    cuGreenCtxCreate [12040] (out: Out<Handle>, resources: Handle, device: i32, flags: u32)
        => s.green_create(out, device, flags);
    cuGreenCtxDestroy [12040] (green: Handle) => s.green_destroy(green);
    cuCtxFromGreenCtx [12040] (out: Out<Handle>, green: Handle) => s.context_of_green(out, green);
    cuGreenCtxStreamCreate [12050] (out: Out<Handle>, green: Handle, flags: u32, priority: i32)
        => s.green_stream_create(out, green, flags, priority);

    cuDeviceCanAccessPeer(out: Out<i32>, accessor: i32, owner: i32) => s.can_access_peer(out, accessor, owner);
    cuDeviceGetP2PAttribute(out: Out<i32>, attribute: u32, accessor: i32, owner: i32)
        => s.peer_attribute(out, attribute, accessor, owner);
    cuCtxEnablePeerAccess(owner: Handle, flags: u32) => s.enable_peer_access(owner, flags);
    cuCtxDisablePeerAccess(owner: Handle) => s.disable_peer_access(owner);

    cuStreamCreate(out: Out<Handle>, flags: u32) => s.stream_create(out, flags, 0);
    cuStreamCreateWithPriority(out: Out<Handle>, flags: u32, priority: i32) => s.stream_create(out, flags, priority);
    cuStreamDestroy_v2(stream: Handle) => s.stream_destroy(stream);
    cuStreamSynchronize(stream: Handle) => s.stream_synchronize(stream);
    cuStreamQuery(stream: Handle) => s.stream_query(stream);
    cuStreamWaitEvent(stream: Handle, event: Handle, flags: u32) => s.stream_wait_event(stream, event, flags);
    cuStreamGetCtx(stream: Handle, out: Out<Handle>) => s.stream_fact(stream, out, |lane| lane.context);
    cuStreamGetCtx_v2 [12050] (stream: Handle, out: Out<Handle>, green: Out<Handle>)
        => s.stream_contexts(stream, out, green);
    cuStreamGetDevice [12080] (stream: Handle, out: Out<i32>) => s.stream_device(stream, out);
    cuStreamGetId [12000] (stream: Handle, out: Out<u64>) => s.stream_fact(stream, out, |lane| lane.id);
    cuStreamGetFlags(stream: Handle, out: Out<u32>) => s.stream_flags(stream, out);
    cuStreamGetPriority(stream: Handle, out: Out<i32>) => s.stream_fact(stream, out, |lane| lane.priority);
    cuLaunchHostFunc(stream: Handle, function: Option<HostFunction>, data: usize)
        => s.launch_host_function(stream, function, data);
    cuLaunchHostFunc_v2 [13020] (stream: Handle, function: Option<HostFunction>, data: usize, mode: u32)
        => s.launch_host_function(stream, function, data);
    cuStreamAddCallback(stream: Handle, function: Option<StreamCallback>, data: usize, flags: u32)
        => s.add_callback(stream, function, data, flags);

    cuStreamBeginCapture_v2(stream: Handle, mode: u32) => s.begin_capture(stream, mode);
    cuStreamEndCapture(stream: Handle, out: Out<Handle>) => s.end_capture(stream, out);
    cuStreamIsCapturing(stream: Handle, out: Out<u32>) => s.capture_status(stream, out);
    cuThreadExchangeStreamCaptureMode(mode: Out<u32>) => s.exchange_capture_mode(mode);
    cuStreamGetCaptureInfo(stream: Handle, status: Out<u32>, id: Out<u64>) => {
        let (graph, dependencies, edges, count) = (Out::UNWANTED, Out::UNWANTED, Out::UNWANTED, Out::UNWANTED);
        s.capture_info(stream, status, CaptureInfo { id, graph, dependencies, edges, count })
    };
    cuStreamGetCaptureInfo_v2 [11030] (
        stream: Handle, status: Out<u32>, id: Out<u64>, graph: Out<Handle>, dependencies: Out<*const Handle>,
        count: Out<usize>
    ) => s.capture_info(stream, status, CaptureInfo { id, graph, dependencies, edges: Out::UNWANTED, count });
    cuStreamGetCaptureInfo_v3 [12030] (
        stream: Handle, status: Out<u32>, id: Out<u64>, graph: Out<Handle>, dependencies: Out<*const Handle>,
        edges: Out<*const u64>, count: Out<usize>
    ) => s.capture_info(stream, status, CaptureInfo { id, graph, dependencies, edges, count });

    cuGraphDestroy(graph: Handle) => s.graph_destroy(graph);
    cuGraphGetNodes(graph: Handle, out: Out<Handle>, count: Out<usize>) => s.graph_nodes(graph, out, count);
    cuGraphInstantiateWithFlags [11040] (out: Out<Handle>, graph: Handle, flags: u64) => s.instantiate(out, graph, flags);
    cuGraphUpload(executable: Handle, stream: Handle) => s.graph_upload(executable, stream);
    cuGraphLaunch(executable: Handle, stream: Handle) => s.graph_launch(executable, stream);
    cuGraphExecUpdate_v2 [12000] (executable: Handle, graph: Handle, result: Out<UpdateResult>)
        => s.executable_update(executable, graph, result);
    cuGraphExecDestroy(executable: Handle) => s.executable_destroy(executable);
    cuUserObjectCreate [11030] (out: Out<Handle>, data: usize, destructor: Option<HostFunction>, count: u32, flags: u32)
        => s.object_create(out, data, destructor, count, flags);
    cuUserObjectRetain [11030] (object: Handle, count: u32) => s.object_retain(object, count);
    cuUserObjectRelease [11030] (object: Handle, count: u32) => s.object_release(object, count);
    cuGraphRetainUserObject [11030] (graph: Handle, object: Handle, count: u32, flags: u32)
        => s.graph_retain_object(graph, object, count, flags);
    cuGraphReleaseUserObject [11030] (graph: Handle, object: Handle, count: u32)
        => s.graph_release_object(graph, object, count);

    cuEventCreate(out: Out<Handle>, flags: u32) => s.event_create(out, flags);
    cuEventDestroy_v2(event: Handle) => s.event_destroy(event);
    cuEventRecord(event: Handle, stream: Handle) => s.event_record(event, stream, 0);
    cuEventRecordWithFlags(event: Handle, stream: Handle, flags: u32) => s.event_record(event, stream, flags);
    cuEventQuery(event: Handle) => s.event_query(event);
    cuEventSynchronize(event: Handle) => s.event_synchronize(event);
    cuEventElapsedTime(out: Out<f32>, start: Handle, end: Handle) => s.event_elapsed(out, start, end);
    cuEventElapsedTime_v2 [12080] (out: Out<f32>, start: Handle, end: Handle) => s.event_elapsed(out, start, end);

    cuMemAlloc_v2(out: Out<u64>, size: u64) => s.allocate_now(out, Origin::Device, size, 0);
    cuMemAllocManaged(out: Out<u64>, size: u64, flags: u32) => s.allocate_managed(out, size, flags);
    cuMemPrefetchAsync(address: u64, size: u64, device: i32, stream: Handle)
        => s.prefetch(address, size, Location::of_ordinal(device), 0, stream);
    cuMemPrefetchAsync_v2 [12020] (address: u64, size: u64, location: Location, flags: u32, stream: Handle)
        => s.prefetch(address, size, location, flags, stream);
    cuMemAdvise(address: u64, size: u64, advice: u32, device: i32)
        => s.advise(address, size, advice, Location::of_ordinal(device));
    cuMemAdvise_v2 [12020] (address: u64, size: u64, advice: u32, location: Location)
        => s.advise(address, size, advice, location);
    cuMemFree_v2(address: u64) => s.free_device(address);
    cuMemAllocHost_v2(out: Out<u64>, size: u64) => s.allocate_now(out, Origin::Pinned, size, 0);
    cuMemHostAlloc(out: Out<u64>, size: u64, flags: u32) => s.allocate_now(out, Origin::Pinned, size, flags);
    cuMemFreeHost(address: u64) => s.free_pinned(address);
    cuMemHostRegister_v2(address: u64, size: u64, flags: u32) => s.host_register(address, size, flags);
    cuMemHostUnregister(address: u64) => s.host_unregister(address);
    cuMemHostGetDevicePointer_v2(out: Out<u64>, address: u64, flags: u32) => s.host_device_pointer(out, address, flags);
    cuMemHostGetFlags(out: Out<u32>, address: u64) => out.set(s.host_memory(address)?.host_flags);
    cuMemGetAddressRange_v2(base: Out<u64>, size: Out<u64>, address: u64) => s.address_range(base, size, address);
    cuPointerGetAttribute(out: Out<u8>, attribute: u32, address: u64) => s.pointer_attribute(out, attribute, address);
    cuPointerGetAttributes(count: u32, attributes: In<u32>, outs: In<Out<u8>>, address: u64)
        => s.pointer_attributes(count, attributes, outs, address);

    cuMemAllocAsync(out: Out<u64>, size: u64, stream: Handle) => s.allocate_async(out, size, None, stream);
    cuMemAllocFromPoolAsync(out: Out<u64>, size: u64, pool: Handle, stream: Handle)
        => s.allocate_async(out, size, Some(pool), stream);
    cuMemFreeAsync(address: u64, stream: Handle) => s.free_async(address, stream);
    cuDeviceGetDefaultMemPool(out: Out<Handle>, device: i32) => s.device_pool(out, device, true);
    cuDeviceGetMemPool(out: Out<Handle>, device: i32) => s.device_pool(out, device, false);
    cuDeviceSetMemPool(device: i32, pool: Handle) => s.set_device_pool(device, pool);
    cuMemPoolCreate(out: Out<Handle>, properties: In<PoolProperties>) => s.pool_create(out, properties);
    cuMemPoolDestroy(pool: Handle) => s.pool_destroy(pool);
    cuMemPoolTrimTo(pool: Handle, keep: u64) => s.pool_trim(pool, keep);
    cuMemPoolGetAttribute(pool: Handle, attribute: u32, out: Out<u8>) => s.pool_attribute(pool, attribute, out);
    cuMemPoolSetAttribute(pool: Handle, attribute: u32, value: Out<u8>) => s.pool_set_attribute(pool, attribute, value);
    cuMemPoolGetAccess(out: Out<u32>, pool: Handle, location: In<Location>) => s.pool_access(out, pool, location);
    cuMemPoolSetAccess(pool: Handle, list: In<AccessDescription>, count: usize) => s.pool_set_access(pool, list, count);

    cuMemGetAllocationGranularity(out: Out<u64>, properties: In<AllocationProperties>, option: u32)
        => s.granularity(out, properties);
    cuMemAddressReserve(out: Out<u64>, size: u64, alignment: u64, hint: u64, flags: u64) => s.reserve(out, size, alignment);
    cuMemAddressFree(address: u64, size: u64) => s.free_reservation(address, size);
    cuMemCreate(out: Out<u64>, size: u64, properties: In<AllocationProperties>, flags: u64)
        => s.create_physical(out, size, properties);
    cuMemRelease(handle: u64) => s.release_handle(handle);
    cuMemGetAllocationPropertiesFromHandle(out: Out<AllocationProperties>, handle: u64) => s.physical_properties(out, handle);
    cuMemExportToShareableHandle(out: Out<i32>, handle: u64, kind: u32, flags: u64) => s.export_physical(out, handle, kind);
    cuMemImportFromShareableHandle(out: Out<u64>, descriptor: usize, kind: u32) => s.import_physical(out, descriptor, kind);
    cuMemMap(address: u64, size: u64, offset: u64, handle: u64, flags: u64) => s.map(address, size, offset, handle);
    cuMemUnmap(address: u64, size: u64) => s.unmap(address, size);
    cuMemSetAccess(address: u64, size: u64, list: In<AccessDescription>, count: usize)
        => s.set_access((address, size), list, count);
    cuMemGetAccess(out: Out<u64>, location: In<Location>, address: u64) => s.get_access(out, location, address);

    cuMemcpy(to: u64, from: u64, bytes: u64) => s.copy(End::any(to), End::any(from), bytes, Sync);
    cuMemcpyHtoD_v2(to: u64, from: u64, bytes: u64) => s.copy(End::device(to), End::host(from), bytes, Sync);
    cuMemcpyDtoH_v2(to: u64, from: u64, bytes: u64) => s.copy(End::host(to), End::device(from), bytes, Sync);
    cuMemcpyDtoD_v2(to: u64, from: u64, bytes: u64) => s.copy(End::device(to), End::device(from), bytes, Sync);
    cuMemcpyPeer(to: u64, to_context: Handle, from: u64, from_context: Handle, bytes: u64)
        => s.copy(End::device(to).within(to_context), End::device(from).within(from_context), bytes, Sync);
    cuMemcpyAsync(to: u64, from: u64, bytes: u64, stream: Handle)
        => s.copy(End::any(to), End::any(from), bytes, Async(stream));
    cuMemcpyBatchAsync [12080] (to: In<u64>, from: In<u64>, sizes: In<u64>, count: usize, attributes: In<u32>, starts: In<u64>, attribute_count: usize, failed: Out<usize>, stream: Handle)
        => failed.set(usize::MAX).and(starts.at(0)).and_then(|_| s.copy_batch([to, from, sizes], count, (attributes, attribute_count), stream));
    cuMemcpyBatchAsync_v2 [13000] (to: In<u64>, from: In<u64>, sizes: In<u64>, count: usize, attributes: In<u32>, starts: In<u64>, attribute_count: usize, stream: Handle)
        => starts.at(0).and_then(|_| s.copy_batch([to, from, sizes], count, (attributes, attribute_count), stream));
    cuMemcpyHtoDAsync_v2(to: u64, from: u64, bytes: u64, stream: Handle)
        => s.copy(End::device(to), End::host(from), bytes, Async(stream));
    cuMemcpyDtoHAsync_v2(to: u64, from: u64, bytes: u64, stream: Handle)
        => s.copy(End::host(to), End::device(from), bytes, Async(stream));
    cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: u64, stream: Handle)
        => s.copy(End::device(to), End::device(from), bytes, Async(stream));
    cuMemcpyPeerAsync(to: u64, to_context: Handle, from: u64, from_context: Handle, bytes: u64, stream: Handle)
        => s.copy(End::device(to).within(to_context), End::device(from).within(from_context), bytes, Async(stream));
    cuMemcpy2D_v2(copy: In<CUDA_MEMCPY2D>) => s.copy_2d(copy, Sync);
    cuMemcpy2DUnaligned_v2(copy: In<CUDA_MEMCPY2D>) => s.copy_2d(copy, Sync);
    cuMemcpy2DAsync_v2(copy: In<CUDA_MEMCPY2D>, stream: Handle) => s.copy_2d(copy, Async(stream));
    cuMemcpy3D_v2(copy: In<CUDA_MEMCPY3D_PEER>) => s.copy_3d(copy, false, Sync);
    cuMemcpy3DAsync_v2(copy: In<CUDA_MEMCPY3D_PEER>, stream: Handle) => s.copy_3d(copy, false, Async(stream));
    cuMemcpy3DPeer(copy: In<CUDA_MEMCPY3D_PEER>) => s.copy_3d(copy, true, Sync);
    cuMemcpy3DPeerAsync(copy: In<CUDA_MEMCPY3D_PEER>, stream: Handle) => s.copy_3d(copy, true, Async(stream));

    cuMemsetD8_v2(to: u64, value: u8, count: u64) => s.fill(to, &[value], count, Sync);
    cuMemsetD16_v2(to: u64, value: u16, count: u64) => s.fill(to, &value.to_le_bytes(), count, Sync);
    cuMemsetD32_v2(to: u64, value: u32, count: u64) => s.fill(to, &value.to_le_bytes(), count, Sync);
    cuMemsetD8Async(to: u64, value: u8, count: u64, stream: Handle) => s.fill(to, &[value], count, Async(stream));
    cuMemsetD16Async(to: u64, value: u16, count: u64, stream: Handle)
        => s.fill(to, &value.to_le_bytes(), count, Async(stream));
    cuMemsetD32Async(to: u64, value: u32, count: u64, stream: Handle)
        => s.fill(to, &value.to_le_bytes(), count, Async(stream));

    cuStreamWaitValue32(stream: Handle, flag: u64, value: u32, flags: u32)
        => s.wait_value(Legacy, stream, flag, 4, value.into(), flags);
    cuStreamWaitValue64(stream: Handle, flag: u64, value: u64, flags: u32)
        => s.wait_value(Legacy, stream, flag, 8, value, flags);
    cuStreamWriteValue32(stream: Handle, flag: u64, value: u32, flags: u32)
        => s.write_value(Legacy, stream, flag, 4, value.into(), flags);
    cuStreamWriteValue64(stream: Handle, flag: u64, value: u64, flags: u32)
        => s.write_value(Legacy, stream, flag, 8, value, flags);
    cuStreamBatchMemOp(stream: Handle, count: u32, batch: In<RawMemOp>, flags: u32)
        => s.batch_mem_ops(Legacy, stream, count, batch, flags);
    cuStreamWaitValue32_v2 [11070] (stream: Handle, flag: u64, value: u32, flags: u32)
        => s.wait_value(V2, stream, flag, 4, value.into(), flags);
    cuStreamWaitValue64_v2 [11070] (stream: Handle, flag: u64, value: u64, flags: u32)
        => s.wait_value(V2, stream, flag, 8, value, flags);
    cuStreamWriteValue32_v2 [11070] (stream: Handle, flag: u64, value: u32, flags: u32)
        => s.write_value(V2, stream, flag, 4, value.into(), flags);
    cuStreamWriteValue64_v2 [11070] (stream: Handle, flag: u64, value: u64, flags: u32)
        => s.write_value(V2, stream, flag, 8, value, flags);
    cuStreamBatchMemOp_v2 [11070] (stream: Handle, count: u32, batch: In<RawMemOp>, flags: u32)
        => s.batch_mem_ops(V2, stream, count, batch, flags);

    cuModuleLoad(out: Out<Handle>, path: In<u8>) => s.module_load_file(out, path);
    cuModuleLoadData(out: Out<Handle>, image: In<u8>) => s.module_load_data(out, image, None);
    cuModuleLoadDataEx(out: Out<Handle>, image: In<u8>, count: u32, keys: In<u32>, values: Out<usize>)
        => s.module_load_data(out, image, Some(JitOptions { count, keys, values }));
    cuModuleUnload(module: Handle) => s.module_unload(module);
    cuModuleGetFunction(out: Out<Handle>, module: Handle, name: In<u8>) => s.module_function(out, module, name);
    cuModuleGetGlobal_v2(address: Out<u64>, size: Out<u64>, module: Handle, name: In<u8>)
        => s.module_global(address, size, module, name);

    cuFuncGetModule(out: Out<Handle>, function: Handle) => out.set(s.function(function)?.module);
    cuFuncGetAttribute(out: Out<i32>, attribute: u32, function: Handle) => s.function_attribute(out, attribute, function);
    cuFuncSetAttribute(function: Handle, attribute: u32, value: i32) => s.function_set_attribute(function, attribute, value);
    cuFuncSetCacheConfig(function: Handle, preference: u32) => s.function_set_cache(function, preference);
    cuFuncGetParamInfo [12040] (function: Handle, index: usize, offset: Out<u64>, size: Out<u64>)
        => s.parameter_info(function, index, offset, size);
    cuFuncGetParamCount [13020] (function: Handle, out: Out<usize>) => out.set(s.function(function)?.entry.parameters.len());

    cuOccupancyMaxActiveBlocksPerMultiprocessor(out: Out<i32>, function: Handle, threads: i32, shared: u64)
        => s.active_blocks(out, function, threads, shared, 0);
    cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(out: Out<i32>, function: Handle, threads: i32, shared: u64, flags: u32)
        => s.active_blocks(out, function, threads, shared, flags);
    cuOccupancyMaxPotentialBlockSize(
        grid: Out<i32>, block: Out<i32>, function: Handle, shared_for: Option<SharedForBlock>, shared: u64, limit: i32
    ) => s.best_block([grid, block], function, (shared_for, shared), limit, 0);
    cuOccupancyMaxPotentialBlockSizeWithFlags(
        grid: Out<i32>, block: Out<i32>, function: Handle, shared_for: Option<SharedForBlock>, shared: u64, limit: i32,
        flags: u32
    ) => s.best_block([grid, block], function, (shared_for, shared), limit, flags);
    cuOccupancyAvailableDynamicSMemPerBlock(out: Out<u64>, function: Handle, blocks: i32, threads: i32)
        => s.available_shared(out, function, blocks, threads);
    cuOccupancyMaxActiveClusters [11080] (out: Out<i32>, function: Handle, config: In<CUlaunchConfig>)
        => s.active_clusters(out, function, config);
    cuOccupancyMaxPotentialClusterSize [11080] (out: Out<i32>, function: Handle, config: In<CUlaunchConfig>)
        => s.largest_cluster(out, function, config);

    cuLaunchKernel(
        function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        shared_bytes: u32, stream: Handle, parameters: In<In<u8>>, extra: In<usize>
    ) => {
        let config = LaunchConfig::new([grid_x, grid_y, grid_z], [block_x, block_y, block_z], shared_bytes, stream);
        s.launch(function, config, parameters, extra)
    };
    cuLaunchCooperativeKernel(
        function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        shared_bytes: u32, stream: Handle, parameters: In<In<u8>>
    ) => {
        let config = LaunchConfig::new([grid_x, grid_y, grid_z], [block_x, block_y, block_z], shared_bytes, stream);
        s.launch(function, config.cooperative(), parameters, In::NULL)
    };
    cuLaunchKernelEx [11080] (config: In<CUlaunchConfig>, function: Handle, parameters: In<In<u8>>, extra: In<usize>)
        => s.launch(function, LaunchConfig::read(config)?, parameters, extra);
}

include!(concat!(env!("OUT_DIR"), "/library_exports.rs"));
