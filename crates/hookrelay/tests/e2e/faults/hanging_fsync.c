// For LD_PRELOAD: blocks fsync and fdatasync while the file `block-fsync` is in the working
// directory.
#include <sys/syscall.h>
#include <unistd.h>

int fsync(int descriptor) {
    while (access("block-fsync", F_OK) == 0) {
        usleep(10000);
    }
    return syscall(SYS_fsync, descriptor);
}

int fdatasync(int descriptor) {
    return fsync(descriptor);
}
