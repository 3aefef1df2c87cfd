// A program's own queries of events and streams: whether it keeps asking about the same unfinished work.
#ifndef GPURING_QUERIES_H
#define GPURING_QUERIES_H

#include "driver.h"

#pragma GCC visibility push(hidden)

// Whether some thread follows unfinished work, and so needs to be told of new work.
extern bool queries_pending;

// Say that work was queued on a stream, or that an event was recorded. ANY is for one that is not known.
#define ANY (~(word)0)
void queries_note_work(word stream);
void queries_note_record(word event);

// Called before a query. With -polls, the thread may sleep here if the last one found the same work pending.
void queries_before(uint32_t call, word on);
void queries_after(uint32_t call, word on, bool is_event, int status);

#pragma GCC visibility pop

#endif
