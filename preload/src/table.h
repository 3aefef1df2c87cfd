// The driver's functions, by kind. It is part of hooks.c.
#ifndef GPURING_TABLE_H
#define GPURING_TABLE_H

#include "hooks.h"

// The first row that fits a symbol counts, once _ptsz or _ptds is taken off. A * stands for any ending, so a
// row that reads what an argument points to has none: a later version of that function is PLAIN.
static const struct row {
  const char *symbol;
  enum kind kind;
  int argument; // the stream or event; what the flags function says; or a question's seventh, if it has one
  flags_call *flags;
} rows[] = {
    {"cuLaunchKernel", LAUNCH, 8, NULL},
    {"cuLaunchCooperativeKernel", LAUNCH, 8, NULL},
    {"cuLaunchKernelEx", LAUNCH_CONFIG, NONE, NULL},
    {"cuGraphLaunch", LAUNCH_GRAPH, 1, NULL},
    {"cuStreamSynchronize*", SYNC_STREAM, 0, NULL},
    {"cuEventSynchronize*", SYNC, 0, NULL},
    {"cuCtxSynchronize", SYNC, NONE, NULL},
    {"cuCtxSynchronize*", SYNC, 0, NULL},
    {"cuEventQuery", QUERY_EVENT, 0, NULL},
    {"cuStreamQuery", QUERY_STREAM, 0, NULL},

    {"cuMemcpyDtoH_v2", COPY_BACK, NONE, NULL},
    {"cuMemcpyDtoHAsync_v2", COPY_BACK, 3, NULL},
    {"cuMemcpy", COPY_ANY, NONE, NULL},
    {"cuMemcpyAsync", COPY_ANY, 3, NULL},
    {"cuMemcpy2D*", COPY_SHAPE, NONE, NULL},
    {"cuMemcpy3D*", COPY_SHAPE, NONE, NULL},
    {"cuMemcpyDtoDAsync_v2", QUEUE, 3, NULL},
    {"cuMemcpyDtoD*", FILL, NONE, NULL},
    {"cuMemcpyHtoDAsync_v2", COPY, 3, NULL},
    {"cuMemcpy*", COPY, NONE, NULL},
    {"cuEventRecord*", RECORD, 0, NULL},
    {"cuCtxRecordEvent*", RECORD, 1, NULL},
    {"cuGreenCtxRecordEvent*", RECORD, 1, NULL},
    {"cuMemsetD8Async", QUEUE, 3, NULL},
    {"cuMemset*", FILL, NONE, NULL},
    {"cuMemPrefetch*", QUEUE, NONE, NULL},
    {"cuLaunch*", QUEUE, NONE, NULL},
    {"cuStreamWait*", QUEUE, 0, NULL},
    {"cuStreamWrite*", QUEUE, 0, NULL},
    {"cuStreamAddCallback*", QUEUE, 0, NULL},
    {"cuStreamBatchMemOp*", QUEUE, 0, NULL},

    {"cuCtxCreate", FLAGS, 1, flags_create},
    {"cuCtxCreate_v2", FLAGS, 1, flags_create},
    {"cuCtxCreate_v3", FLAGS, 3, flags_create},
    {"cuCtxCreate_v4", FLAGS, 2, flags_create},
    {"cuCtxSetFlags", FLAGS, 0, flags_set},
    {"cuCtxGetFlags", FLAGS, 0, flags_get},
    {"cuDevicePrimaryCtxRetain", FLAGS, 1, flags_retain},
    {"cuDevicePrimaryCtxSetFlags", FLAGS, 1, flags_set_primary},
    {"cuDevicePrimaryCtxSetFlags_v2", FLAGS, 1, flags_set_primary},
    {"cuDevicePrimaryCtxGetState", GET_STATE, NONE, NULL},
    {"cuInit", INIT, NONE, NULL},
    {"cuCtxSetCurrent", SET_CURRENT, NONE, NULL},
    {"cuCtxPushCurrent*", SWITCH, NONE, NULL},
    {"cuCtxPopCurrent*", SWITCH, NONE, NULL},
    {"cuCtxDestroy*", DESTROY, NONE, NULL},
    {"cuDevicePrimaryCtxReset*", RESET, NONE, NULL},
    {"cuDevicePrimaryCtxRelease*", RELEASE, NONE, NULL},
    {"cuStreamBeginCapture*", BEGIN_CAPTURE, 0, NULL},
    {"cuStreamEndCapture*", END_CAPTURE, 0, NULL},
    {"cuStreamDestroy*", END_CAPTURE, 0, NULL}, // which is another way out of one
    {"cuGetProcAddress", GET_ADDRESS, NONE, NULL},
    {"cuGetProcAddress_v2", GET_ADDRESS, NONE, NULL},

    {"cuModuleGetFunction", GET_FUNCTION, NONE, NULL},
    {"cuLibraryGetKernel", GET_KERNEL, NONE, NULL},
    {"cuKernelGetFunction", KERNEL_TO_FUNCTION, NONE, NULL},
    {"cuGraphInstantiate", INSTANTIATE, NONE, NULL},
    {"cuGraphInstantiate_v2", INSTANTIATE, NONE, NULL},
    {"cuGraphInstantiateWithFlags", INSTANTIATE, NONE, NULL},
    {"cuGraphInstantiateWithParams", INSTANTIATE, NONE, NULL},
    {"cuGraphExecUpdate", UPDATE, NONE, NULL},
    {"cuGraphExecUpdate_v2", UPDATE, NONE, NULL},
    {"cuKernelGetAttribute", NO_HOOK, NONE, NULL},
    {"cuFuncGetAttribute", NO_HOOK, NONE, NULL},
    {"cuModule*", COMPILE, NONE, NULL},
    {"cuLibrary*", COMPILE, NONE, NULL},
    {"cuLink*", COMPILE, NONE, NULL},
    {"cuKernel*", COMPILE, NONE, NULL},
    {"cuFunc*", COMPILE, NONE, NULL},

    {"cuCtxGetCurrent", NO_HOOK, NONE, NULL},
    {"cuCtxGetDevice*", NO_HOOK, NONE, NULL},
    {"cuCtxGetId", NO_HOOK, NONE, NULL},
    {"cuCtxGetLimit", NO_HOOK, NONE, NULL},
    {"cuOccupancy*", NO_HOOK, NONE, NULL},
    {"cuDeviceGet", NO_HOOK, NONE, NULL},
    {"cuDeviceGetAttribute", NO_HOOK, NONE, NULL},
    {"cuDriverGetVersion", NO_HOOK, NONE, NULL},
    {"cuGetError*", NO_HOOK, NONE, NULL},
    {"cuGetExportTable", NO_HOOK, NONE, NULL},
    {"cuStreamIsCapturing", STATUS, NONE, NULL},
    {"cuStreamGetCaptureInfo", STATUS, NONE, NULL},
    {"cuStreamGetCaptureInfo_v2", STATUS, NONE, NULL},
    {"cuStreamGetCaptureInfo_v3", STATUS, 6, NULL},
    {"cuThreadExchangeStreamCaptureMode", NO_HOOK, NONE, NULL},
    {"cuCheckpoint*", NO_HOOK, NONE, NULL},
    {"cuEGLStream*", NO_HOOK, NONE, NULL},
    {"*", PLAIN, NONE, NULL},
};

#endif
