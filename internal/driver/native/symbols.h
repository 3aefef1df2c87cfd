// Everything that this package assumes about the vendors' libraries: types,
// constants and symbols. Package abi checks each row against the real headers.
//
// A table takes three macros: one for rows that hold for both vendors, one for
// CUDA's alone and one for HIP's alone.
#ifndef GPURING_NATIVE_SYMBOLS_H
#define GPURING_NATIVE_SYMBOLS_H

// Our name, how it is passed, the vendors' types.
#define GN_TYPES(BOTH, CUDA, HIP) \
  BOTH(gn_status, int, CUresult, hipError_t) \
  BOTH(gn_dev, int, CUdevice, hipDevice_t) \
  BOTH(gn_stream, uintptr_t, CUstream, hipStream_t) \
  BOTH(gn_event, uintptr_t, CUevent, hipEvent_t) \
  BOTH(gn_module, uintptr_t, CUmodule, hipModule_t) \
  BOTH(gn_function, uintptr_t, CUfunction, hipFunction_t) \
  BOTH(gn_graph, uintptr_t, CUgraph, hipGraph_t) \
  BOTH(gn_exec, uintptr_t, CUgraphExec, hipGraphExec_t) \
  BOTH(gn_addr, uint64_t, CUdeviceptr, hipDeviceptr_t) \
  BOTH(gn_mode, int, CUstreamCaptureMode, hipStreamCaptureMode) \
  BOTH(gn_capture, int, CUstreamCaptureStatus, hipStreamCaptureStatus) \
  CUDA(gn_context, uintptr_t, CUcontext) \
  CUDA(gn_attribute, int, CUdevice_attribute) \
  CUDA(gn_uuid, struct { unsigned char bytes[16]; }, CUuuid) \
  HIP(gn_source, uint64_t, const void *) \
  HIP(gn_copy_kind, int, hipMemcpyKind)

