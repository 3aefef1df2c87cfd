// A program for the launcher's tests. It prints "pid N", and then obeys one command a
// line, answering "ok" to each. It prints "signal N" for each signal that it was told
// to catch. It writes the shared memory as the preload library would, and as it never should.
#define _GNU_SOURCE
#include <fcntl.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "layout.h"

static struct shared *memory;
static struct shared_process *process;
static struct shared_thread *thread;
static size_t size;
static int fd;

static void on_signal(int number) {
	char line[] = "signal 00\n";
	line[7] += number / 10;
	line[8] += number % 10;
	if (write(1, line, sizeof line - 1) < 0) _exit(90);
}

static uint64_t now(void) {
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec * 1000000000ull + t.tv_nsec;
}

// Name 1 is the only call.
static void name_the_call(void) {
	static const char call[] = "cuEventSynchronize";
	memcpy(memory->text, call, sizeof call);
	memory->names[1] = (struct shared_name){.length = sizeof call - 1, .kind = NAME_CALL};
}

static void attach(uint32_t pid) {
	struct stat status;
	fd = open(getenv("GPURING_RUN_MEMORY"), O_RDWR);
	if (fd < 0 || fstat(fd, &status) < 0 || (status.st_mode & 0777) != 0600) exit(91);
	memory = mmap(NULL, size = status.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	if (memory->magic != SHARED_MAGIC || strcmp((char *)memory->token, getenv("GPURING_RUN_TOKEN")) != 0) exit(92);
	if (size != sizeof *memory + memory->trace_records * sizeof(struct shared_trace)) exit(93);
	process = &memory->processes[__atomic_fetch_add(&memory->processes_used, 1, __ATOMIC_SEQ_CST)];
	thread = &memory->threads[__atomic_fetch_add(&memory->threads_used, 1, __ATOMIC_SEQ_CST)];
	name_the_call();
	memory->seen |= SEEN_HOOK;
	process->since_ns = now();
	process->pid = thread->pid = thread->tid = pid;
}

static void trace(uint32_t kind, uint64_t count, int finished) {
	uint64_t n = memory->trace_next, at = now();
	struct shared_trace *record = (struct shared_trace *)(memory + 1) + n % memory->trace_records;
	*record = (struct shared_trace){.start_ns = at - 1500, .end_ns = at, .on = 0xab, .work = 7, .count = count,
	                                .pid = getpid(), .tid = getpid(), .kind = kind, .call = 1};
	__atomic_store_n(&record->stamp, finished ? n + 1 : 0, __ATOMIC_SEQ_CST);
	__atomic_store_n(&memory->trace_next, n + 1, __ATOMIC_SEQ_CST);
}

// Small numbers pass more of the launcher's checks than random bytes do.
static void scribble(size_t from, unsigned seed) {
	srand(seed);
	for (size_t i = from / 4; i < size / 4 && i < offsetof(struct shared, text) / 4 + 4096; i++) ((volatile uint32_t *)memory)[i] = (uint32_t)rand() * 2 >> rand() % 32 & -(rand() % 2);
}

int main(void) {
	setvbuf(stdout, NULL, _IOLBF, 0);
	printf("pid %d\n", getpid());
	char line[256], word[32];
	while (fgets(line, sizeof line, stdin)) {
		unsigned long a = 0, b = 0, c = 0, d = 0;
		if (sscanf(line, "%31s %lu %lu %lu %lu", word, &a, &b, &c, &d) < 1) continue;
#define ON(name) else if (strcmp(word, name) == 0)
		ON("exit") return a;
		ON("catch") signal(a, on_signal);
		ON("raise") raise(a);
		ON("tell-parent") kill(getppid(), a);
		ON("leave-group") setpgid(0, 0);
		ON("become") {
			if (setuid(a) < 0) return 97;
		}
		ON("close") close(a);
		ON("attach") attach(a ? a : (uint32_t)getpid());
		ON("unmet") memory->unmet_late_us = a, memory->unmet_cpu_ppm = b;
		ON("waits") process->totals = (struct shared_totals){.waits = a, .waited_ns = b * 1000, .slept_ns = c * 1000, .cpu_ns = d * 1000};
		ON("enter") thread->on = 0xab, thread->since_ns = now(), __atomic_store_n(&thread->call, CALL_ANY | 1, __ATOMIC_SEQ_CST);
		ON("leave") thread->call = 0;
		ON("fault") process->fault = (struct shared_fault){.status = a, .call = 1, .broken = 1, .when = now()};
		ON("recover") process->fault.broken = 0;
		ON("trace") trace(a, b, 1);
		ON("trace-unfinished") trace(a, b, 0);
		ON("scribble") scribble(a, b);
		ON("resize") {
			if (ftruncate(fd, a) == 0) return 94;
		}
		ON("fork") { // the child takes the commands, until it exits; the parent never reaps it
			int gone[2];
			if (pipe(gone) < 0) return 95;
			if (fork() == 0) {
				printf("pid %d\n", getpid());
				continue;
			}
			close(gone[1]);
			if (read(gone[0], word, 1) < 0) return 95;
		}
		else return 96;
		puts("ok");
	}
	return 0;
}
