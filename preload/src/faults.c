#include "faults.h"

enum { UNKNOWN_ERROR = 999 };

// The first fault stands, since every call after it fails too; but not one that may be harmless.
void faults_note(uint32_t call, int status) {
  struct shared_fault *f = &process->fault;
  if (__atomic_exchange_n(&f->broken, 1, __ATOMIC_ACQ_REL) && (status == UNKNOWN_ERROR || LOAD(f->status) != UNKNOWN_ERROR)) return;
  STORE(f->status, (uint32_t)status);
  STORE(f->launches, LOAD(process->totals.launches));
  STORE(f->call, call);
  STORE(f->tid, LOAD(thread->tid));
  STORE(f->gpu, LOAD(thread->gpu));
  STORE(f->kernel, LOAD(thread->kernel));
  STORE(f->when, (uint64_t)now());
}

// 999 has harmless causes too, and then later work ends well.
HOT void faults_clear(uint32_t gpu, int64_t since) {
  struct shared_fault *f = &process->fault;
  if (LOAD(f->broken) && LOAD(f->when) < (uint64_t)since && (!LOAD(f->gpu) || LOAD(f->gpu) == gpu)) STORE(f->broken, 0);
}

bool faults_is_fatal(int status) {
  switch (status) {
  case 214: case 220: case 226: case 700: case 702: case 710: case 714: case 715:
  case 716: case 717: case 718: case 719: case 721: case 810: case 911: case UNKNOWN_ERROR:
    return true;
  }
  return false;
}

// Finding no device is a fault if the run has had one, unless CUDA_VISIBLE_DEVICES may have hidden it.
void faults_note_init(uint32_t call, int status) {
  if (!shared) return;
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  uint32_t name = visible ? record_name(NAME_VISIBLE, visible, strlen(visible)) : 0;
  bool names_the_first = visible && visible[0] == '0' && (!visible[1] || visible[1] == ',');
  if (status == OK) {
    if (name) ADD(shared->names[name].count, 1);
    STORE(shared->device_ns, (uint64_t)now());
    if (LOAD(process->fault.call) == call) faults_clear(0, now());
  } else if (status == NO_DEVICE && LOAD(shared->device_ns)) {
    if (!visible || names_the_first || (name && LOAD(shared->names[name].count))) faults_note(call, status);
  }
}