// Our name, whether a library that lacks it is refused, the exact symbols, the
// result and the parameters.
#define GN_SYMBOLS(BOTH, CUDA, HIP) \
  BOTH(init, 1, cuInit, hipInit, gn_status, (unsigned)) \
  BOTH(version, 1, cuDriverGetVersion, hipRuntimeGetVersion, gn_status, (int *)) \
  CUDA(cu_error_name, 1, cuGetErrorName, gn_status, (gn_status, const char **)) \
  HIP(hip_error_name, 1, hipGetErrorName, const char *, (gn_status)) \
  BOTH(device_count, 1, cuDeviceGetCount, hipGetDeviceCount, gn_status, (int *)) \
  BOTH(device_get, 1, cuDeviceGet, hipDeviceGet, gn_status, (gn_dev *, int)) \
  BOTH(device_name, 1, cuDeviceGetName, hipDeviceGetName, gn_status, (char *, int, gn_dev)) \
  CUDA(device_uuid, 1, cuDeviceGetUuid_v2, gn_status, (gn_uuid *, gn_dev)) \
  HIP(device_bus_id, 1, hipDeviceGetPCIBusId, gn_status, (char *, int, int)) \
  CUDA(device_attribute, 1, cuDeviceGetAttribute, gn_status, (int *, gn_attribute, gn_dev)) \
  CUDA(context_retain, 1, cuDevicePrimaryCtxRetain, gn_status, (gn_context *, gn_dev)) \
  CUDA(context_release, 1, cuDevicePrimaryCtxRelease_v2, gn_status, (gn_dev)) \
  CUDA(context_get, 1, cuCtxGetCurrent, gn_status, (gn_context *)) \
  CUDA(context_set, 1, cuCtxSetCurrent, gn_status, (gn_context)) \
  CUDA(context_device, 0, cuCtxGetDevice, gn_status, (gn_dev *)) \
  CUDA(context_id, 0, cuCtxGetId, gn_status, (gn_context, unsigned long long *)) \
  CUDA(context_state, 0, cuDevicePrimaryCtxGetState, gn_status, (gn_dev, unsigned *, int *)) \
  CUDA(context_flags, 0, cuCtxGetFlags, gn_status, (unsigned *)) \
  CUDA(context_set_flags, 0, cuCtxSetFlags, gn_status, (unsigned)) \
  CUDA(context_record, 0, cuCtxRecordEvent, gn_status, (gn_context, gn_event)) \
  HIP(current_get, 1, hipGetDevice, gn_status, (int *)) \
  HIP(current_set, 1, hipSetDevice, gn_status, (int)) \
  BOTH(exchange_mode, 1, cuThreadExchangeStreamCaptureMode, hipThreadExchangeStreamCaptureMode, gn_status, (gn_mode *)) \
  \
  BOTH(stream_create, 1, cuStreamCreate, hipStreamCreateWithFlags, gn_status, (gn_stream *, unsigned)) \
  BOTH(stream_destroy, 1, cuStreamDestroy_v2, hipStreamDestroy, gn_status, (gn_stream)) \
  BOTH(stream_query, 1, cuStreamQuery, hipStreamQuery, gn_status, (gn_stream)) \
  BOTH(stream_sync, 1, cuStreamSynchronize, hipStreamSynchronize, gn_status, (gn_stream)) \
  BOTH(stream_capturing, 1, cuStreamIsCapturing, hipStreamIsCapturing, gn_status, (gn_stream, gn_capture *)) \
  CUDA(stream_context, 1, cuStreamGetCtx, gn_status, (gn_stream, gn_context *)) \
  HIP(stream_device, 0, hipGetStreamDeviceId, int, (gn_stream)) \
  BOTH(stream_wait, 0, cuStreamWaitEvent, hipStreamWaitEvent, gn_status, (gn_stream, gn_event, unsigned)) \
  BOTH(write_word, 0, cuStreamWriteValue64_v2, hipStreamWriteValue64, gn_status, (gn_stream, gn_addr, uint64_t, unsigned)) \
  BOTH(host_func, 0, cuLaunchHostFunc, hipLaunchHostFunc, gn_status, (gn_stream, void (*)(void *), void *)) \
  HIP(add_callback, 0, hipStreamAddCallback, gn_status, (gn_stream, void (*)(gn_stream, gn_status, void *), void *, unsigned)) \
  \
  BOTH(event_create, 1, cuEventCreate, hipEventCreateWithFlags, gn_status, (gn_event *, unsigned)) \
  BOTH(event_destroy, 1, cuEventDestroy_v2, hipEventDestroy, gn_status, (gn_event)) \
  BOTH(event_record, 1, cuEventRecord, hipEventRecord, gn_status, (gn_event, gn_stream)) \
  BOTH(event_query, 1, cuEventQuery, hipEventQuery, gn_status, (gn_event)) \
  BOTH(event_sync, 1, cuEventSynchronize, hipEventSynchronize, gn_status, (gn_event)) \
  BOTH(event_elapsed, 0, cuEventElapsedTime, hipEventElapsedTime, gn_status, (float *, gn_event, gn_event)) \
  \
  BOTH(host_alloc, 0, cuMemHostAlloc, hipHostMalloc, gn_status, (void **, size_t, unsigned)) \
  BOTH(host_address, 0, cuMemHostGetDevicePointer_v2, hipHostGetDevicePointer, gn_status, (gn_addr *, void *, unsigned)) \
  BOTH(host_free, 0, cuMemFreeHost, hipHostFree, gn_status, (void *)) \
  BOTH(mem_alloc, 0, cuMemAlloc_v2, hipMalloc, gn_status, (gn_addr *, size_t)) \
  BOTH(mem_free, 0, cuMemFree_v2, hipFree, gn_status, (gn_addr)) \
  CUDA(cu_copy, 0, cuMemcpyAsync, gn_status, (gn_addr, gn_addr, size_t, gn_stream)) \
  HIP(hip_copy, 0, hipMemcpyAsync, gn_status, (gn_addr, gn_source, size_t, gn_copy_kind, gn_stream)) \
  BOTH(fill, 0, cuMemsetD8Async, hipMemsetD8Async, gn_status, (gn_addr, unsigned char, size_t, gn_stream)) \
  \
  BOTH(module_load, 0, cuModuleLoadData, hipModuleLoadData, gn_status, (gn_module *, const void *)) \
  BOTH(module_unload, 0, cuModuleUnload, hipModuleUnload, gn_status, (gn_module)) \
  BOTH(function_get, 0, cuModuleGetFunction, hipModuleGetFunction, gn_status, (gn_function *, gn_module, const char *)) \
  CUDA(function_load, 0, cuFuncLoad, gn_status, (gn_function)) \
  BOTH(launch, 0, cuLaunchKernel, hipModuleLaunchKernel, gn_status, \
       (gn_function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, gn_stream, void **, void **)) \
  \
  BOTH(capture_begin, 0, cuStreamBeginCapture_v2, hipStreamBeginCapture, gn_status, (gn_stream, gn_mode)) \
  BOTH(capture_end, 0, cuStreamEndCapture, hipStreamEndCapture, gn_status, (gn_stream, gn_graph *)) \
  BOTH(graph_instantiate, 0, cuGraphInstantiateWithFlags, hipGraphInstantiateWithFlags, gn_status, (gn_exec *, gn_graph, unsigned long long)) \
  BOTH(graph_destroy, 0, cuGraphDestroy, hipGraphDestroy, gn_status, (gn_graph)) \
  BOTH(exec_launch, 0, cuGraphLaunch, hipGraphLaunch, gn_status, (gn_exec, gn_stream)) \
  BOTH(exec_destroy, 0, cuGraphExecDestroy, hipGraphExecDestroy, gn_status, (gn_exec))

