/* Two ranks exchange checked messages, and in mid-run the first runs each of its arguments. */

#include "mpi_common.h"

enum { LONGEST = 1 << 18, ROUNDS = 60 };

static int out[LONGEST], in[LONGEST];

int main(int argc, char **argv) {
    start();
    for (int round = 0; round < argc * ROUNDS; round++) {
        int count = LONGEST >> round % 3 * 7;
        MPI_Request requests[2];
        MPI_Status statuses[2];
        for (int i = 0; i < count; i++)
            out[i] = rank + round + i;
        MPI_Irecv(in, count, MPI_INT, previous, 0, WORLD, &requests[0]);
        MPI_Isend(out, count, MPI_INT, next, 0, WORLD, &requests[1]);
        if (rank == 0 && round > 0 && round % ROUNDS == 0)
            CHECK(system(argv[round / ROUNDS]) == 0);
        MPI_Waitall(2, requests, statuses);
        for (int i = 0; i < count; i++)
            CHECK(in[i] == previous + round + i);
    }
    return finish();
}
