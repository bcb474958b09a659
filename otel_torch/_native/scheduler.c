/* What the kernel's scheduler says of one of the job's threads, and the sleep between two samples of it.
 *
 * The state is read right after the thread's stack was, and without the GIL. So a thread that only waited for the GIL
 * counts as ready to run, and has had no time to move on. In Python, each system call would give it that time.
 */
#include "python.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* Mirrored in scheduler.py. */
struct times {
    unsigned long long ran, queued; /* Nanoseconds so far. */
};
enum { WOKEN = 1, BLOCKED = 2 };

static void read_of(int task, const char *name, char *text, size_t size) {
    char path[64];
    snprintf(path, sizeof path, "/proc/self/task/%d/%s", task, name);
    int file = otel_torch_open(path, O_RDONLY);
    ssize_t length = file < 0 ? 0 : pread(file, text, size - 1, 0);
    text[length > 0 ? length : 0] = 0;
    if (file >= 0) close_file(file, O_RDONLY);
}

static int is_blocked(int task) {
    char text[96];
    read_of(task, "stat", text, sizeof text);
    const char *end_of_name = strrchr(text, ')');
    return end_of_name && end_of_name[1] && end_of_name[2] != 'R';
}

/* Returns whether the thread is blocked. What the kernel does not say of its times is left as it was. */
EXPORT int otel_torch_thread_state(int task, struct times *out) {
    char text[96];
    int blocked = is_blocked(task);
    read_of(task, "schedstat", text, sizeof text);
    sscanf(text, "%llu %llu", &out->ran, &out->queued);
    return blocked;
}

/* These two are bound to a bytearray, which says whether the sleeper is to wake. */

static _Atomic uint32_t *word_in(Object *bound) { return (_Atomic uint32_t *)PyByteArray_AsString(bound); }

BUILTIN(wake) {
    _Atomic uint32_t *word = word_in(bound);
    if (!atomic_exchange(word, 1)) syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
    return PyLong_FromLong(0);
}

/* Takes a moment by `time.monotonic()`, and a thread whose state is read first, or 0. Reading it here saves taking the
 * GIL once more. */
BUILTIN(sleep_until) {
    _Atomic uint32_t *word = word_in(bound);
    double until = PyFloat_AsDouble(arguments[0]);
    int task = (int)PyLong_AsUnsignedLong(arguments[1]);
    struct timespec deadline = {(time_t)until, (long)((until - (double)(time_t)until) * 1e9) + 1};
    if (deadline.tv_nsec >= 1000000000) deadline = (struct timespec){deadline.tv_sec + 1, 0};

    ThreadState *own = PyEval_SaveThread();
    int blocked = task && is_blocked(task);
    while (!*word) {
        long failed = syscall(SYS_futex, word, FUTEX_WAIT_BITSET_PRIVATE, 0, &deadline, NULL, FUTEX_BITSET_MATCH_ANY);
        if (failed && errno != EINTR) break;
    }
    PyEval_RestoreThread(own);

    otel_torch_beat(); /* Python runs. */
    return PyLong_FromLong((atomic_exchange(word, 0) ? WOKEN : 0) | (blocked ? BLOCKED : 0));
}
