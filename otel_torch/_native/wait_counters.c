/* A backend for c10's wait counters. It needs no torch or Python header.
 *
 * c10 finds the init function with dlsym(RTLD_DEFAULT) and calls it once per key. It then calls
 * start and stop on any thread, without the GIL and sometimes under its own locks, so nothing here
 * locks, allocates or makes a system call. All storage is static, and untouched pages cost nothing.
 */
#include <pthread.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default")))
#define LOAD(x) atomic_load_explicit(&(x), memory_order_relaxed)
#define STORE(x, v) atomic_store_explicit(&(x), (v), memory_order_relaxed)
#define ADD(x, v) atomic_fetch_add_explicit(&(x), (v), memory_order_relaxed)
#define SWAP(x, old, v) \
    atomic_compare_exchange_weak_explicit(&(x), &(old), (v), memory_order_relaxed, memory_order_relaxed)

enum {
    MAX_KEYS = 512, /* Later keys share one more slot, the overflow series. */
    MAX_KEY_LENGTH = 200,
    BUCKETS = 31,
    SHARD_BITS = 3,
    SHARDS = 1 << SHARD_BITS,
    RING = 256,
    THREADS_IN_SET = 16,
    SLOT_BITS = 12,
    SLOTS = 1 << SLOT_BITS, /* Each NCCL group takes two for life. */
    NO_SLOT = SLOTS,
    SLOT_TRIES = 64,
    COUNTER_BITS = 10,
    GENERATION_BITS = 8,
    TIME_SHIFT = GENERATION_BITS + SLOT_BITS + 1,
    BACKGROUND_US = 1000000, /* From this length on, the report calls a wait in a histogram slow. */
};
#define COUNTER_MASK ((1u << COUNTER_BITS) - 1)
#define GENERATION_MASK ((1u << GENERATION_BITS) - 1)

/* Inclusive upper bounds in microseconds: BUCKET_BOUNDS in _schema/common.py. */
static const uint64_t BOUNDS[BUCKETS - 1] = {
    1,         2,         5,          10,         20,         50,       100,      200,
    500,       1000,      2000,       5000,       10000,      20000,    50000,    100000,
    200000,    500000,    1000000,    2000000,    5000000,    10000000, 20000000, 50000000,
    100000000, 200000000, 500000000,  1000000000, 2000000000, 3600000000,
};

/* Threads are spread over shards, so that they rarely write to the same cache line. */
struct shard {
    _Alignas(64) _Atomic uint64_t max_us;
    _Atomic uint64_t inverted_min_us; /* ~min, so that zeroed memory means "none yet". */
    struct {
        _Atomic uint64_t count, sum_us;
    } buckets[BUCKETS];
};

struct counter {
    _Alignas(64) _Atomic uint64_t open;
    _Atomic uint64_t background_us; /* Of long waits on threads that are not the job's. */
    _Atomic int ready;
    char key[MAX_KEY_LENGTH + 1];
    struct shard shards[SHARDS];
};

/* Not a thread-local variable, because the first use of one in a loaded library allocates. */
struct thread_set {
    _Atomic int size;
    _Atomic uintptr_t threads[THREADS_IN_SET];
};

/* The three structs below are mirrored in backend.py. */
struct open_wait {
    uint64_t counter, start_us;
};

struct reading {
    uint64_t open, background_us, min_us, max_us, counts[BUCKETS], sums_us[BUCKETS];
};

struct slow_wait {
    uint64_t counter, thread, start_us, duration_us;
};

/* c10/util/WaitCounterDynamicBackend.h */
struct c10_backend {
    void *self;
    intptr_t (*start)(void *self, int64_t now_us);
    void (*stop)(void *self, int64_t now_us, intptr_t context);
    void (*destroy)(void *self);
};

static struct counter counters[MAX_KEYS + 1];
static _Atomic uint64_t keys_seen;
static _Atomic int recording;
static _Atomic unsigned generation = 1; /* Never 0, so that a context of 0 means "not recorded". */
static _Atomic uint64_t slow_us = UINT64_MAX;
static struct thread_set muted, jobs_threads;

/* The waits that are open. A slot is taken while `thread` is set, and `wait` then gets the start time and below it
 * the counter's index plus one. Those are one word so that a reader never pairs a new wait with an old time. */
static struct {
    _Atomic uintptr_t thread;
    _Atomic uint64_t wait;
} slots[SLOTS];

/* A bounded queue with many writers and one reader. A slot's turn is 2 * lap while it is free, and
 * 2 * lap + 1 while it holds a wait. */
static struct {
    _Atomic uint64_t turn;
    struct slow_wait wait;
} ring[RING];
static _Atomic uint64_t ring_head, ring_dropped;
static uint64_t ring_tail;

static void queue_slow_wait(struct slow_wait wait) {
    uint64_t head = LOAD(ring_head);
    for (;;) {
        uint64_t turn = atomic_load_explicit(&ring[head % RING].turn, memory_order_acquire);
        if (turn < 2 * (head / RING)) {
            ADD(ring_dropped, 1);
            return;
        }
        if (turn > 2 * (head / RING)) {
            head = LOAD(ring_head);
        } else if (SWAP(ring_head, head, head + 1)) {
            ring[head % RING].wait = wait;
            atomic_store_explicit(&ring[head % RING].turn, turn + 1, memory_order_release);
            return;
        }
    }
}

