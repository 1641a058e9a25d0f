/* A program that is linked against the driver and ignores every status. Its argument says what it does. */

#include <dlfcn.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

typedef unsigned long long address;

int cuInit(unsigned);
int cuDevicePrimaryCtxRetain(void **, int);
int cuCtxSetCurrent(void *);
int cuStreamCreate(void **, unsigned);
int cuMemAlloc_v2(address *, size_t);
int cuMemsetD8Async(address, unsigned char, size_t, void *);
int cuGraphCreate(void **, unsigned);

int main(int count, char **arguments) {
    const char *task = count > 1 ? arguments[1] : "";
    void *context, *graph, *streams[2];
    address memory;
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context)) return 90;
    cuStreamCreate(&streams[0], 1);
    cuStreamCreate(&streams[1], 1);
    cuMemAlloc_v2(&memory, 8);
    /* The program exits with both still queued. */
    cuMemsetD8Async(memory, 1, 8, streams[0]);
    cuMemsetD8Async(memory, 2, 8, streams[!strcmp(task, "race")]);

    if (!strcmp(task, "unmodelled")) cuGraphCreate(&graph, 0);
    if (!strcmp(task, "fork")) {
        if (fork() == 0) _exit(cuInit(0));
        wait(NULL);
    }
    if (!strcmp(task, "resolve")) {
        int (*resolve)(const char *, void **, int, address, int *) =
            dlsym(dlopen("libcuda.so", RTLD_NOW), "cuGetProcAddress_v2");
        int (*release)(address);
        resolve("cuMemFree", (void **)&release, 12000, 0, NULL);
        release(memory);
    }
    if (!strcmp(task, "abort")) abort();
    return strcmp(task, "fail") ? 0 : 7;
}
