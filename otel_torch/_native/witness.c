/* Speaks for the process when no Python code can: while one call keeps the GIL, and after Python has finalized.
 *
 * Python prepares every text beforehand, as a template, and says where an interpreter keeps its frames. This file
 * needs no Python header. It reads the interpreter's memory only through /proc/self/mem, which cannot crash.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <netdb.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define EXPORT __attribute__((visibility("default")))

enum { SHORT = 1024, LONG = 16384, MAX_CHILDREN = 256, MAX_FRAMES = 256, MAX_THREADS = 4096 };
static const double PERIOD = 0.25;      /* Between two looks. */
static const double HELD_FROM = 0.6;    /* Python's threads beat several times a second. */
static const double SUSPENDED = 3.0;    /* A look this late means that the whole process was stopped. */
static const double COMPUTING = 0.05;   /* Of a core. */
static const double ABORT_GRACE = 2.0;
static const double RECONNECT = 1.0;    /* The least time between two tries to reach the store. */

/* The three structs below are mirrored in witness.py. Offsets are in bytes. */
struct layout {
    uint64_t interpreter, first_thread, line_of, code_type; /* Addresses: two of them of functions. */
    int64_t thread_next, thread_id, thread_frame, cframe_frame; /* The last is -1 where there is no cframe. */
    int64_t frame_code, frame_previous, frame_instruction, instruction_is_index;
    int64_t code_file, code_start, text_length, text_state, ascii_data, compact_data;
    char stdlib[SHORT], ours[SHORT];
};

struct orders {
    uint64_t thread;
    double timeout;       /* After so long, a hold with no lease is a stall. */
    double lease_until;   /* By CLOCK_MONOTONIC. */
    double report_after;  /* Later than the timeout where other ranks may give the verdict. */
    double exchange_period; /* Of the Python thread that answers the other ranks. */
    double abort_blocked, abort_computing; /* 0 for never. */
    int64_t exit_code, children[MAX_CHILDREN];
    char host[SHORT], port[16], key[SHORT], heard_key[SHORT], post[SHORT];
    char message[SHORT], abort_message[SHORT];
    char path[4 * SHORT], note[LONG], abort_note[LONG];
};