static void raise_to(_Atomic uint64_t *highest, uint64_t value) {
    uint64_t seen = LOAD(*highest);
    while (value > seen && !SWAP(*highest, seen, value)) {
    }
}

static int contains(struct thread_set *set, uintptr_t thread) {
    if (LOAD(set->size) == 0 || thread == 0) return 0;
    for (int i = 0; i < THREADS_IN_SET; i++)
        if (LOAD(set->threads[i]) == thread) return 1;
    return 0;
}

static void put(struct thread_set *set, uintptr_t thread, int in) {
    for (int i = 0; i < THREADS_IN_SET; i++) {
        uintptr_t expected = in ? 0 : thread;
        if (atomic_compare_exchange_strong(&set->threads[i], &expected, in ? thread : 0)) {
            ADD(set->size, in ? 1 : -1);
            return;
        }
    }
}

static uint64_t spread(uint64_t thread, int bits) { return thread * UINT64_C(0x9E3779B97F4A7C15) >> (64 - bits); }

static uint64_t take_slot(uintptr_t thread, uint64_t wait) {
    for (uint64_t tries = 0; tries < SLOT_TRIES; tries++) {
        uint64_t slot = (spread(thread, SLOT_BITS) + tries) % SLOTS;
        uintptr_t nobody = 0;
        if (atomic_compare_exchange_strong_explicit(&slots[slot].thread, &nobody, thread, memory_order_acquire,
                                                    memory_order_relaxed)) {
            atomic_store_explicit(&slots[slot].wait, wait, memory_order_release);
            return slot;
        }
    }
    return NO_SLOT;
}

/* Returns the thread that took it. */
static uintptr_t free_slot(uint64_t slot) {
    if (slot == NO_SLOT) return (uintptr_t)pthread_self();
    uintptr_t thread = LOAD(slots[slot].thread);
    STORE(slots[slot].wait, 0);
    atomic_store_explicit(&slots[slot].thread, 0, memory_order_release);
    return thread;
}

static intptr_t start(void *self, int64_t now_us) {
    struct counter *counter = self;
    uintptr_t thread = (uintptr_t)pthread_self();
    if (!LOAD(recording) || contains(&muted, thread)) return 0;
    ADD(counter->open, 1);
    uint64_t slot = take_slot(thread, (uint64_t)now_us << COUNTER_BITS | (uint64_t)(counter - counters + 1));
    /* The start time and the slot travel in the context, because a wait may stop on another thread. */
    return (intptr_t)((uint64_t)now_us << TIME_SHIFT | slot << GENERATION_BITS | LOAD(generation));
}

static void stop(void *self, int64_t now_us, intptr_t context) {
    struct counter *counter = self;
    if (((uint64_t)context & GENERATION_MASK) != LOAD(generation)) return;
    atomic_fetch_sub_explicit(&counter->open, 1, memory_order_relaxed);
    uint64_t thread = free_slot((uint64_t)context >> GENERATION_BITS & (2 * SLOTS - 1));
    if (!LOAD(recording)) return;

    /* The context has room for only the low bits of the time, which give any duration of under 50 days. */
    int64_t elapsed = (int64_t)(((uint64_t)now_us - ((uint64_t)context >> TIME_SHIFT)) << TIME_SHIFT) >> TIME_SHIFT;
    uint64_t duration = elapsed > 0 ? (uint64_t)elapsed : 0, start_us = (uint64_t)now_us - duration;
    if (duration >= BACKGROUND_US && !contains(&jobs_threads, thread)) {
        ADD(counter->background_us, duration);
        return;
    }
    struct shard *shard = &counter->shards[spread(thread, SHARD_BITS)];
    int bucket = 0;
    while (bucket < BUCKETS - 1 && duration > BOUNDS[bucket]) bucket++;
    raise_to(&shard->max_us, duration);
    raise_to(&shard->inverted_min_us, ~duration);
    if (duration) ADD(shard->buckets[bucket].sum_us, duration);
    /* Released last, so that a reader who sees the count also sees its sum, min and max. */
    atomic_fetch_add_explicit(&shard->buckets[bucket].count, 1, memory_order_release);
    if (duration >= LOAD(slow_us))
        queue_slow_wait((struct slow_wait){(uint64_t)(counter - counters), thread, start_us, duration});
}

static void destroy(void *self) { (void)self; }

EXPORT void c10_monitor_wait_counter_dynamic_backend_init_v1(struct c10_backend *backend, const char *key,
                                                             size_t length) {
    uint64_t index = ADD(keys_seen, 1);
    struct counter *counter = &counters[index < MAX_KEYS ? index : MAX_KEYS];
    /* The key is not NUL-terminated. */
    if (index < MAX_KEYS) memcpy(counter->key, key, length < MAX_KEY_LENGTH ? length : MAX_KEY_LENGTH);
    atomic_store_explicit(&counter->ready, 1, memory_order_release);
    *backend = (struct c10_backend){counter, start, stop, destroy};
}

