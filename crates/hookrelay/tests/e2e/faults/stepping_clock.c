// For LD_PRELOAD: adds the seconds in the file `clock-offset`, in the working directory, to the
// wall clock.
#include <fcntl.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *time) {
    int result = syscall(SYS_clock_gettime, clock, time);
    int descriptor = clock == CLOCK_REALTIME ? open("clock-offset", O_RDONLY) : -1;
    if (descriptor >= 0) {
        char text[32] = {0};
        if (read(descriptor, text, sizeof text - 1) > 0) {
            time->tv_sec += atol(text);
        }
        close(descriptor);
    }
    return result;
}
