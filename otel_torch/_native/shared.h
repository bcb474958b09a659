/* What the files of libotel_torch_process.so have in common. */
#define _GNU_SOURCE
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

enum { SHORT = 1024, LONG = 16384 };

/* census.c. Mirrored in census.py. */
struct task {
    unsigned long long ran, runs, bytes; /* `ran` is in nanoseconds. */
    unsigned long long started, reaped;  /* In clock ticks. */
    unsigned long long first, second;    /* The arguments of its system call. */
    int pid, id, call;
    char name[16], state;
};
int otel_torch_census(int pid, struct task *tasks, int room);

/* descriptors.c */
int move_up(int low);
int otel_torch_open(const char *path, int flags);
int is_our_file(int descriptor, int flags);
void close_file(int descriptor, int flags);

/* gil_monitor.c */
void otel_torch_beat(void);

/* lines.c */
struct place {
    uint64_t frame, instruction; /* Of the innermost frame. They are equal in two looks at one call. */
    int64_t line;
    char file[SHORT]; /* Escaped for JSON. */
};
void otel_torch_look(uint64_t ident, struct place *place);

/* notes.c */
int write_note(const char *path, const char *text, size_t length);
int remove_note(const char *path);
void forget_notes(void);

/* store.c */
void store_set(const char *host, const char *port, const char *key, const char *value, size_t length);
int store_has(const char *key);
void store_hang_up(void);
void forget_store(void);
