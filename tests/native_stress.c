/* Drives the backend from many threads, as c10 would. Built with a sanitizer by test_native.py. */
#include "../otel_torch/_native/wait_counters.c"

#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) ((condition) || (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1), 0))

enum { THREADS = 16, WAITS = 20000, KEYS_PER_THREAD = 40, LONGEST = 1000 };

static struct c10_backend shared;
static _Atomic int running = THREADS;

static struct c10_backend make(const char *text) {
    /* A key of exactly its length, so that AddressSanitizer sees any read past it. */
    size_t length = strlen(text);
    char *key = memcpy(malloc(length), text, length);
    struct c10_backend backend;
    c10_monitor_wait_counter_dynamic_backend_init_v1(&backend, key, length);
    free(key);
    return backend;
}

static void wait_for(struct c10_backend backend, int64_t microseconds) {
    backend.stop(backend.self, 5000 + microseconds, backend.start(backend.self, 5000));
}

static uint64_t total(const uint64_t *values) {
    uint64_t sum = 0;
    for (int i = 0; i < BUCKETS; i++) sum += values[i];
    return sum;
}

static void *work(void *argument) {
    char long_key[3 * MAX_KEY_LENGTH] = {0};
    memset(long_key, 'k', sizeof long_key - 1);
    for (int i = 0; i < KEYS_PER_THREAD; i++) wait_for(make(long_key), 1);
    for (int i = 0; i < WAITS; i++) wait_for(shared, i % LONGEST + 1);
    running--;
    return argument;
}

int main(void) {
    struct reading reading;
    struct slow_wait slow;
    struct open_wait open;
    otel_torch_mark_jobs_thread((uintptr_t)pthread_self(), 1);
    otel_torch_start_recording(LONGEST);
    shared = make("shared");
    struct c10_backend edges = make("edges");

    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) CHECK(pthread_create(&threads[i], NULL, work, NULL) == 0);
    otel_torch_mark_jobs_thread((uintptr_t)threads[0], 1);
    uint64_t queued = 0, seen = 0;
    for (int last = 0; !last;) {
        last = !running;
        otel_torch_read(0, &reading);
        CHECK(reading.open <= THREADS && total(reading.counts) >= seen);
        seen = total(reading.counts);
        CHECK(otel_torch_next_open(0, &open) < 0 || open.start_us == 5000);
        for (uint64_t i = 0; i < otel_torch_keys_seen(); i++)
            CHECK(!otel_torch_key(i) || strlen(otel_torch_key(i)) <= MAX_KEY_LENGTH);
        for (; otel_torch_pop_slow_wait(&slow); queued++) CHECK(slow.counter == 0 && slow.duration_us == LONGEST);
    }
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    otel_torch_mark_jobs_thread((uintptr_t)threads[0], 0);

    CHECK(seen == THREADS * WAITS && reading.open == 0 && reading.min_us == 1 && reading.max_us == LONGEST);
    CHECK(total(reading.sums_us) == (uint64_t)THREADS * (WAITS / LONGEST) * LONGEST * (LONGEST + 1) / 2);
    CHECK(queued + otel_torch_take_dropped() == THREADS * (WAITS / LONGEST));
    otel_torch_read(MAX_KEYS, &reading);
    CHECK(total(reading.counts) == THREADS * KEYS_PER_THREAD + 2 - MAX_KEYS);

    /* Each bound belongs to the bucket below it. */
    for (int i = 0; i < BUCKETS - 1; i++) wait_for(edges, (int64_t)BOUNDS[i]), wait_for(edges, (int64_t)BOUNDS[i] + 1);
    otel_torch_read(1, &reading);
    for (int i = 0; i < BUCKETS; i++) CHECK(reading.counts[i] == (i == 0 || i == BUCKETS - 1 ? 1 : 2));

    otel_torch_start_recording(UINT64_MAX);
    otel_torch_mute_thread(1);
    wait_for(shared, 1);
    otel_torch_mute_thread(0);
    intptr_t first = shared.start(shared.self, 7000), second = shared.start(shared.self, 9000);
    shared.stop(shared.self, 9500, first);
    otel_torch_read(0, &reading);
    CHECK(total(reading.counts) == 1 && reading.open == 1);
    CHECK(otel_torch_next_open(0, &open) >= 0 && open.counter == 0 && open.start_us == 9000);

    /* A wait that is open across a fork is the parent's. */
    int status;
    if (fork() == 0) {
        shared.stop(shared.self, 9900, second);
        otel_torch_read(0, &reading);
        _exit(reading.open != 0 || otel_torch_next_open(0, &open) >= 0 || total(reading.counts) != 1);
    }
    CHECK(wait(&status) > 0 && status == 0);

    /* A long wait of a thread that is not the job's is neither open nor in the histogram. */
    otel_torch_mark_jobs_thread((uintptr_t)pthread_self(), 0);
    CHECK(otel_torch_next_open(0, &open) < 0);
    shared.stop(shared.self, 9000 + BACKGROUND_US, second);
    otel_torch_read(0, &reading);
    CHECK(total(reading.counts) == 1 && reading.background_us == BACKGROUND_US && reading.open == 0);

    /* Waits that find no slot are still counted, also across the time at which a context's clock wraps. */
    intptr_t nested[2 * SLOT_TRIES];
    int64_t wrap = INT64_C(3) << (64 - TIME_SHIFT);
    for (int i = 0; i < 2 * SLOT_TRIES; i++) nested[i] = edges.start(edges.self, wrap - 3);
    for (int i = 0; i < 2 * SLOT_TRIES; i++) edges.stop(edges.self, wrap + 4, nested[i]);
    otel_torch_read(1, &reading);
    CHECK(total(reading.counts) == 2 * SLOT_TRIES && reading.min_us == 7 && reading.max_us == 7);
    for (int i = 0; i < SLOTS; i++) CHECK(slots[i].thread == 0);

    for (int i = 0; i < BUCKETS - 1; i++) printf("%llu\n", (unsigned long long)BOUNDS[i]);
    return 0;
}
