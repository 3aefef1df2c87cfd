// The calls of CUDA's driver that its runtime makes and gpuring's binding does
// not: waits for a context, the other copies and launches, and per-thread forms.
#include <unistd.h>

#include "core.h"

enum { MEMORY_HOST = 1, MEMORY_DEVICE };

EXPORT int cuDevicePrimaryCtxSetFlags_v2(int dev, unsigned flags) {
  ENTER(NEED_INIT);
  TRY(check_ordinal(dev));
  TRY(check_flags(flags));
  devices[dev].flags = flags;
  if (devices[dev].primary) devices[dev].primary->flags = flags;
  return OK;
}

EXPORT int cuCtxSetFlags(unsigned flags) {
  ENTER(NEED_CONTEXT);
  TRY(check_flags(flags));
  BLOCK_WHILE(current()->holding);
  current()->flags = flags;
  return OK;
}

EXPORT int cuCtxGetFlags(unsigned *flags) {
  enum { MAP_HOST = 8 };
  ENTER(NEED_CONTEXT);
  BLOCK_WHILE(current()->holding);
  *flags = current()->flags | MAP_HOST;
  return OK;
}

int cuCtxCreate_v2(handle *, unsigned, int);

EXPORT int cuCtxCreate_v4(handle *h, void *parameters, unsigned flags, int dev) {
  return parameters ? NOT_SUPPORTED : cuCtxCreate_v2(h, flags, dev);
}

// A process is locked while the file that STANDIN_LOCKED names is there.
EXPORT int cuCheckpointProcessGetState(int pid, int *state) {
  ENTER(NEED_INIT);
  const char *file = getenv("STANDIN_LOCKED");
  *state = file && access(file, F_OK) == 0;
  return pid > 0 ? OK : INVALID_VALUE;
}

// It waits for the work that is queued now, and breaks any capture in the context.
static int synchronize(context *c) {
  int status = unsafe_call(0);
  size_t count = 0;
  for (stream *s = streams; s; s = s->next, count++) {
    if (s->object.context == c && s->capture) {
      s->capture = CAPTURE_BROKEN;
      status = CAPTURE_UNSUPPORTED;
    }
  }
  TRY(status);
  stream *first = streams; // new ones go in front
  uint64_t queued[count], *next = queued;
  for (stream *s = first; s; s = s->next) *next++ = s->queued;
  next = queued;
  for (stream *s = first; s; s = s->next, next++) {
    if (s->object.context == c && s->retired < *next) TRY(wait_for(s, *next, 0));
  }
  return health(c->device);
}

EXPORT int cuCtxSynchronize(void) {
  ENTER(NEED_HEALTH);
  return synchronize(current());
}

EXPORT int cuCtxSynchronize_v2(handle h) {
  ENTER(h ? NEED_INIT : NEED_HEALTH);
  context *c = current();
  if (h) TRY(find(h, CONTEXT, 0, (object **)&c));
  return synchronize(c);
}

// Memory that the driver does not know is no error here, and has type 0.
EXPORT int cuPointerGetAttributes(unsigned count, const int *attributes, unsigned **values, uint64_t addr) {
  enum { MEMORY_TYPE = 2 };
  ENTER(NEED_INIT);
  block *b = block_at(addr, 1);
  if (count != 1 || *attributes != MEMORY_TYPE) return INVALID_VALUE;
  **values = !b ? 0 : b->host ? MEMORY_HOST : MEMORY_DEVICE;
  return OK;
}

// Names. A graph's nodes are its operations, and a node's function is made when it is asked for.

EXPORT int cuFuncGetName(const char **name, handle h) {
  ENTER(NEED_INIT);
  function *f;
  TRY(find(h, FUNCTION, 0, (object **)&f));
  *name = kernel_names[f->kernel];
  return OK;
}

EXPORT int cuGraphGetNodes(handle h, op **nodes, size_t *count) {
  ENTER(NEED_HEALTH);
  FIND(graph, g, GRAPH, h);
  size_t n = 0;
  for (op *o = g->ops.head; o && (!nodes || n < *count); o = o->next, n++) {
    if (nodes) nodes[n] = o;
  }
  *count = n;
  return OK;
}

EXPORT int cuGraphNodeGetType(const op *node, int *type) {
  enum { KERNEL_NODE, EMPTY_NODE = 5 };
  ENTER(NEED_INIT);
  *type = node->kind == OP_KERNEL ? KERNEL_NODE : EMPTY_NODE;
  return OK;
}

EXPORT int cuGraphKernelNodeGetParams_v2(const op *node, handle *parameters) {
  ENTER(NEED_CONTEXT);
  if (node->kind != OP_KERNEL) return INVALID_VALUE;
  function *f = new_object(FUNCTION, sizeof *f, current());
  f->kernel = node->kernel;
  *parameters = f->object.handle;
  return OK;
}

// Copies.

static int copy_and_wait(uint64_t dst, uint64_t src, size_t bytes, handle h) {
  TRY(copy(dst, src, bytes, h));
  FIND_STREAM(s, h);
  block *to = block_at(dst, 1);
  return to && to->host ? wait_for(s, s->queued, 0) : OK;
}

typedef struct {
  unsigned type;
  uint64_t host, device, array;
} place;

