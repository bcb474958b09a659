/* Python's functions are declared here, so that one build serves every version, and needs no header of Python's. */
#include "shared.h"

#include <sys/types.h>

typedef struct object Object;
typedef struct thread_state ThreadState;

extern void *PyInterpreterState_Get(void);
extern ThreadState *PyInterpreterState_ThreadHead(void *), *PyThreadState_Next(ThreadState *), *PyEval_SaveThread(void);
extern void PyEval_RestoreThread(ThreadState *);
extern Object *PyThreadState_GetFrame(ThreadState *), *PyFrame_GetBack(Object *), *PyFrame_GetCode(Object *);
extern Object *PyLong_FromLong(long), *PyLong_FromUnsignedLong(unsigned long), *PyObject_CallNoArgs(Object *);
extern Object *PyObject_Type(Object *), *PyExc_RecursionError, *PyList_New(ssize_t);
extern unsigned long PyLong_AsUnsignedLong(Object *);
extern Object *PyLong_FromLongLong(long long), *PyObject_GetAttr(Object *, Object *);
extern Object *PyList_GetItem(Object *, ssize_t), *PyTuple_GetItem(Object *, ssize_t);
extern ssize_t PyList_Size(Object *), PyTuple_Size(Object *), PyDict_Size(Object *);
extern int PyDict_SetItem(Object *, Object *, Object *), PyDict_DelItem(Object *, Object *);
extern int PyDict_Next(Object *, ssize_t *, Object **, Object **);
extern Object *PyDict_GetItem(Object *, Object *), *PyObject_Call(Object *, Object *, Object *);
extern void Py_IncRef(Object *), PyErr_Restore(Object *, Object *, Object *);
extern int PyList_SetSlice(Object *, ssize_t, ssize_t, Object *);
extern long PyLong_AsLong(Object *);
extern double PyFloat_AsDouble(Object *);
extern char *PyByteArray_AsString(Object *);
extern int PyFrame_GetLineNumber(Object *), PyList_Append(Object *, Object *), PyGC_Enable(void), PyGC_Disable(void);
extern int PyErr_ExceptionMatches(Object *), PyException_SetTraceback(Object *, Object *);
extern int Py_AddPendingCall(int (*)(void *), void *);
extern void Py_DecRef(Object *), PyErr_Clear(void), PyErr_SetObject(Object *, Object *);
extern void PyErr_Fetch(Object **, Object **, Object **), PyErr_NormalizeException(Object **, Object **, Object **);
extern Object **_PyErr_GetTopmostException(ThreadState *) __attribute__((weak)); /* Until Python 3.12. */

/* A function that Python calls directly, as _base/library.py arranges. It gets the object that it is bound to. */
#define BUILTIN(name) EXPORT Object *otel_torch_##name(Object *bound, Object *const *arguments, ssize_t count)
