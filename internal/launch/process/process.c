//go:build cgo

#define _GNU_SOURCE
#include "process.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

// Headers from before Linux 5.3 lack these. They are the same on every processor.
#ifndef SYS_pidfd_open
#define SYS_pidfd_send_signal 424
#define SYS_pidfd_open 434
#endif

static struct {
	sigset_t ignored, blocked;
	struct rlimit files;
	int closed[3];
} original;

// Runs before the Go runtime, which catches or unblocks most signals, raises the
// descriptor limit and opens /dev/null in place of a closed standard stream.
__attribute__((constructor)) static void remember_original(void) {
	for (int number = 1; number < NSIG; number++) {
		struct sigaction action;
		if (sigaction(number, NULL, &action) == 0 && action.sa_handler == SIG_IGN) sigaddset(&original.ignored, number);
	}
	sigprocmask(SIG_BLOCK, NULL, &original.blocked);
	getrlimit(RLIMIT_NOFILE, &original.files);
	for (int fd = 0; fd < 3; fd++) original.closed[fd] = fcntl(fd, F_GETFD) < 0;
}

static int caught_fd = -1;

static void on_signal(int number, siginfo_t *info, void *context) {
	(void)context;
	int saved = errno;
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	struct caught_signal caught = {(int64_t)now.tv_sec * 1000000000 + now.tv_nsec, number, info->si_pid};
	ssize_t written = write(caught_fd, &caught, sizeof caught); // a full pipe holds thousands
	(void)written;
	errno = saved;
}

// The runtime needs these for its own faults and for preemption.
static int is_runtimes(int number) {
	return number == SIGSEGV || number == SIGBUS || number == SIGFPE || number == SIGILL || number == SIGTRAP ||
	       number == SIGSYS || number == SIGURG;
}

void process_catch_signals(int fd) {
	caught_fd = fd;
	struct sigaction action = {.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART};
	sigfillset(&action.sa_mask);
	for (int number = 1; number < NSIG; number++)
		if (!is_runtimes(number) && number != SIGTTOU) sigaction(number, &action, NULL);
	signal(SIGTTOU, SIG_IGN);
}

void process_raise(int number) {
	struct sigaction plain = {.sa_handler = SIG_DFL}, before;
	sigset_t only, mask;
	sigemptyset(&only);
	sigaddset(&only, number);
	int replaced = sigaction(number, &plain, &before) == 0;
	pthread_sigmask(SIG_UNBLOCK, &only, &mask);
	raise(number);
	pthread_sigmask(SIG_SETMASK, &mask, NULL);
	if (replaced) sigaction(number, &before, NULL);
}

// The two children of a threaded process make only async-signal-safe calls.

// systemd names the process that it started in these, and the program checks that it is that one.
// An entry must have room for any pid.
static void take_over_pid(char **envp, int launcher) {
	static const char *const names[] = {"WATCHDOG_PID=", "LISTEN_PID=", "SYSTEMD_EXEC_PID="};
	for (; *envp; envp++) {
		for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
			char *value = *envp + strlen(names[i]);
			if (strncmp(*envp, names[i], strlen(names[i])) || atoi(value) != launcher) continue;
			for (int rest = getpid(); rest; rest /= 10) value++;
			*value = 0;
			for (int rest = getpid(); rest; rest /= 10) *--value = (char)('0' + rest % 10);
		}
	}
}

// Waits for a byte on gate, so that no signal reaches the running program unwitnessed.
// A failure's errno goes back the same way.
_Noreturn static void become_program(const char *path, char **argv, char **envp, int gate, int launcher) {
	char go;
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	take_over_pid(envp, launcher);
	if (read(gate, &go, 1) != 1 || getppid() != launcher) _exit(126);
	for (int number = 1; number < NSIG; number++) {
		struct sigaction action = {.sa_handler = sigismember(&original.ignored, number) ? SIG_IGN : SIG_DFL};
		sigaction(number, &action, NULL);
	}
	setrlimit(RLIMIT_NOFILE, &original.files);
	for (int fd = 0; fd < 3; fd++)
		if (original.closed[fd]) close(fd);
	sigprocmask(SIG_SETMASK, &original.blocked, NULL);
	execvpe(path, argv, envp); // unlike execve, it gives a script with no #! line to the shell
	int cause = errno;
	ssize_t written = write(gate, &cause, sizeof cause);
	(void)written;
	_exit(126);
}

// Keeps every signal blocked, so that what is sent to the whole group stays pending.
// A question is a caught_signal. The answer is the same, with number 0 for "not here".
_Noreturn static void become_witness(int fd, size_t arguments_size, int last_fd, int program) {
	// Under the launcher's name, pkill would signal both, which looks like a signal to the group.
	prctl(PR_SET_NAME, "signal-witness");
	memset(program_invocation_name, 0, arguments_size);
	strncpy(program_invocation_name, "signal-witness", arguments_size - 1);
	for (int other = 0; other <= last_fd; other++)
		if (other != fd) close(other);

	long handle = syscall(SYS_pidfd_open, program, 0); // unlike its pid, this never means another process
	struct caught_signal question;
	while (read(fd, &question, sizeof question) == sizeof question) {
		sigset_t only;
		siginfo_t info;
		sigemptyset(&only);
		sigaddset(&only, question.number);
		if (sigtimedwait(&only, &info, &(struct timespec){0, 0}) < 0 || info.si_pid != question.sender) question.number = 0;
		if (write(fd, &question, sizeof question) < 0) break;
	}
	// The launcher has died.
	if (handle >= 0) syscall(SYS_pidfd_send_signal, handle, SIGKILL, NULL, 0);
	_exit(0);
}

int process_start(const struct process_request *s, int *program, int *witness) {
	int gate[2];
	if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, gate) < 0) return errno;
	sigset_t all;
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, NULL);

	int launcher = getpid();
	*witness = -1;
	if ((*program = fork()) == 0) {
		close(gate[0]);
		become_program(s->path, s->argv, s->envp, gate[1], launcher);
	}
	int cause = errno;
	close(gate[1]);
	if (*program > 0) {
		if ((*witness = fork()) == 0) {
			close(gate[0]);
			become_witness(s->witness_fd, s->arguments_size, s->last_fd, *program);
		}
		cause = errno;
	}
	if (*witness > 0) {
		cause = 0;
		// The end of the input means that exec closed the gate, or that a signal came first.
		if (send(gate[0], "", 1, MSG_NOSIGNAL) == 1 && read(gate[0], &cause, sizeof cause) != sizeof cause) cause = 0;
	}
	close(gate[0]);
	pthread_sigmask(SIG_UNBLOCK, &all, NULL); // one that was blocked from the start is to be passed on too

	for (int i = 0; cause && i < 2; i++) {
		int child = i ? *witness : *program;
		if (child > 0 && kill(child, SIGKILL) == 0) waitpid(child, NULL, 0);
	}
	return cause;
}
