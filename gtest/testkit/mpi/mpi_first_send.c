/* A first send ends before its receiver has made a call. The argument names a file to share. */

#include "mpi_steps.h"

int main(int argc, char **argv) {
    int word = 0;
    share_steps(argv[argc - 1]);
    start();
    if (rank == 0) {
        await_step(1);
        MPI_Send(&size, 1, MPI_INT, 1, 0, WORLD);
        *step = 2;
    } else {
        *step = 1;
        await_step(2);
        MPI_Recv(&word, 1, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK(word == size);
    }
    /* The provider logs a path at a send after the peer's answer. */
    for (int round = 0; round < 3; round++)
        MPI_Barrier(WORLD);
    return finish();
}
