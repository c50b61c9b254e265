/* Rank 0 sends as many messages of 1 MiB from one buffer as the argument says. Then it sends three
 * more, before each of which both ranks put new pages at their buffer's address. */

#include <sys/mman.h>

#include "mpi_common.h"

enum { LEN = 1 << 20, WORDS = LEN / sizeof(int), STRIDE = 4096 / sizeof(int) };

static int *map(void *address, int flags) {
    int *mapped = mmap(address, LEN, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
    CHECK(mapped != MAP_FAILED);
    return mapped;
}

static void transfer(int *buffer, int number) {
    if (rank == 0) {
        for (size_t at = 0; at < WORDS; at += STRIDE) buffer[at] = number;
        MPI_Send(buffer, WORDS, MPI_INT, 1, 0, WORLD);
    } else {
        MPI_Recv(buffer, WORDS, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
        for (size_t at = 0; at < WORDS; at += STRIDE) CHECK(buffer[at] == number);
    }
}

int main(int argc, char **argv) {
    start();
    CHECK(argc == 2 && size == 2);
    int *buffer = map(NULL, 0), number = 0;
    while (number < atoi(argv[1])) transfer(buffer, ++number);
    for (int round = 0; round < 3; round++) {
        CHECK((round == 1 ? madvise(buffer, LEN, MADV_DONTNEED) : munmap(buffer, LEN)) == 0);
        if (round != 1) map(buffer, MAP_FIXED_NOREPLACE);
        transfer(buffer, ++number);
    }
    return finish();
}
