// What the manual's C fragments use and do not declare.
#include <gpuring.h>
#include <stdio.h>

extern gpuring_stream stream;
extern gpuring_queue queue;
extern gpuring_mark mark;
extern void *cuda_stream;
extern int fd, rank, rows;
extern uint64_t request_id;

void launch_step(void *cuda_stream);