// Our name, the value, the vendors' names.
#define GN_CONSTANTS(BOTH, CUDA, HIP) \
  BOTH(GN_OK, 0, CUDA_SUCCESS, hipSuccess) \
  CUDA(GN_STUB_LIBRARY, 34, CUDA_ERROR_STUB_LIBRARY) \
  BOTH(GN_NO_DEVICE, 100, CUDA_ERROR_NO_DEVICE, hipErrorNoDevice) \
  BOTH(GN_INVALID_DEVICE, 101, CUDA_ERROR_INVALID_DEVICE, hipErrorInvalidDevice) \
  CUDA(GN_INVALID_CONTEXT, 201, CUDA_ERROR_INVALID_CONTEXT) \
  BOTH(GN_NOT_READY, 600, CUDA_ERROR_NOT_READY, hipErrorNotReady) \
  BOTH(GN_NOT_SUPPORTED, 801, CUDA_ERROR_NOT_SUPPORTED, hipErrorNotSupported) \
  BOTH(GN_CAPTURE_UNSUPPORTED, 900, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, hipErrorStreamCaptureUnsupported) \
  BOTH(GN_CAPTURE_IMPLICIT, 906, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, hipErrorStreamCaptureImplicit) \
  BOTH(GN_CAPTURED_EVENT, 907, CUDA_ERROR_CAPTURED_EVENT, hipErrorCapturedEvent) \
  BOTH(GN_CAPTURE_WRONG_THREAD, 908, CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, hipErrorStreamCaptureWrongThread) \
  BOTH(GN_UNKNOWN, 999, CUDA_ERROR_UNKNOWN, hipErrorUnknown) \
  CUDA(GN_STREAM_LEGACY, 1, CU_STREAM_LEGACY) \
  BOTH(GN_STREAM_PER_THREAD, 2, CU_STREAM_PER_THREAD, hipStreamPerThread) \
  BOTH(GN_STREAM_NON_BLOCKING, 1, CU_STREAM_NON_BLOCKING, hipStreamNonBlocking) \
  CUDA(GN_SCHEDULE_BLOCKING, 4, CU_CTX_SCHED_BLOCKING_SYNC) \
  CUDA(GN_SCHEDULE, 7, CU_CTX_SCHED_MASK) \
  BOTH(GN_EVENT_TIMING, 0, CU_EVENT_DEFAULT, hipEventDefault) \
  BOTH(GN_EVENT_BLOCKING, 1, CU_EVENT_BLOCKING_SYNC, hipEventBlockingSync) \
  BOTH(GN_EVENT_NO_TIMING, 2, CU_EVENT_DISABLE_TIMING, hipEventDisableTiming) \
  BOTH(GN_MODE_GLOBAL, 0, CU_STREAM_CAPTURE_MODE_GLOBAL, hipStreamCaptureModeGlobal) \
  BOTH(GN_MODE_THREAD_LOCAL, 1, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, hipStreamCaptureModeThreadLocal) \
  BOTH(GN_MODE_RELAXED, 2, CU_STREAM_CAPTURE_MODE_RELAXED, hipStreamCaptureModeRelaxed) \
  BOTH(GN_CAPTURE_NONE, 0, CU_STREAM_CAPTURE_STATUS_NONE, hipStreamCaptureStatusNone) \
  BOTH(GN_HOST_PORTABLE, 1, CU_MEMHOSTALLOC_PORTABLE, hipHostMallocPortable) \
  BOTH(GN_HOST_MAPPED, 2, CU_MEMHOSTALLOC_DEVICEMAP, hipHostMallocMapped) \
  HIP(GN_HOST_COHERENT, 0x40000000, hipHostMallocCoherent) \
  HIP(GN_COPY_DEFAULT, 4, hipMemcpyDefault) \
  CUDA(GN_ATTRIBUTE_WORDS, 122, CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS)

