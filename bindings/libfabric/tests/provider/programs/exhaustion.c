/* Memory that runs out while a queue grows. */

#include "cases.h"

#ifdef __SANITIZE_ADDRESS__
#define usual_realloc __interceptor_realloc
#else
#define usual_realloc __libc_realloc
#endif
void *usual_realloc(void *block, size_t len);

static size_t longest = SIZE_MAX;

/* Takes the C library's place in the whole process. */
void *realloc(void *block, size_t len) { return len > longest ? NULL : usual_realloc(block, len); }

static struct node a, b;

/* Repeats a call until it fails, which must be for want of memory, and counts its successes. */
#define UNTIL_EXHAUSTED(call)                               \
    ({                                                      \
        long count_ = 0, result_;                           \
        while ((result_ = (call)) >= 0 && count_ < 100000) \
            count_++;                                       \
        EQUAL(result_, -FI_ENOMEM);                         \
        count_;                                             \
    })

static int insert(const char *name) {
    int status;
    fi_av_insert(a.av, name, 1, NULL, FI_SYNC_ERR, &status);
    return -status;
}

CASE(a_queue_without_memory_refuses_what_is_new) {
    struct fi_msg_tagged nothing = {.addr = FI_ADDR_UNSPEC};
    struct fid_eq *eq;
    char name[NAME_LEN];
    size_t len = sizeof name;
    open_node(&a);
    OK(fi_getname(&a.ep->fid, name, &len));
    OK(fi_eq_open(a.fabric, &(struct fi_eq_attr){0}, &eq, NULL));
    longest = 64 << 10;
    CHECK(UNTIL_EXHAUSTED(fi_eq_write(eq, 0, name, len, 0)) > 0);
    CHECK(UNTIL_EXHAUSTED(insert(name)) > 0);
    for (long peeks = UNTIL_EXHAUSTED(fi_trecvmsg(a.ep, &nothing, FI_PEEK)); peeks > 0; peeks--)
        expect(a.rx, 0, FI_ENOMSG);
    OK(fi_recv(a.ep, NULL, 0, NULL, 0, CONTEXT(1)));
    OK(RETRIED(fi_inject(a.ep, NULL, 0, 0)));
    expect(a.rx, 1, 0);
}

CASE(a_completion_without_memory_is_an_overrun) {
    enum { WRITES = 2000 };
    struct fi_cq_tagged_entry entry;
    struct fid_mr *mr;
    char byte;
    open_pair(&a, &b);
    OK(fi_mr_reg(b.domain, &byte, 1, FI_REMOTE_WRITE, 0, 1, 0, &mr, NULL));
    longest = 64 << 10;
    for (int i = 0; i < WRITES; i++) {
        OK(fi_writedata(a.ep, "x", 1, NULL, i, 0, 0, 1, CONTEXT(1)));
        expect(a.tx, 1, 0);
    }
    progress();
    long kept = 0;
    while (fi_cq_read(b.rx, &entry, 1) == 1)
        EQUAL(entry.data, kept++);
    CHECK(kept > 0 && kept < WRITES);
    expect(b.rx, 0, FI_EOVERRUN);
    EQUAL(fi_cq_read(b.rx, &entry, 1), -FI_EAGAIN);
}
