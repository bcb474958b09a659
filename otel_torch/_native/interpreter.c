/* What Python code cannot do safely inside the job. Each function is called with the GIL, and keeps it. */
#include "python.h"

#include <sys/syscall.h>
#include <unistd.h>

/* Other threads. `id_at` is where a thread's state holds its id. Results are appended to the list `out`. */

static ThreadState *first_state(void) { return PyInterpreterState_ThreadHead(PyInterpreterState_Get()); }

static unsigned long id_of(ThreadState *state, size_t id_at) { return *(unsigned long *)((char *)state + id_at); }

/* A thread that is only being started has its starter's id, and comes earlier in the list. */
static ThreadState *state_of(size_t id_at, unsigned long ident) {
    ThreadState *found = NULL;
    for (ThreadState *state = first_state(); state; state = PyThreadState_Next(state))
        if (id_of(state, id_at) == ident) found = state;
    return found;
}

static void hand_over(Object *out, Object *item) {
    if (item) PyList_Append(out, item);
    Py_DecRef(item);
}

EXPORT void otel_torch_threads(size_t id_at, Object *out) {
    for (ThreadState *state = first_state(); state; state = PyThreadState_Next(state))
        hand_over(out, PyLong_FromUnsignedLong(id_of(state, id_at)));
}

/* From the innermost: each frame, or else its code and its line.
 *
 * Python 3.11 makes a frame's object when it is asked for, and that can start a collection. A finalizer may then let go
 * of the GIL, the thread returns from the frame, and Python takes whatever lies there next for a frame. So none may start
 * here. No other code runs until this returns, and so none can see that. */
static void add_frames(size_t id_at, unsigned long ident, int as_lines, Object *out) {
    ThreadState *state = state_of(id_at, ident);
    int was_collecting = PyGC_Disable();
    for (Object *frame = state ? PyThreadState_GetFrame(state) : NULL, *back; frame; frame = back) {
        back = PyFrame_GetBack(frame);
        if (as_lines) {
            hand_over(out, PyFrame_GetCode(frame));
            hand_over(out, PyLong_FromLong(PyFrame_GetLineNumber(frame)));
        } else {
            PyList_Append(out, frame);
        }
        Py_DecRef(frame);
    }
    if (was_collecting) PyGC_Enable();
}

EXPORT void otel_torch_frames(size_t id_at, unsigned long ident, Object *out) { add_frames(id_at, ident, 0, out); }

/* It is bound to `id_at`, and takes the thread. */
BUILTIN(codes_and_lines) {
    Object *out = PyList_New(0);
    if (out) add_frames(PyLong_AsUnsignedLong(bound), PyLong_AsUnsignedLong(arguments[0]), 1, out);
    return out;
}

/* The exception that a thread is handling. It is this `word` of Python's record. */
EXPORT void otel_torch_handled(size_t id_at, unsigned long ident, int word, Object *out) {
    ThreadState *state = _PyErr_GetTopmostException ? state_of(id_at, ident) : NULL;
    Object *error = state ? _PyErr_GetTopmostException(state)[word] : NULL;
    if (error) PyList_Append(out, error);
}

/* Calls whose exceptions Python would only print. */

static int raise_again(void *error) {
    Object *kind = PyObject_Type(error);
    PyErr_SetObject(kind, error);
    Py_DecRef(kind);
    Py_DecRef(error);
    return -1;
}

/* What a signal's handler raises in `function` is raised again in the job's code, which is where it would have been
 * raised without us. `function` is then called once more, to finish what it must not leave undone. */
EXPORT void otel_torch_call_losing_nothing(Object *function) {
    Object *result = PyObject_CallNoArgs(function), *kind, *error, *traceback;
    Py_DecRef(result);
    if (result) return;
    int is_main_thread = syscall(SYS_gettid) == getpid();
    if (PyErr_ExceptionMatches(PyExc_RecursionError)) PyErr_Clear(); /* It had no room. */
    if (!is_main_thread) return;
    PyErr_Fetch(&kind, &error, &traceback);
    if (!kind) return;
    PyErr_NormalizeException(&kind, &error, &traceback);
    if (traceback) PyException_SetTraceback(error, traceback);
    Py_DecRef(kind);
    Py_DecRef(traceback);
    Py_DecRef(PyObject_CallNoArgs(function));
    PyErr_Clear();
    if (Py_AddPendingCall(raise_again, error)) Py_DecRef(error);
}
