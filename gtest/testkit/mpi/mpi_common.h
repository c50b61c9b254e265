/* What the MPI programs share. */

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(condition)                                                           \
    do {                                                                           \
        if (!(condition)) {                                                        \
            fprintf(stderr, "rank %d, line %d: %s\n", rank, __LINE__, #condition); \
            MPI_Abort(WORLD, 1);                                                   \
        }                                                                          \
    } while (0)
#define WORLD MPI_COMM_WORLD

static int rank, size, next, previous;

static void start_with(int thread_level) {
    int provided;
    MPI_Init_thread(NULL, NULL, thread_level, &provided);
    CHECK(provided >= thread_level);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    next = (rank + 1) % size;
    previous = (rank + size - 1) % size;
}

static inline void start(void) {
    start_with(MPI_THREAD_SINGLE);
}

static int finish(void) {
    MPI_Finalize();
    printf("rank %d: all checks passed\n", rank);
    return 0;
}
