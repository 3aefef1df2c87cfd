#include "kernels.h"

enum { MOST_IN_GRAPH = 256, DEEPEST = 8 };

_Alignas(64) uint64_t kernel_slots[KERNEL_BUCKETS][KERNEL_SLOTS];
bool kernels_graphs_record;

int kernels_note(word handle, int name) {
  uint64_t hash = mix(UINT64_MAX, handle), *slots = kernel_slots[hash % KERNEL_BUCKETS];
  int i = 0;
  while (i < KERNEL_SLOTS && LOAD(slots[i]) && (LOAD(slots[i]) ^ hash) / SHARED_NAMES) i++;
  STORE(slots[i < KERNEL_SLOTS ? (uint64_t)i : mix(hash, 1) % KERNEL_SLOTS], hash - hash % SHARED_NAMES + (uint64_t)name);
  return name;
}

int kernels_name(const struct driver *d, word handle) {
  KEEP_ERRNO;
  const char *text;
  int known = kernels_find(handle);
  if (known != UNSEEN && !kernels_unasked(known)) return known;
  bool named = shared && ((known != UNASKED_KERNEL && d->cuFuncGetName && d->cuFuncGetName(&text, handle) == OK) ||
                          (known != UNASKED_FUNCTION && d->cuKernelGetName && d->cuKernelGetName(&text, handle) == OK));
  return kernels_note(handle, named ? (int)record_name(NAME_KERNEL, text, strlen(text)) : 0);
}

struct distinct {
  uint32_t names[MOST_IN_GRAPH];
  size_t count;
};

static void add_kernel(const struct driver *d, word node, struct distinct *found) {
  struct {
    word function;
    unsigned grid[3], block[3], shared_bytes;
    word parameters, extra, kernel, context;
  } p = {0};
  if (d->cuGraphKernelNodeGetParams_v2(node, &p) != OK) return;
  int name = kernels_name(d, p.function && kernels_find(p.kernel) == UNSEEN ? p.function : p.kernel);
  for (size_t i = 0; i < found->count; i++) {
    if (found->names[i] == (uint32_t)name) return;
  }
  if (name > 0 && found->count < MOST_IN_GRAPH) found->names[found->count++] = (uint32_t)name;
}

static void add_graph(const struct driver *d, word graph, struct distinct *found, int depth) {
  enum { KERNEL_NODE = 0, GRAPH_NODE = 4, RECORD_NODE = 7 };
  size_t count = 0;
  word *nodes = d->cuGraphGetNodes(graph, NULL, &count) == OK && count ? calloc(count, sizeof *nodes) : NULL, inner;
  if (!nodes || d->cuGraphGetNodes(graph, nodes, &count) != OK) count = 0;
  for (size_t i = 0; i < count; i++) {
    int type;
    if (d->cuGraphNodeGetType(nodes[i], &type) != OK) continue;
    if (type == KERNEL_NODE) add_kernel(d, nodes[i], found);
    if (type == RECORD_NODE) STORE(kernels_graphs_record, true);
    if (type == GRAPH_NODE && depth < DEEPEST && d->cuGraphChildGraphNodeGetGraph(nodes[i], &inner) == OK) {
      add_graph(d, inner, found, depth + 1);
    }
  }
  free(nodes);
}

void kernels_note_graph(const struct driver *d, word ready, word graph) {
  KEEP_ERRNO;
  struct distinct found = {.count = 0};
  if (shared && d->cuGraphGetNodes && d->cuGraphNodeGetType && d->cuGraphKernelNodeGetParams_v2) add_graph(d, graph, &found, 0);
  kernels_note(ready, (int)record_name(NAME_GRAPH, found.names, found.count * sizeof *found.names));
}
