// The driver's functions that are hooked, as rows of struct form:
//
//   X(name, since, until, the symbol's suffix, the per-thread symbol's, hook, call, stream, detail)
//
// A function with no per-thread form is in the second list. One that is in neither
// costs CPU at worst: a wait that turns out long makes the next ones look first.
#ifndef GPURING_PRELOAD_FORMS_H
#define GPURING_PRELOAD_FORMS_H

// The last version whose functions were compared with these rows.
enum { NEWEST_KNOWN_VERSION = 13000 };

#define FORMS_ON_STREAMS(X)                                                                        \
  X(cuStreamSynchronize, 2000, 0, , _ptsz, hook_stream_sync, CALL_STREAM, 0, -1)                   \
                                                                                                   \
  X(cuLaunchKernel, 4000, 0, , _ptsz, hook_launch, CALL_LAUNCH, 8, -1)                             \
  X(cuLaunchCooperativeKernel, 9000, 0, , _ptsz, hook_launch, CALL_LAUNCH, 8, -1)                  \
  X(cuLaunchKernelEx, 11060, 0, , _ptsz, hook_launch_config, CALL_LAUNCH, -1, -1)                  \
  X(cuGraphLaunch, 10000, 0, , _ptsz, hook_launch_graph, CALL_GRAPH, 1, -1)                        \
                                                                                                   \
  X(cuMemcpyDtoH, 3020, 0, _v2, _ptds, hook_copy_to_host, CALL_COPY, -1, 2)                        \
  X(cuMemcpyDtoHAsync, 3020, 0, _v2, _ptsz, hook_copy_to_host, CALL_COPY, 3, 2)                    \
  X(cuMemcpy, 4000, 0, , _ptds, hook_copy, CALL_COPY, -1, 2)                                       \
  X(cuMemcpyAsync, 4000, 0, , _ptsz, hook_copy, CALL_COPY, 3, 2)                                   \
  X(cuMemcpy2D, 3020, 0, _v2, _ptds, hook_copy_2d, CALL_COPY, -1, -1)                              \
  X(cuMemcpy2DUnaligned, 3020, 0, _v2, _ptds, hook_copy_2d, CALL_COPY, -1, -1)                     \
  X(cuMemcpy2DAsync, 3020, 0, _v2, _ptsz, hook_copy_2d, CALL_COPY, 1, -1)                          \
  X(cuMemcpy3D, 3020, 0, _v2, _ptds, hook_copy_3d, CALL_COPY, -1, -1)                              \
  X(cuMemcpy3DAsync, 3020, 0, _v2, _ptsz, hook_copy_3d, CALL_COPY, 1, -1)                          \
                                                                                                   \
  X(cuMemcpyHtoD, 3020, 0, _v2, _ptds, hook_enqueue, CALL_COPY, -1, 2)                             \
  X(cuMemcpyHtoDAsync, 3020, 0, _v2, _ptsz, hook_enqueue, CALL_COPY, 3, 2)                         \
  X(cuMemcpyDtoD, 3020, 0, _v2, _ptds, hook_enqueue, CALL_COPY, -1, 2)                             \
  X(cuMemcpyDtoDAsync, 3020, 0, _v2, _ptsz, hook_enqueue, CALL_COPY, 3, 2)                         \
  X(cuMemcpyPeerAsync, 4000, 0, , _ptsz, hook_enqueue, CALL_COPY, 5, 4)                            \
  X(cuMemsetD8, 3020, 0, _v2, _ptds, hook_enqueue, CALL_ENQUEUE, -1, 2)                            \
  X(cuMemsetD8Async, 3020, 0, , _ptsz, hook_enqueue, CALL_ENQUEUE, 3, 2)                           \
  X(cuMemsetD32Async, 3020, 0, , _ptsz, hook_enqueue, CALL_ENQUEUE, 3, 2)                          \
  X(cuLaunchHostFunc, 10000, 13010, , _ptsz, hook_enqueue, CALL_ENQUEUE, 0, -1)                    \
  X(cuStreamAddCallback, 5000, 0, , _ptsz, hook_enqueue, CALL_ENQUEUE, 0, -1)                      \
  X(cuStreamWaitEvent, 3020, 0, , _ptsz, hook_enqueue, CALL_ENQUEUE, 0, -1)                        \
  X(cuStreamWaitValue32, 11070, 0, _v2, _ptsz, hook_enqueue, CALL_ENQUEUE, 0, -1)                  \
  X(cuStreamWaitValue64, 11070, 0, _v2, _ptsz, hook_enqueue, CALL_ENQUEUE, 0, -1)                  \
  X(cuEventRecord, 2000, 0, , _ptsz, hook_record, CALL_ENQUEUE, 1, -1)                             \
  X(cuEventRecordWithFlags, 11010, 0, , _ptsz, hook_record, CALL_ENQUEUE, 1, -1)                   \
                                                                                                   \
  X(cuStreamQuery, 2000, 0, , _ptsz, hook_query, CALL_STREAM, 0, -1)                               \
  X(cuStreamBeginCapture, 10010, 0, _v2, _ptsz, hook_capture_begin, CALL_ENQUEUE, 0, 1)            \
  X(cuStreamBeginCaptureToGraph, 12030, 0, , _ptsz, hook_capture_begin, CALL_ENQUEUE, 0, 5)        \
  X(cuStreamEndCapture, 10000, 0, , _ptsz, hook_capture_end, CALL_ENQUEUE, 0, -1)

