// The host callback. It runs on a driver's thread, so it never enters Go and
// never calls the driver.
#include <errno.h>
#include <sys/eventfd.h>

#include "native.h"

gn_bell *gn_bell_new(int fd) {
  gn_bell *bell = malloc(sizeof *bell);
  if (bell) *bell = (gn_bell){.refs = 1, .lock = PTHREAD_MUTEX_INITIALIZER, .fd = fd};
  return bell;
}

// Taking the lock waits out a write in progress.
void gn_bell_close(gn_bell *bell) {
  pthread_mutex_lock(&bell->lock);
  bell->fd = -1;
  pthread_mutex_unlock(&bell->lock);
}

void gn_bell_retain(gn_bell *bell) { __atomic_add_fetch(&bell->refs, 1, __ATOMIC_RELAXED); }

void gn_bell_release(gn_bell *bell) {
  if (__atomic_sub_fetch(&bell->refs, 1, __ATOMIC_ACQ_REL) == 0) {
    pthread_mutex_destroy(&bell->lock);
    free(bell);
  }
}

// CUDA skips this after a fault; the bell's few bytes are then never freed.
void gn_bell_ring(void *data) {
  gn_bell *bell = data;
  if (!__atomic_exchange_n(&bell->rung, 1, __ATOMIC_SEQ_CST)) {
    pthread_mutex_lock(&bell->lock);
    while (bell->fd >= 0 && eventfd_write(bell->fd, 1) < 0 && errno == EINTR) {
    }
    pthread_mutex_unlock(&bell->lock);
  }
  gn_bell_release(bell);
}

void gn_bell_callback(gn_stream s, gn_status status, void *bell) {
  (void)s;
  (void)status;
  gn_bell_ring(bell);
}