// The statuses after which a context is unusable, in the form of GN_CONSTANTS.
// 709 is CUDA's alone because HIP also answers a bad stream handle with it.
#define GN_FATAL(BOTH, CUDA, HIP) \
  BOTH(GN_DEINITIALIZED, 4, CUDA_ERROR_DEINITIALIZED, hipErrorDeinitialized) \
  BOTH(GN_ECC, 214, CUDA_ERROR_ECC_UNCORRECTABLE, hipErrorECCNotCorrectable) \
  CUDA(GN_NVLINK, 220, CUDA_ERROR_NVLINK_UNCORRECTABLE) \
  CUDA(GN_CONTAINED, 226, CUDA_ERROR_CONTAINED) \
  BOTH(GN_ILLEGAL_ADDRESS, 700, CUDA_ERROR_ILLEGAL_ADDRESS, hipErrorIllegalAddress) \
  BOTH(GN_LAUNCH_TIMEOUT, 702, CUDA_ERROR_LAUNCH_TIMEOUT, hipErrorLaunchTimeOut) \
  CUDA(GN_CONTEXT_DESTROYED, 709, CUDA_ERROR_CONTEXT_IS_DESTROYED) \
  BOTH(GN_ASSERT, 710, CUDA_ERROR_ASSERT, hipErrorAssert) \
  CUDA(GN_HARDWARE_STACK, 714, CUDA_ERROR_HARDWARE_STACK_ERROR) \
  CUDA(GN_ILLEGAL_INSTRUCTION, 715, CUDA_ERROR_ILLEGAL_INSTRUCTION) \
  CUDA(GN_MISALIGNED, 716, CUDA_ERROR_MISALIGNED_ADDRESS) \
  CUDA(GN_ADDRESS_SPACE, 717, CUDA_ERROR_INVALID_ADDRESS_SPACE) \
  CUDA(GN_INVALID_PC, 718, CUDA_ERROR_INVALID_PC) \
  BOTH(GN_LAUNCH_FAILED, 719, CUDA_ERROR_LAUNCH_FAILED, hipErrorLaunchFailure) \
  CUDA(GN_TENSOR_MEMORY_LEAK, 721, CUDA_ERROR_TENSOR_MEMORY_LEAK) \
  CUDA(GN_MPS_TERMINATED, 810, CUDA_ERROR_MPS_CLIENT_TERMINATED) \
  CUDA(GN_EXTERNAL_DEVICE, 911, CUDA_ERROR_EXTERNAL_DEVICE)

#endif