// X(name, since, until, the symbol's suffix, hook, call)
#define OTHER_FORMS(X)                                                   \
  X(cuGetProcAddress, 11030, 12000, , hook_get_proc_address, CALL_NONE)  \
  X(cuGetProcAddress, 12000, 0, _v2, hook_get_proc_address, CALL_NONE)   \
  X(cuEventSynchronize, 2000, 0, , hook_event_sync, CALL_EVENT)          \
  X(cuCtxSynchronize, 2000, 13000, , hook_context_sync, CALL_CONTEXT)    \
  X(cuCtxSynchronize, 13000, 0, _v2, hook_context_sync_v2, CALL_CONTEXT) \
  X(cuMemFree, 3020, 0, _v2, hook_free, CALL_FREE)                       \
  X(cuMemFreeHost, 2000, 0, , hook_free, CALL_FREE)                      \
  X(cuEventQuery, 2000, 0, , hook_query, CALL_EVENT)                     \
  X(cuEventCreate, 2000, 0, , hook_event_create, CALL_NONE)              \
  X(cuEventDestroy, 2000, 4000, , hook_event_destroy, CALL_NONE)         \
  X(cuEventDestroy, 4000, 0, _v2, hook_event_destroy, CALL_NONE)         \
  X(cuStreamDestroy, 2000, 4000, , hook_stream_destroy, CALL_NONE)       \
  X(cuStreamDestroy, 4000, 0, _v2, hook_stream_destroy, CALL_NONE)       \
  X(cuCtxDestroy, 2000, 4000, , hook_context_destroy, CALL_NONE)         \
  X(cuCtxDestroy, 4000, 0, _v2, hook_context_destroy, CALL_NONE)         \
  X(cuCtxDetach, 2000, 0, , hook_context_destroy, CALL_NONE)             \
  X(cuGreenCtxDestroy, 12040, 0, , hook_green_destroy, CALL_NONE)        \
  X(cuDevicePrimaryCtxRelease, 7000, 11000, , hook_primary_release, CALL_NONE) \
  X(cuDevicePrimaryCtxRelease, 11000, 0, _v2, hook_primary_release, CALL_NONE) \
  X(cuDevicePrimaryCtxReset, 7000, 11000, , hook_primary_reset, CALL_NONE)     \
  X(cuDevicePrimaryCtxReset, 11000, 0, _v2, hook_primary_reset, CALL_NONE)

#endif
