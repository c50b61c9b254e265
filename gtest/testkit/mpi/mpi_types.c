/* Derived datatypes, and threads that all send and receive at once. */

#include <pthread.h>
#include <string.h>

#include "mpi_common.h"

enum { STRIDE = 3, MOST = 300000, THREADS = 3, ROUNDS = 200 };

static double strided[MOST * STRIDE], landed[MOST * STRIDE];

/* Each side is either packed or strided. An element must survive any cut between fragments. */
static void every_layout_meets_every_other(int count) {
    MPI_Datatype column;
    MPI_Type_vector(count, 1, STRIDE, MPI_DOUBLE, &column);
    MPI_Type_commit(&column);
    for (int layouts = 1; layouts < 4; layouts++) {
        int from = layouts & 1 ? STRIDE : 1, to = layouts & 2 ? STRIDE : 1;
        for (int i = 0; i < count; i++)
            strided[i * from] = rank + i + 0.5;
        memset(landed, 0, sizeof *landed * count * STRIDE);
        MPI_Sendrecv(strided, from == 1 ? count : 1, from == 1 ? MPI_DOUBLE : column, next, layouts,
                     landed, to == 1 ? count : 1, to == 1 ? MPI_DOUBLE : column, previous, layouts,
                     WORLD, MPI_STATUS_IGNORE);
        for (int i = 0; i < count * to; i++)
            CHECK(landed[i] == (i % to ? 0 : previous + i / to + 0.5));
    }
    MPI_Type_free(&column);
}

static void *exchange(void *argument) {
    int tag = 100 + (long)argument, *words = malloc(2 * MOST * sizeof *words);
    for (int round = 0; round < ROUNDS; round++) {
        int count = round % 50 ? 1 + round : MOST;
        words[0] = words[count - 1] = tag * round + rank;
        MPI_Sendrecv(words, count, MPI_INT, next, tag, words + MOST, count, MPI_INT, previous, tag,
                     WORLD, MPI_STATUS_IGNORE);
        CHECK(words[MOST] == tag * round + previous && words[MOST + count - 1] == words[MOST]);
    }
    free(words);
    return NULL;
}

int main(void) {
    pthread_t threads[THREADS];
    start_with(MPI_THREAD_MULTIPLE);
    for (int count = 1; count <= MOST; count = count * 3 + 1)
        every_layout_meets_every_other(count);
    for (long i = 0; i < THREADS; i++)
        CHECK(pthread_create(&threads[i], NULL, exchange, (void *)i) == 0);
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    return finish();
}