struct place {
    uint64_t frame, instruction; /* Of the innermost frame. They are equal in two looks at one call. */
    int64_t line;
    char file[SHORT]; /* Escaped for JSON. */
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t stop_signal;
static struct layout layout;
static struct orders orders;
static pthread_t thread;
static int running, stopping;
static _Atomic int64_t last_beat_ms, exchange_beat_ms, task;

static double seconds_on(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

/* Finding the line. */

static uint64_t word(int memory, uint64_t address) {
    uint64_t value;
    return pread(memory, &value, sizeof value, (off_t)address) == sizeof value ? value : 0;
}

static void read_text(int memory, uint64_t text, char *out) {
    uint64_t length = word(memory, text + layout.text_length), state = word(memory, text + layout.text_state);
    uint64_t width = state >> 2 & 7, data = text + (state >> 6 & 1 ? layout.ascii_data : layout.compact_data);
    size_t used = 0;
    for (uint64_t i = 0; i < length && width <= 4 && used < SHORT - 8; i++) {
        uint32_t letter = 0;
        if (pread(memory, &letter, width, (off_t)(data + i * width)) != (ssize_t)width) break;
        if (letter >= 0x20 && letter < 0x7f && letter != '"' && letter != '\\')
            out[used++] = (char)letter;
        else
            used += (size_t)sprintf(out + used, "\\u%04x", letter > 0xffff ? 0xfffd : letter);
    }
    out[used] = 0;
}

static int is_the_users(const char *file) {
    return *file && *file != '<' && !strstr(file, "-packages/") && strncmp(file, layout.stdlib, strlen(layout.stdlib)) &&
           strncmp(file, layout.ours, strlen(layout.ours));
}

static uint64_t innermost_frame(int memory, uint64_t ident) {
    uint64_t state = ((uint64_t(*)(uint64_t))layout.first_thread)(layout.interpreter);
    for (int i = 0; state && i < MAX_THREADS; i++, state = word(memory, state + layout.thread_next)) {
        if (word(memory, state + layout.thread_id) != ident) continue;
        uint64_t frame = word(memory, state + layout.thread_frame);
        if (layout.cframe_frame >= 0) frame = word(memory, frame + layout.cframe_frame);
        if (frame) return frame; /* A thread that is only being started has its starter's id, and no frame. */
    }
    return 0;
}

static uint64_t instruction_of(int memory, uint64_t frame) {
    uint64_t value = word(memory, frame + layout.frame_instruction);
    return layout.instruction_is_index ? (uint32_t)value : value;
}

/* The innermost line of the user's own code, or else of any. The interpreter works out the line from a code object
 * itself, so that is asked only of a thread that has not moved since `place` was last filled in. */
EXPORT void otel_torch_look(uint64_t ident, struct place *place) {
    int memory = layout.interpreter ? open("/proc/self/mem", O_RDONLY | O_CLOEXEC) : -1;
    uint64_t frame = memory < 0 ? 0 : innermost_frame(memory, ident);
    uint64_t instruction = frame ? instruction_of(memory, frame) : 0;
    if (frame != place->frame || instruction != place->instruction) {
        *place = (struct place){.frame = frame, .instruction = instruction};
    } else if (!place->line) {
        for (int i = 0; frame && i < MAX_FRAMES; i++, frame = word(memory, frame + layout.frame_previous)) {
            uint64_t code = word(memory, frame + layout.frame_code) & ~UINT64_C(3);
            if (word(memory, code + sizeof(void *)) != layout.code_type) continue;
            char file[SHORT];
            read_text(memory, word(memory, code + layout.code_file), file);
            if (place->line && !is_the_users(file)) continue;
            uint64_t at = instruction_of(memory, frame);
            uint64_t offset = layout.instruction_is_index ? 2 * at : at - code - layout.code_start;
            if (offset > INT32_MAX) continue;
            int line = ((int (*)(uint64_t, int))layout.line_of)(code, (int)offset);
            place->line = line > 0 ? line : 0;
            memcpy(place->file, file, SHORT);
            if (is_the_users(file)) break;
        }
    }
    if (memory >= 0) close(memory);
}

/* Filling in templates. Some control characters stand for facts; witness.py names them. */

struct facts {
    double held, lease_left;
    int computing, stuck, exit_code;
    const struct place *place;
};

static size_t fill(const char *template, const struct facts *facts, char *out, size_t room) {
    size_t used = 0;
    for (; *template && used + SHORT < room; template ++) {
        char *at = out + used;
        /* Whole numbers, since the job may have set a locale with a decimal comma. */
        switch (*template) {
        case 1: used += (size_t)sprintf(at, "%lde-3", (long)(facts->held * 1e3)); break;
        case 2: used += (size_t)sprintf(at, "%s", facts->computing ? "true" : "false"); break;
        case 3: used += (size_t)sprintf(at, "%s", facts->place->file); break;
        case 4: used += (size_t)sprintf(at, "%ld", (long)facts->place->line); break;
        case 5: used += (size_t)sprintf(at, "%lde-3", (long)(facts->lease_left * 1e3)); break;
        case 6: used += (size_t)sprintf(at, "%d", facts->exit_code); break;
        case 7: used += (size_t)sprintf(at, "%ld", (long)facts->held); break;
        case 8: used += (size_t)sprintf(at, "%s", facts->stuck ? "true" : "false"); break;
        case 11: used += (size_t)sprintf(at, "%ld", (long)(seconds_on(CLOCK_REALTIME) * 1e9)); break;
        default: out[used++] = *template;
        }
    }
    return used;
}

static void write_filled(int descriptor, const char *template, const struct facts *facts) {
    char text[LONG + 2 * SHORT];
    ssize_t ignored = write(descriptor, text, fill(template, facts, text, sizeof text));
    (void)ignored; /* There is nobody left to tell. */
}

static void write_file(const char *path, const char *template, const struct facts *facts) {
    int descriptor = *path ? open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600) : -1;
    if (descriptor < 0) return;
    write_filled(descriptor, template, facts);
    close(descriptor);
}

/* The three requests of torch's TCPStore that tell the other ranks. */

enum { STORE_VALIDATE = 0, STORE_SET = 1, STORE_CHECK = 5, STORE_READY = 0 };
static const uint32_t STORE_MAGIC = 0x3C85F7CE;

static int sent(int store, const void *data, size_t length) {
    return send(store, data, length, MSG_NOSIGNAL) == (ssize_t)length;
}

static int sent_text(int store, const char *text, uint64_t length) {
    return sent(store, &length, sizeof length) && sent(store, text, length);
}

/* In one piece: the server hangs up on a client whose first byte arrives without the rest. */
static int greeted(int store) {
    uint8_t greeting[1 + sizeof STORE_MAGIC] = {STORE_VALIDATE};
    memcpy(greeting + 1, &STORE_MAGIC, sizeof STORE_MAGIC);
    return sent(store, greeting, sizeof greeting);
}

static int connect_to_store(const struct orders *now) {
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM}, *found;
    if (!*now->host || getaddrinfo(now->host, now->port, &hints, &found)) return -1;
    int store = -1;
    for (struct addrinfo *each = found; each && store < 0; each = each->ai_next) {
        struct timeval patience = {.tv_sec = 1};
        if ((store = socket(each->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0)) < 0) continue;
        setsockopt(store, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
        setsockopt(store, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
        if (connect(store, each->ai_addr, each->ai_addrlen) || !greeted(store)) {
            close(store);
            store = -1;
        }
    }
    freeaddrinfo(found);
    return store;
}

static int posted(int store, const struct orders *now, const struct facts *facts) {
    char text[3 * SHORT];
    size_t length = fill(now->post, facts, text, sizeof text);
    return sent(store, &(uint8_t){STORE_SET}, 1) && sent_text(store, now->key, strlen(now->key)) &&
           sent_text(store, text, length);
}

static int was_heard(int store, const struct orders *now) {
    uint8_t answer;
    return sent(store, &(uint8_t){STORE_CHECK}, 1) && sent(store, &(uint64_t){1}, 8) &&
           sent_text(store, now->heard_key, strlen(now->heard_key)) && recv(store, &answer, 1, 0) == 1 &&
           answer == STORE_READY;
}

/* Watching. */

struct hold {
    double since, cpu_since, still_since;
    int judged, reported;
    struct place place;
};

/* Only the watching thread uses these. */
static int store = -1;
static double connect_from;

static void hang_up(void) {
    if (store >= 0) close(store);
    store = -1;
}

static void tell_the_others(const struct orders *now, const struct facts *facts) {
    if (store < 0 && *now->host && seconds_on(CLOCK_MONOTONIC) >= connect_from) {
        store = connect_to_store(now);
        connect_from = seconds_on(CLOCK_MONOTONIC) + RECONNECT;
    }
    if (store >= 0 && !posted(store, now, facts)) hang_up();
}

static void end_the_process(const struct orders *now, const struct facts *facts) {
    write_filled(STDERR_FILENO, now->abort_message, facts);
    write_file(now->path, now->abort_note, facts);
    for (int i = 0; i < MAX_CHILDREN && now->children[i] > 0; i++) kill((pid_t)now->children[i], SIGKILL);
    _exit((int)now->exit_code);
}

static void speak(struct hold *hold, const struct orders *now, double time) {
    struct place before = hold->place;
    otel_torch_look(now->thread, &hold->place);
    /* If the thread moves, the GIL is not what keeps Python's threads from beating. */
    if (hold->place.frame != before.frame || hold->place.instruction != before.instruction) {
        hold->still_since = before.frame ? time : hold->since;
    }
    double held = time - hold->still_since, cpu = seconds_on(CLOCK_PROCESS_CPUTIME_ID) - hold->cpu_since;
    int excused = now->lease_until > time || !hold->place.frame;
    struct facts facts = {held, now->lease_until - time, cpu > COMPUTING * (time - hold->since),
                          !excused && held >= now->timeout, (int)now->exit_code, &hold->place};
    tell_the_others(now, &facts);
    write_file(now->path, now->note, &facts);
    if (!facts.stuck || held < now->report_after) return;
    if (!hold->judged && !(store >= 0 && was_heard(store, now))) {
        write_filled(STDERR_FILENO, now->message, &facts);
        hold->reported = 1;
    }
    hold->judged = 1;
    double limit = facts.computing ? now->abort_computing : now->abort_blocked;
    if (limit > 0 && held >= limit + ABORT_GRACE) end_the_process(now, &facts);
}

static _Atomic int64_t ended_hold_ms;
static struct place ended_place;

static void *watch(void *unused) {
    static struct orders now;
    struct hold hold = {0};
    double looked = seconds_on(CLOCK_MONOTONIC);
    task = syscall(SYS_gettid);
    pthread_mutex_lock(&lock);
    while (!stopping) {
        double until = seconds_on(CLOCK_MONOTONIC) + PERIOD;
        struct timespec deadline = {(time_t)until, (long)((until - (double)(time_t)until) * 1e9)};
        pthread_cond_timedwait(&stop_signal, &lock, &deadline);
        double time = seconds_on(CLOCK_MONOTONIC);
        if (time - looked > SUSPENDED) last_beat_ms = (int64_t)(time * 1e3);
        double beat = (double)last_beat_ms / 1e3;
        int over = hold.since && (beat > hold.since || stopping), held = !stopping && time - beat > HELD_FROM;
        if (over && hold.reported) {
            ended_place = hold.place;
            ended_hold_ms = (int64_t)((beat - hold.still_since) * 1e3);
        }
        /* Under a run of shorter calls Python's threads beat, but get too few turns to answer a round in time. */
        int slow = !stopping && *orders.host && time - (double)exchange_beat_ms / 1e3 > orders.exchange_period + 1;
        if (over || held || slow) now = orders;
        pthread_mutex_unlock(&lock);
        if (over) {
            if (*now.path) unlink(now.path);
            hold = (struct hold){0};
        }
        if (held) {
            if (!hold.since) hold.since = hold.still_since = beat, hold.cpu_since = seconds_on(CLOCK_PROCESS_CPUTIME_ID);
            speak(&hold, &now, time);
        } else if (slow) {
            tell_the_others(&now, &(struct facts){.lease_left = now.lease_until - time, .place = &hold.place});
        } else {
            hang_up();
        }
        looked = seconds_on(CLOCK_MONOTONIC);
        pthread_mutex_lock(&lock);
    }
    pthread_mutex_unlock(&lock);
    return unused;
}

/* The rest is called from Python. */

EXPORT void otel_torch_beat(void) { last_beat_ms = (int64_t)(seconds_on(CLOCK_MONOTONIC) * 1e3); }

EXPORT void otel_torch_exchange_beat(void) { exchange_beat_ms = (int64_t)(seconds_on(CLOCK_MONOTONIC) * 1e3); }

EXPORT void otel_torch_set_layout(const struct layout *given) { layout = *given; }

EXPORT void otel_torch_set_orders(const struct orders *given) {
    pthread_mutex_lock(&lock);
    orders = *given;
    pthread_mutex_unlock(&lock);
}

/* The length in milliseconds of a hold that was reported and has ended since the last call, or 0. */
EXPORT int64_t otel_torch_take_ended_hold(struct place *place) {
    if (!ended_hold_ms) return 0;
    pthread_mutex_lock(&lock);
    *place = ended_place;
    int64_t length = atomic_exchange(&ended_hold_ms, 0);
    pthread_mutex_unlock(&lock);
    return length;
}

EXPORT int otel_torch_start_watching(void) {
    if (running) return 0;
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&stop_signal, &monotonic);
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous); /* The thread inherits this. */
    stopping = 0;
    otel_torch_beat();
    int error = pthread_create(&thread, NULL, watch, NULL);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    running = !error;
    return error;
}

