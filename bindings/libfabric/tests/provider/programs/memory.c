/* Reads, writes and atomics. */

#include "cases.h"

enum { KEY = 42, WORDS = 50000 };

static struct node a, b;
static uint64_t window[WORDS], local[WORDS];

static struct fid_mr *open_window(void) {
    struct fid_mr *mr;
    uint64_t access = FI_REMOTE_READ | FI_REMOTE_WRITE;
    open_pair(&a, &b);
    OK(fi_mr_reg(b.domain, window, sizeof window, access, 0, KEY, 0, &mr, NULL));
    EQUAL(fi_mr_key(mr), KEY);
    return mr;
}

CASE(reads_and_writes) {
    struct fid_mr *mr = open_window(), *second;
    EQUAL(fi_mr_reg(b.domain, window, 8, FI_REMOTE_READ, 0, KEY, 0, &second, NULL), -FI_ENOKEY);
    for (int i = 0; i < WORDS; i++)
        local[i] = i + 1;
    OK(fi_writedata(a.ep, local, sizeof local, NULL, 77, 0, 0, KEY, CONTEXT(1)));
    struct fi_cq_err_entry notice = expect(b.rx, 0, 0);
    EQUAL(notice.flags, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA);
    CHECK(notice.data == 77 && !memcmp(window, local, sizeof window));
    EQUAL(expect(a.tx, 1, 0).flags, FI_RMA | FI_WRITE);

    OK(RETRIED(fi_inject_writedata(a.ep, &local[9], 8, 78, 0, 8, KEY)));
    EQUAL(expect(b.rx, 0, 0).data, 78);
    EQUAL(window[1], 10);
    OK(fi_read(a.ep, local, sizeof local, NULL, 0, 0, KEY, CONTEXT(2)));
    EQUAL(expect(a.tx, 2, 0).flags, FI_RMA | FI_READ);
    OK(memcmp(window, local, sizeof window));
    OK(fi_cntr_wait(a.transmitted, 3, -1));

    /* A refused write changes nothing, and is not announced. */
    OK(fi_writedata(a.ep, local, 16, NULL, 79, 0, sizeof window - 8, KEY, CONTEXT(3)));
    expect(a.tx, 3, FI_EACCES);
    OK(fi_close(&mr->fid));
    OK(fi_write(a.ep, &local[5], 8, NULL, 0, 0, KEY, CONTEXT(4)));
    expect(a.tx, 4, FI_EKEYREJECTED);
    OK(memcmp(window, local, sizeof window));
    EQUAL(fi_cq_read(b.rx, NULL, 0), -FI_EAGAIN);
    EQUAL(fi_cntr_readerr(a.transmitted), 2);
}

CASE(atomics) {
    const struct {
        enum fi_op op;
        uint64_t operand, after;
    } steps[] = {
        {FI_ATOMIC_WRITE, 12, 12}, {FI_SUM, 2, 14}, {FI_BAND, 7, 6},
        {FI_BOR, 3, 7},            {FI_BXOR, 9, 14}, {FI_ATOMIC_READ, 99, 14},
    };
    size_t count;
    open_window();
    for (int i = 0; i < 6; i++) {
        uint64_t before = window[0], fetched = -1;
        OK(fi_fetch_atomic(a.ep, &steps[i].operand, 1, NULL, &fetched, NULL, 0, 0, KEY, FI_UINT64,
                           steps[i].op, CONTEXT(i)));
        EQUAL(expect(a.tx, i, 0).flags, FI_ATOMIC | FI_READ);
        EQUAL(fetched, before);
        EQUAL(window[0], steps[i].after);
    }

    int32_t minus_one = -1, five = 5, fetched[2] = {0, 3};
    OK(RETRIED(fi_inject_atomic(a.ep, &minus_one, 1, 0, 8, KEY, FI_INT32, FI_SUM)));
    while (fi_cntr_read(a.transmitted) < 7)
        progress();
    OK(fi_compare_atomic(a.ep, &five, 1, NULL, &minus_one, NULL, fetched, NULL, 0, 8, KEY, FI_INT32,
                         FI_CSWAP, CONTEXT(9)));
    expect(a.tx, 9, 0);
    CHECK(fetched[0] == -1 && fetched[1] == 3 && window[1] == 5);

    OK(fi_atomicvalid(a.ep, FI_INT64, FI_SUM, &count));
    EQUAL(count, 1);
    EQUAL(fi_atomicvalid(a.ep, FI_DOUBLE, FI_SUM, &count), -FI_EOPNOTSUPP);
    EQUAL(fi_atomic(a.ep, local, 2, NULL, 0, 0, KEY, FI_INT64, FI_SUM, NULL), -FI_EMSGSIZE);
}
