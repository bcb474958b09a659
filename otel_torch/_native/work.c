/* Stands in for the `wait` of a collective's work, and notes when it returns. work.py says why. */
#include "python.h"

#include <pthread.h>
#include <time.h>

enum { UNDER_WAY = -1, FAILED = 0 }; /* Mirrored in work.py. */

static Object *original, *awaited; /* Python keeps both for ever. */

EXPORT void otel_torch_set_wait(Object *function, Object *by_thread) { original = function, awaited = by_thread; }

/* It keeps an error of the job's, and adds none of ours. */
static void append(Object *states, long long state) {
    Object *kind, *error, *traceback;
    PyErr_Fetch(&kind, &error, &traceback);
    Object *number = PyLong_FromLongLong(state);
    if (number) PyList_Append(states, number);
    Py_DecRef(number);
    PyErr_Restore(kind, error, traceback);
}

static Object *take_awaited(void) {
    Object *thread = PyDict_Size(awaited) ? PyLong_FromUnsignedLong((unsigned long)pthread_self()) : NULL;
    Object *states = thread ? PyDict_GetItem(awaited, thread) : NULL;
    Py_IncRef(states);
    if (states) PyDict_DelItem(awaited, thread);
    Py_DecRef(thread);
    PyErr_Clear();
    return states;
}

EXPORT Object *otel_torch_wait(Object *bound, Object *arguments, Object *keywords) {
    Object *states = take_awaited();
    if (states) append(states, UNDER_WAY);
    Object *result = PyObject_Call(original, arguments, keywords);
    if (states) {
        struct timespec time;
        clock_gettime(CLOCK_REALTIME, &time);
        append(states, result ? time.tv_sec * 1000000000LL + time.tv_nsec : FAILED);
        Py_DecRef(states);
    }
    return result;
}