/* Returns the kernel's id of the thread that has ended, or 0. One that is blocked in I/O is left to end by itself. */
EXPORT int64_t otel_torch_stop_watching(void) {
    if (!running) return 0;
    pthread_mutex_lock(&lock);
    stopping = 1;
    pthread_cond_signal(&stop_signal);
    pthread_mutex_unlock(&lock);
    double until = seconds_on(CLOCK_REALTIME) + 0.2;
    struct timespec deadline = {(time_t)until, (long)((until - (double)(time_t)until) * 1e9)};
    if (pthread_timedjoin_np(thread, NULL, &deadline)) pthread_detach(thread);
    running = 0;
    return task;
}

static char exit_path[4 * SHORT], exit_note[LONG];

#ifdef __GLIBC__
static void at_exit(int status, void *unused) {
    (void)unused;
    if (status & 0xff) write_file(exit_path, exit_note, &(struct facts){.exit_code = status & 0xff});
}
#endif

EXPORT void otel_torch_write_if_exit_fails(const char *path, const char *note) {
    snprintf(exit_path, sizeof exit_path, "%s", path);
    snprintf(exit_note, sizeof exit_note, "%s", note);
#ifdef __GLIBC__
    on_exit(at_exit, NULL);
#endif
}

static void forget_in_child(void) {
    pthread_mutex_init(&lock, NULL);
    running = exit_path[0] = 0;
    ended_hold_ms = 0;
    store = -1;
}

__attribute__((constructor)) static void handle_forks(void) { pthread_atfork(NULL, NULL, forget_in_child); }
