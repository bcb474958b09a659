/* The update, the backward pass and the batch of a routine step, which is one just like the step before.
 *
 * The model pushes the hooks out of the processor's caches, so each page of memory that they touch costs time. These
 * functions only note what has happened. Python has looked at an earlier step, and has said for how long that will do.
 * Each returns 0 if Python must look again. All are called with the GIL, and are bound to a `struct routine`.
 */
#include "python.h"

#include <math.h>
#include <pthread.h>
#include <time.h>

enum { LOSSES = 16, FLOAT = 6, DOUBLE = 7, INLINE_DIMENSIONS = 5, BYTES_HEADER = 32 };

/* The last fields of c10's TensorImpl. _torch/layout.py has checked each of them. */
struct tensor_end {
    uint64_t dimensions;
    int64_t sizes[INLINE_DIMENSIONS], strides[INLINE_DIMENSIONS], storage_offset, items;
    uint16_t type, unread[3];
    uint64_t dispatch_keys;
};

/* Mirrored in routine.py. Times are nanoseconds since the epoch. A pointer that is only compared holds nothing. */
struct routine {
    /* Where things are in a tensor. `tensor_class` is NULL until that is known. */
    void *tensor_class;
    int64_t impl_at, end_at, storage_at, data_at;

    int64_t moves; /* Backward passes and updates. */

    void *optimizer;
    uint64_t trainer;
    int64_t updates_from, updates_until;
    double last_step; /* By `time.monotonic()`. */
    Object *step_ends;

    int64_t passes, passes_left;
    uint64_t loss_keys; /* The dispatch keys of a loss that can be read, or 0 if losses are not read. */
    int64_t loss_count;
    double losses[LOSSES];

    void *iterator;
    uint64_t thread;
    int64_t batches_until, must_train, moves_at_batch, asked, longest_wait;
    int64_t batch_size, untrained, trained; /* The latter two count samples. */
    Object *thread_key, *loading, *waits, *count_name, *list_class, *tuple_class, *dict_class;
};

/* It is the content of a bytes object, and so on the page that Python has just touched. */
static struct routine *routine_in(Object *bound) { return (struct routine *)((char *)bound + BYTES_HEADER); }

static Object *answer(int is_noted) { return PyLong_FromLong(is_noted); }

static int64_t time_on(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static void *pointer_at(void *start, int64_t offset) { return *(void **)((char *)start + offset); }

static void *class_of(Object *object) { return pointer_at(object, sizeof(void *)); }

/* NULL unless it is a plain tensor. */
static void *impl_of(struct routine *routine, Object *object) {
    return class_of(object) == routine->tensor_class ? pointer_at(object, routine->impl_at) : NULL;
}

static struct tensor_end *end_of(struct routine *routine, void *impl) {
    return impl ? (void *)((char *)impl + routine->end_at) : NULL;
}

/* Without memory for it, the time is left out, and the job gets no error of ours. */
static int append_time(Object *list, int64_t time) {
    Object *number = PyLong_FromLongLong(time);
    int failed = !number || PyList_Append(list, number);
    if (failed) PyErr_Clear();
    Py_DecRef(number);
    return !failed;
}

/* Takes the optimizer. */
BUILTIN(note_update) {
    struct routine *routine = routine_in(bound);
    int64_t time = arguments[0] == routine->optimizer ? time_on(CLOCK_REALTIME) : 0;
    routine->moves++;
    if (time < routine->updates_from || time >= routine->updates_until) return answer(0);
    if ((uint64_t)pthread_self() != routine->trainer) return answer(0);
    routine->last_step = (double)time_on(CLOCK_MONOTONIC) / 1e9;
    return answer(append_time(routine->step_ends, time));
}

static double value_of(struct routine *routine, Object *loss) {
    void *impl = impl_of(routine, loss);
    struct tensor_end *end = end_of(routine, impl);
    if (!end || end->dispatch_keys != routine->loss_keys || end->items != 1) return NAN;
    void *storage = pointer_at(impl, routine->storage_at);
    void *data = storage ? pointer_at(storage, routine->data_at) : NULL;
    if (!data || end->storage_offset) return NAN;
    return end->type == FLOAT ? *(float *)data : end->type == DOUBLE ? *(double *)data : NAN;
}

/* Takes the loss. */
BUILTIN(note_pass) {
    struct routine *routine = routine_in(bound);
    routine->moves++;
    if (routine->passes_left <= 0) return answer(0);
    if (routine->loss_keys) {
        double value = value_of(routine, arguments[0]);
        if (!isfinite(value)) return answer(0);
        routine->losses[routine->loss_count++ % LOSSES] = value;
    }
    routine->passes++, routine->passes_left--;
    routine->trained += routine->untrained, routine->untrained = 0;
    return answer(1);
}

/* An iterator may have the address of the one before, or may have been reset. It then counts from 0. */
static int has_given_batches(struct routine *routine, Object *iterator) {
    Object *count = PyObject_GetAttr(iterator, routine->count_name);
    long given = count ? PyLong_AsLong(count) : -1;
    Py_DecRef(count);
    if (given < 0) PyErr_Clear();
    return given > 0;
}

/* Takes the iterator. */
BUILTIN(note_request) {
    struct routine *routine = routine_in(bound);
    int was_not_trained_on = routine->must_train && routine->moves == routine->moves_at_batch;
    if (arguments[0] != routine->iterator || was_not_trained_on) return answer(0);
    int64_t time = time_on(CLOCK_REALTIME);
    if (time >= routine->batches_until || (uint64_t)pthread_self() != routine->thread) return answer(0);
    if (PyDict_Size(routine->loading) || !has_given_batches(routine, arguments[0])) return answer(0);
    Object *number = PyLong_FromLongLong(time);
    int failed = !number || PyDict_SetItem(routine->loading, routine->thread_key, number);
    if (failed) PyErr_Clear();
    Py_DecRef(number);
    routine->moves_at_batch = routine->moves, routine->asked = time;
    return answer(!failed);
}

static int has_the_usual_size(struct routine *routine, Object *batch) {
    Object *first = batch, *kind = class_of(batch);
    ssize_t position = 0;
    if (kind == routine->list_class) first = PyList_Size(batch) ? PyList_GetItem(batch, 0) : NULL;
    if (kind == routine->tuple_class) first = PyTuple_Size(batch) ? PyTuple_GetItem(batch, 0) : NULL;
    if (kind == routine->dict_class && !PyDict_Next(batch, &position, NULL, &first)) first = NULL;
    void *impl = first ? impl_of(routine, first) : NULL;
    struct tensor_end *end = end_of(routine, impl);
    if (!end || end->dimensions < 1 || end->dimensions > INLINE_DIMENSIONS) return 0;
    return end->sizes[0] == routine->batch_size || (end->dimensions > 1 && end->sizes[1] == routine->batch_size);
}

/* Takes the batch of a request that was noted. With 0, the thread is still listed as loading. */
BUILTIN(note_batch) {
    struct routine *routine = routine_in(bound);
    int64_t time = time_on(CLOCK_REALTIME);
    if (time - routine->asked >= routine->longest_wait || (uint64_t)pthread_self() != routine->thread) return answer(0);
    if (routine->batch_size && !has_the_usual_size(routine, arguments[0])) return answer(0);
    if (append_time(routine->waits, routine->asked) && !append_time(routine->waits, time)) {
        ssize_t length = PyList_Size(routine->waits);
        PyList_SetSlice(routine->waits, length - 1, length, NULL);
    }
    routine->untrained += routine->batch_size;
    if (PyDict_DelItem(routine->loading, routine->thread_key)) PyErr_Clear();
    return answer(1);
}
