/* Opens files at numbers that the job's own files do not reach. _base/descriptors.py says why.
 *
 * The kernel first gives the lowest free number. In Python, the thread would then wait for the GIL, and meanwhile the
 * job could close that number and get it for a file of its own.
 */
#include "shared.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

enum { HIGHEST = 4096 };

static int lowest_of_ours(void) {
    struct rlimit limit;
    int top = getrlimit(RLIMIT_NOFILE, &limit) || limit.rlim_cur > HIGHEST ? HIGHEST : (int)limit.rlim_cur;
    return top - top / 16;
}

static int copy_up(int low) { return fcntl(low, F_DUPFD_CLOEXEC, lowest_of_ours()); }

/* We open files with O_NONBLOCK, and jobs do not. Unlike fstat, this never waits for a file system. */
int is_our_file(int descriptor, int flags) {
    int found = fcntl(descriptor, F_GETFL), telling = O_ACCMODE | O_APPEND | O_NONBLOCK;
    return found >= 0 && (found & telling) == ((flags | O_NONBLOCK) & telling);
}

void close_file(int descriptor, int flags) {
    if (is_our_file(descriptor, flags)) close(descriptor);
}

/* For a descriptor that was made without waiting. */
int move_up(int low) {
    int high = low < 0 ? -1 : copy_up(low);
    if (low >= 0 && (high >= 0 || errno != EBADF)) close(low);
    return high;
}

/* Returns the descriptor, or minus an error's number. That is EBADF if the job closed it in the meantime. */
EXPORT int otel_torch_open(const char *path, int flags) {
    int low = open(path, flags | O_NONBLOCK | O_CLOEXEC, 0600);
    if (low < 0) return -errno;
    if (!is_our_file(low, flags)) return -EBADF;
    if (low >= lowest_of_ours()) return low; /* The job has nearly run out, and a copy might not be had. */
    int high = copy_up(low), error = errno;
    close_file(low, flags);
    if (high < 0) return -error;
    if (is_our_file(high, flags)) return high;
    close(high);
    return -EBADF;
}

/* From its start, as much as there is room for. Returns the length, or a negative number. */
EXPORT int otel_torch_read_file(const char *path, char *text, int room) {
    int file = otel_torch_open(path, O_RDONLY);
    if (file < 0) return file;
    size_t length = 0;
    ssize_t more;
    while ((more = pread(file, text + length, (size_t)room - length, (off_t)length)) > 0) length += (size_t)more;
    if (!is_our_file(file, O_RDONLY)) return -EBADF;
    close(file);
    return more < 0 ? -1 : (int)length;
}