/* The rest is called from Python. */

EXPORT uint64_t otel_torch_keys_seen(void) { return LOAD(keys_seen); }

/* NULL while the slot is not ready, and empty for the overflow slot. */
EXPORT const char *otel_torch_key(uint64_t index) {
    int ready = index <= MAX_KEYS && atomic_load_explicit(&counters[index].ready, memory_order_acquire);
    return ready ? counters[index].key : NULL;
}

EXPORT void otel_torch_read(uint64_t index, struct reading *out) {
    *out = (struct reading){
        .open = LOAD(counters[index].open), .background_us = LOAD(counters[index].background_us), .min_us = UINT64_MAX};
    for (struct shard *shard = counters[index].shards; shard < counters[index].shards + SHARDS; shard++) {
        for (int i = 0; i < BUCKETS; i++) {
            out->counts[i] += atomic_load_explicit(&shard->buckets[i].count, memory_order_acquire);
            out->sums_us[i] += LOAD(shard->buckets[i].sum_us);
        }
        uint64_t min = ~LOAD(shard->inverted_min_us), max = LOAD(shard->max_us);
        if (min < out->min_us) out->min_us = min;
        if (max > out->max_us) out->max_us = max;
    }
}

/* The first slot at or after `slot` in which one of the job's threads waits, or -1. */
EXPORT int64_t otel_torch_next_open(uint64_t slot, struct open_wait *out) {
    for (; slot < SLOTS; slot++) {
        uint64_t wait = atomic_load_explicit(&slots[slot].wait, memory_order_acquire);
        if (wait == 0) continue;
        uintptr_t thread = atomic_load_explicit(&slots[slot].thread, memory_order_acquire);
        if (contains(&jobs_threads, thread) && LOAD(slots[slot].wait) == wait) {
            *out = (struct open_wait){(wait & COUNTER_MASK) - 1, wait >> COUNTER_BITS};
            return (int64_t)slot;
        }
    }
    return -1;
}

EXPORT void otel_torch_mark_jobs_thread(uint64_t thread, int is_jobs) {
    if (contains(&jobs_threads, thread) != is_jobs) put(&jobs_threads, thread, is_jobs);
}

/* One reader at a time. Returns 0 when the ring is empty. */
EXPORT int otel_torch_pop_slow_wait(struct slow_wait *out) {
    uint64_t full = 2 * (ring_tail / RING) + 1;
    if (atomic_load_explicit(&ring[ring_tail % RING].turn, memory_order_acquire) != full) return 0;
    *out = ring[ring_tail % RING].wait;
    atomic_store_explicit(&ring[ring_tail++ % RING].turn, full + 1, memory_order_release);
    return 1;
}

EXPORT uint64_t otel_torch_take_dropped(void) { return atomic_exchange(&ring_dropped, 0); }

/* Keeps the calling thread's waits out of the counters. Our own store calls are not the job's. */
EXPORT void otel_torch_mute_thread(int mute) { put(&muted, (uintptr_t)pthread_self(), mute); }

/* Starts from empty histograms. c10 never removes a backend, so stopping only sets a flag. */
EXPORT void otel_torch_start_recording(uint64_t slow_wait_us) {
    for (uint64_t index = 0; index < LOAD(keys_seen) && index <= MAX_KEYS; index++) {
        STORE(counters[index].background_us, 0);
        for (struct shard *shard = counters[index].shards; shard < counters[index].shards + SHARDS; shard++) {
            if (!LOAD(shard->inverted_min_us)) continue;
            for (int i = 0; i < BUCKETS; i++) STORE(shard->buckets[i].count, 0), STORE(shard->buckets[i].sum_us, 0);
            STORE(shard->max_us, 0);
            STORE(shard->inverted_min_us, 0);
        }
    }
    for (struct slow_wait stale; otel_torch_pop_slow_wait(&stale);) {
    }
    STORE(slow_us, slow_wait_us);
    STORE(recording, 1);
}

EXPORT void otel_torch_stop_recording(void) { STORE(recording, 0); }

/* The child has one thread. The parent's open waits are not its own, and are ignored if they stop. */
static void forget_parent(void) {
    STORE(generation, LOAD(generation) % GENERATION_MASK + 1);
    for (uint64_t index = 0; index < LOAD(keys_seen) && index <= MAX_KEYS; index++) STORE(counters[index].open, 0);
    for (int i = 0; i < SLOTS; i++)
        if (LOAD(slots[i].thread)) free_slot(i);
    for (int i = 0; i < RING; i++) STORE(ring[i].turn, 0);
    for (int i = 0; i < THREADS_IN_SET; i++) STORE(muted.threads[i], 0);
    STORE(muted.size, 0);
    STORE(ring_head, 0);
    STORE(ring_dropped, 0);
    ring_tail = 0;
}

__attribute__((constructor)) static void on_load(void) { pthread_atfork(NULL, NULL, forget_parent); }
