/* Verifies one-sided calls on each kind of window, with fences and with locks. */

#include <string.h>

#include "mpi_common.h"

enum { LONGEST = 70000, TICKETS = 20 };

/* The first word counts, and the others are written and read. */
static long exposed[1 + LONGEST], out[LONGEST], in[LONGEST];

/* `at` is where the next rank's window starts, and `first_at` where that of rank 0 does. */
static void check(MPI_Win window, long *words, MPI_Aint at, MPI_Aint first_at) {
    const long one = 1;
    words[0] = 0;
    for (int count = 1; count <= LONGEST; count *= 41) {
        for (int i = 0; i < count; i++)
            out[i] = (long)count * rank + i;
        MPI_Win_fence(0, window);
        MPI_Put(out, count, MPI_LONG, next, at + sizeof one, count, MPI_LONG, window);
        MPI_Win_fence(0, window);
        for (int i = 0; i < count; i++)
            CHECK(words[1 + i] == (long)count * previous + i);
        MPI_Win_fence(0, window);
        MPI_Get(in, count, MPI_LONG, next, at + sizeof one, count, MPI_LONG, window);
        MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
        CHECK(!memcmp(in, out, count * sizeof one));
    }

    long ticket, sum = 0, total = TICKETS * size;
    MPI_Win_lock_all(0, window);
    for (int i = 0; i < TICKETS; i++) {
        MPI_Fetch_and_op(&one, &ticket, MPI_LONG, 0, first_at, MPI_SUM, window);
        MPI_Win_flush(0, window);
        sum += ticket;
    }
    MPI_Win_unlock_all(window);
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_LONG, MPI_SUM, WORLD);
    CHECK(sum == total * (total - 1) / 2);

    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
    MPI_Accumulate(&one, 1, MPI_LONG, 0, first_at, 1, MPI_LONG, MPI_SUM, window);
    MPI_Win_unlock(0, window);
    MPI_Barrier(WORLD);
    MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window);
    MPI_Get(&ticket, 1, MPI_LONG, 0, first_at, 1, MPI_LONG, window);
    MPI_Win_unlock(0, window);
    CHECK(ticket == total + size);
    MPI_Barrier(WORLD);
}

int main(void) {
    MPI_Win window;
    MPI_Aint own, addresses[8];
    long *allocated;
    start();
    MPI_Win_create(exposed, sizeof exposed, 1, MPI_INFO_NULL, WORLD, &window);
    check(window, exposed, 0, 0);
    MPI_Win_free(&window);

    MPI_Win_allocate(sizeof exposed, 1, MPI_INFO_NULL, WORLD, &allocated, &window);
    check(window, allocated, 0, 0);
    MPI_Win_free(&window);

    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window);
    MPI_Win_attach(window, exposed, sizeof exposed);
    MPI_Get_address(exposed, &own);
    MPI_Allgather(&own, 1, MPI_AINT, addresses, 1, MPI_AINT, WORLD);
    check(window, exposed, addresses[next], addresses[0]);
    MPI_Win_detach(window, exposed);
    MPI_Win_free(&window);
    return finish();
}
