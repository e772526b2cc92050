// Preload this to make the disk misbehave for as long as a file is in the folder DISK_FAULTS:
//   full     a write that would make a file longer fails with ENOSPC
//   broken   fsync fails with EIO
//   flawed   fsync fails with EIO on the store's file, and works on its log
//   stalled  fsync waits
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static int is(const char *fault) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("DISK_FAULTS"), fault);
    return access(path, F_OK) == 0;
}

static int fail(int cause) {
    errno = cause;
    return -1;
}

static int is_store(int fd) {
    char link[64], path[4096];
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    ssize_t length = readlink(link, path, sizeof path);
    return length > 3 && memcmp(path + length - 3, ".db", 3) == 0;
}

static int synced(long call, int fd) {
    while (is("stalled")) usleep(1000);
    return is("broken") || (is("flawed") && is_store(fd)) ? fail(EIO) : syscall(call, fd);
}

int fsync(int fd) { return synced(SYS_fsync, fd); }
int fdatasync(int fd) { return synced(SYS_fdatasync, fd); }

ssize_t pwrite64(int fd, const void *bytes, size_t count, off64_t at) {
    struct stat64 file;
    if (is("full") && fstat64(fd, &file) == 0 && at + (off64_t)count > file.st_size) return fail(ENOSPC);
    return syscall(SYS_pwrite64, fd, bytes, count, at);
}

ssize_t pwrite(int fd, const void *bytes, size_t count, off_t at) { return pwrite64(fd, bytes, count, at); }
