/* OpenSHMEM's puts, gets, atomics and locks, on the heap and on static data. */

#include <shmem.h>
#include <stdio.h>

#define CHECK(condition)                                                     \
    do {                                                                     \
        if (!(condition)) {                                                  \
            fprintf(stderr, "PE %d, line %d: %s\n", me, __LINE__, #condition); \
            shmem_global_exit(1);                                            \
        }                                                                    \
    } while (0)

enum { WORDS = 100000, ROUNDS = 100 };

static long statics[WORDS], own[WORDS], lock;
static int me, size;

static void check(long *words) {
    int next = (me + 1) % size, previous = (me + size - 1) % size;
    for (int i = 0; i < WORDS; i++)
        own[i] = me + i, words[i] = -1;
    shmem_barrier_all();

    /* The fence keeps the first word behind the others. */
    shmem_long_put(words + 1, own + 1, WORDS - 1, next);
    shmem_fence();
    shmem_long_p(words, me, next);
    shmem_long_wait_until(words, SHMEM_CMP_EQ, previous);
    for (int i = 0; i < WORDS; i++)
        CHECK(words[i] == previous + i);
    shmem_barrier_all();
    shmem_long_get(own, words, WORDS, next);
    for (int i = 0; i < WORDS; i++)
        CHECK(own[i] == me + i);
    shmem_barrier_all();

    words[0] = words[1] = 0;
    shmem_barrier_all();
    for (int round = 0; round < ROUNDS; round++)
        CHECK(shmem_long_atomic_fetch_add(words, 1, 0) >= round);
    shmem_set_lock(&lock);
    shmem_long_p(words + 1, shmem_long_g(words + 1, 0) + 1, 0);
    shmem_clear_lock(&lock);
    shmem_barrier_all();
    CHECK(me != 0 || (words[0] == size * ROUNDS && words[1] == size));
    shmem_barrier_all();
}

int main(void) {
    shmem_init();
    me = shmem_my_pe(), size = shmem_n_pes();
    long *heap = shmem_malloc(sizeof statics), *first = shmem_ptr(heap, 0);
    check(heap);
    check(statics);
    CHECK(!first || *first == size * ROUNDS);
    printf("PE %d: all checks passed, %s a pointer\n", me, first ? "with" : "without");
    shmem_finalize();
}
