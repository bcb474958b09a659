/* Nanoseconds per wait in the backend, called through its pointers as c10 does: wait THREADS on|bare */
#include "../otel_torch/_native/wait_counters.c"

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { WAITS = 5000000 };

static struct c10_backend backend;
static _Atomic uint64_t bare[3];

/* The least that a counter with a count, a sum and an open gauge can do. */
static intptr_t bare_start(void *self, int64_t now_us) { return (void)self, ADD(bare[0], 1), now_us; }

static void bare_stop(void *self, int64_t now_us, intptr_t context) {
    (void)self, ADD(bare[0], -1), ADD(bare[1], 1), ADD(bare[2], now_us - context);
}

static void *work(void *argument) {
    volatile struct c10_backend *calls = &backend;
    for (int64_t i = 1; i <= WAITS; i++) calls->stop(calls->self, i + 40, calls->start(calls->self, i));
    return argument;
}

int main(int count, char **arguments) {
    int threads = count == 3 ? atoi(arguments[1]) : 0;
    if (threads < 1 || threads > 2) return 2;
    c10_monitor_wait_counter_dynamic_backend_init_v1(&backend, "key", 3);
    otel_torch_start_recording(1000000);
    if (strcmp(arguments[2], "bare") == 0) backend.start = bare_start, backend.stop = bare_stop;
    pthread_t ids[2];
    struct timespec from, to;
    clock_gettime(CLOCK_MONOTONIC, &from);
    for (int i = 0; i < threads; i++) pthread_create(&ids[i], NULL, work, NULL);
    for (int i = 0; i < threads; i++) pthread_join(ids[i], NULL);
    clock_gettime(CLOCK_MONOTONIC, &to);
    printf("%f\n", ((to.tv_sec - from.tv_sec) * 1e9 + (to.tv_nsec - from.tv_nsec)) / WAITS);
    return 0;
}
