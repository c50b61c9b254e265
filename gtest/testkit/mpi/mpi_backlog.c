/* Two ranks with very many unmatched sends, posted receives or buffered bytes. */

#include "mpi_common.h"

enum { SENDS = 800000, RECEIVES = 1100000, BLOCK = 32 << 10, BLOCKS = 3200 };

static int words[RECEIVES];
static MPI_Request requests[RECEIVES];

static void the_last_of_many_sends_is_received_first(void) {
    if (rank == 0) {
        for (int i = 0; i < SENDS; i++) {
            words[i] = i;
            MPI_Isend(&words[i], 1, MPI_INT, 1, i == SENDS - 1, WORLD, &requests[i]);
        }
        MPI_Waitall(SENDS, requests, MPI_STATUSES_IGNORE);
        return;
    }
    for (int i = 0, word; i < SENDS; i++) {
        MPI_Recv(&word, 1, MPI_INT, 0, i == 0, WORLD, MPI_STATUS_IGNORE);
        CHECK(word == (i + SENDS - 1) % SENDS);
    }
}

static void many_receives_are_posted_before_any_send(void) {
    for (int i = 0; rank == 1 && i < RECEIVES; i++)
        MPI_Irecv(&words[i], 1, MPI_INT, 0, 0, WORLD, &requests[i]);
    MPI_Barrier(WORLD);
    for (int i = 0; i < RECEIVES; i++) {
        if (rank == 0) {
            MPI_Send(&i, 1, MPI_INT, 1, 0, WORLD);
        } else {
            MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
            CHECK(words[i] == i);
        }
    }
}

static void blocking_sends_come_before_a_barrier(void) {
    for (words[0] = 0; rank == 0 && words[0] < BLOCKS; words[0]++)
        MPI_Send(words, BLOCK, MPI_BYTE, 1, 0, WORLD);
    MPI_Barrier(WORLD);
    for (int i = 0; rank == 1 && i < BLOCKS; i++) {
        MPI_Recv(words, BLOCK, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK(words[0] == i);
    }
}

int main(void) {
    start();
    the_last_of_many_sends_is_received_first();
    many_receives_are_posted_before_any_send();
    blocking_sends_come_before_a_barrier();
    return finish();
}
