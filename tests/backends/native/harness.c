/* Run a library once alone and once with helpers, with a guard page at one end of each buffer.
 * Arguments: the path, the bytes of the workspace and of a helper's scratch, the number of inputs, and each port's
 * bytes. It reads the inputs and then eight free sizes from stdin, and writes the number of the path and then the
 * outputs to stdout. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

int requant_prepare_v1(int path);
int requant_run_v1(void *team, void *workspace, void *const *ports);
void requant_help_v1(void *team, void *scratch);

static uint64_t team[32];
static atomic_int finished;

static uint8_t *guarded(size_t size, int at_end) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE), inner = (size + page - 1) / page * page;
    uint8_t *start = (uint8_t *)mmap(NULL, inner + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + page;
    mprotect(start, inner, PROT_READ | PROT_WRITE);
    memset(start, at_end ? 0xFF : 0x5A, inner);
    return at_end ? start + inner - size : start;
}

static void *help(void *scratch) {
    while (!finished) requant_help_v1(team, scratch);
    return NULL;
}

int main(int count, char **arguments) {
    int inputs = atoi(arguments[4]), ports = count - 5;
    void *buffers[2][16];
    putchar(requant_prepare_v1(atoi(arguments[1])));
    for (int port = 0; port < ports; port++) {
        size_t size = (size_t)atol(arguments[5 + port]);
        for (int at_end = 0; at_end < 2; at_end++) buffers[at_end][port] = guarded(size, at_end);
        if (port < inputs && fread(buffers[0][port], 1, size, stdin) != size) return 3;
        if (port < inputs) memcpy(buffers[1][port], buffers[0][port], size);
    }
    int64_t sizes[8];
    if (fread(sizes, sizeof sizes, 1, stdin) != 1) return 3;
    buffers[0][ports] = buffers[1][ports] = sizes;
    if (requant_run_v1(NULL, guarded((size_t)atol(arguments[2]), 1), buffers[1])) return 4;
    pthread_t helpers[2];
    for (int i = 0; i < 2; i++) pthread_create(&helpers[i], NULL, help, guarded((size_t)atol(arguments[3]), 1));
    if (requant_run_v1(team, guarded((size_t)atol(arguments[2]), 0), buffers[0])) return 4;
    finished = 1;
    for (int i = 0; i < 2; i++) pthread_join(helpers[i], NULL);
    for (int port = inputs; port < ports; port++) {
        size_t size = (size_t)atol(arguments[5 + port]);
        if (memcmp(buffers[0][port], buffers[1][port], size)) return 5;
        fwrite(buffers[0][port], 1, size, stdout);
    }
    return 0;
}
