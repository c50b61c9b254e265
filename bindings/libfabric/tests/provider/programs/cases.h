/* What the cases share. Each case runs in a process of its own, and exits at its first failure. */

#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_tagged.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define EQUAL(actual, expected) equal((long)(actual), (long)(expected), #actual, __FILE__, __LINE__)
#define CHECK(condition) EQUAL(!!(condition), 1)
#define OK(call) EQUAL(call, 0)

/* Repeats a call, with progress on every node, until it stops saying "try again". */
#define RETRIED(call)                            \
    ({                                           \
        ssize_t result_;                         \
        while ((result_ = (call)) == -FI_EAGAIN) \
            progress();                          \
        result_;                                 \
    })

/* Defines a case, and enters it in the list that `main` searches. */
#define CASE(name)                                                \
    static void name(void);                                       \
    __attribute__((constructor)) static void enter_##name(void) { \
        enter(#name, name);                                       \
    }                                                             \
    static void name(void)

#define CONTEXT(number) ((void *)(long)(number))

enum { NAME_LEN = 64 };

/* One endpoint with all that it needs. The members up to `info` choose how it is opened. */
struct node {
    size_t cq_size;
    enum fi_cq_format format;
    uint64_t bind_flags;
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_cq *tx, *rx;
    struct fid_cntr *transmitted;
    struct fid_ep *ep;
};

void enter(const char *name, void (*run)(void));
void equal(long actual, long expected, const char *text, const char *file, int line);

/* The answer to `hints`; with none, everything that is offered. */
struct fi_info *info_for(struct fi_info *hints);
/* One thread, and no sources: what takes the provider's shortest paths. */
struct fi_info *info_as_for_mpi(void);
void open_node(struct node *node);
void close_node(struct node *node);
/* Appends the name of `other` to the address vector of `node`. */
void introduce(struct node *node, struct node *other);
/* Opens two nodes that know each other as address 0. */
void open_pair(struct node *a, struct node *b);

void progress(void);
/* Waits for a completion, and checks its context and its error number. */
struct fi_cq_err_entry expect(struct fid_cq *cq, long context, int error);