typedef struct {
  struct {
    size_t x, y;
    place place;
    size_t pitch;
  } from, to;
  size_t width, height;
} copy_2d;

typedef struct {
  struct {
    size_t x, y, z, level;
    place place;
    size_t reserved, pitch, height;
  } from, to;
  size_t width, height, depth;
} copy_3d;

static uint64_t address(place p) { return p.type == MEMORY_HOST ? p.host : p.device; }

// These copy one row, from its start.
#define ROW(c) address(c->to.place), address(c->from.place), c->width

#define COPIES(sync, async, default_stream)                                        \
  EXPORT int cuMemcpy##sync(uint64_t dst, uint64_t src, size_t bytes) {            \
    ENTER(NEED_SUBMIT);                                                            \
    return copy_and_wait(dst, src, bytes, default_stream);                         \
  }                                                                                \
  EXPORT int cuMemcpyDtoH_v2##sync(uint64_t dst, uint64_t src, size_t bytes) {     \
    ENTER(NEED_SUBMIT);                                                            \
    return copy_and_wait(dst, src, bytes, default_stream);                         \
  }                                                                                \
  EXPORT int cuMemcpyDtoHAsync_v2##async(uint64_t dst, uint64_t src, size_t bytes, handle h) { \
    ENTER(NEED_SUBMIT);                                                            \
    return copy(dst, src, bytes, h ? h : default_stream);                          \
  }                                                                                \
  EXPORT int cuMemcpyHtoD_v2##sync(uint64_t dst, uint64_t src, size_t bytes) {     \
    ENTER(NEED_SUBMIT);                                                            \
    return copy(dst, src, bytes, default_stream);                                  \
  }                                                                                \
  EXPORT int cuMemcpyHtoDAsync_v2##async(uint64_t dst, uint64_t src, size_t bytes, handle h) { \
    ENTER(NEED_SUBMIT);                                                            \
    return copy(dst, src, bytes, h ? h : default_stream);                          \
  }                                                                                \
  EXPORT int cuMemcpy2D_v2##sync(const copy_2d *c) {                               \
    ENTER(NEED_SUBMIT);                                                            \
    return c->height == 1 ? copy_and_wait(ROW(c), default_stream) : NOT_SUPPORTED; \
  }                                                                                \
  EXPORT int cuMemcpy3DAsync_v2##async(const copy_3d *c, handle h) {               \
    ENTER(NEED_SUBMIT);                                                            \
    return c->height * c->depth == 1 ? copy(ROW(c), h ? h : default_stream) : NOT_SUPPORTED; \
  }

COPIES(, , 1)
COPIES(_ptds, _ptsz, 2)

// Forms that go through a plain function, and count as a call of that.

int cuStreamSynchronize(handle), cuStreamQuery(handle), cuEventRecord(handle, handle), cuGraphLaunch(handle, handle);
int cuMemcpyAsync(uint64_t, uint64_t, size_t, handle), cuStreamBeginCapture_v2(handle, int), cuStreamEndCapture(handle, handle *);
int cuLaunchKernel(handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, handle, void **, void **);

typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  handle stream;
} launch_config;

static handle per_thread(handle h) { return h ? h : 2; }

static int launch_on(const launch_config *c, handle h, handle f, void **params, void **extra) {
  return cuLaunchKernel(f, c->grid[0], c->grid[1], c->grid[2], c->block[0], c->block[1], c->block[2], c->shared_bytes, h,
                        params, extra);
}

EXPORT int cuLaunchKernelEx(const launch_config *c, handle f, void **params, void **extra) {
  return c ? launch_on(c, c->stream, f, params, extra) : INVALID_VALUE;
}

EXPORT int cuLaunchKernelEx_ptsz(const launch_config *c, handle f, void **params, void **extra) {
  return c ? launch_on(c, per_thread(c->stream), f, params, extra) : INVALID_VALUE;
}

EXPORT int cuLaunchKernel_ptsz(handle f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                               unsigned shared_bytes, handle h, void **params, void **extra) {
  return cuLaunchKernel(f, gx, gy, gz, bx, by, bz, shared_bytes, per_thread(h), params, extra);
}

EXPORT int cuStreamSynchronize_ptsz(handle h) { return cuStreamSynchronize(per_thread(h)); }
EXPORT int cuStreamQuery_ptsz(handle h) { return cuStreamQuery(per_thread(h)); }
EXPORT int cuEventRecord_ptsz(handle e, handle h) { return cuEventRecord(e, per_thread(h)); }
EXPORT int cuGraphLaunch_ptsz(handle exec, handle h) { return cuGraphLaunch(exec, per_thread(h)); }
EXPORT int cuStreamBeginCapture_v2_ptsz(handle h, int mode) { return cuStreamBeginCapture_v2(per_thread(h), mode); }
EXPORT int cuStreamEndCapture_ptsz(handle h, handle *result) { return cuStreamEndCapture(per_thread(h), result); }
EXPORT int cuMemcpyAsync_ptsz(uint64_t dst, uint64_t src, size_t bytes, handle h) {
  return cuMemcpyAsync(dst, src, bytes, per_thread(h));
}

// A wait that no exported function makes, as the runtime's libraries do through the export tables.
EXPORT int standin_private_sync(handle h) { return cuStreamSynchronize(h); }
