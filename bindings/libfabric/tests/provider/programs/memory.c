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

CASE(a_refused_injection_is_not_announced) {
    const struct {
        uint64_t offset, key;
        int error;
    } writes[] = {{0, KEY + 1, FI_EKEYREJECTED}, {sizeof window, KEY, FI_EACCES}};
    open_window();
    for (int i = 0; i < 2; i++) {
        OK(RETRIED(fi_inject_writedata(a.ep, "x", 1, 1, 0, writes[i].offset, writes[i].key)));
        OK(RETRIED(fi_inject_writedata(a.ep, "x", 1, 2, 0, i, KEY)));
        struct fi_cq_err_entry notice = expect(b.rx, 0, 0);
        CHECK(notice.data == 2 && notice.len == 1 && ((char *)window)[i] == 'x');
        expect(a.tx, 0, writes[i].error);
    }
    EQUAL(fi_cq_read(b.rx, NULL, 0), -FI_EAGAIN);
}

CASE(a_region_at_the_null_address_is_the_address_space) {
    uint64_t on_stack = 7;
    struct fid_mr *mr;
    open_pair(&a, &b);
    OK(fi_mr_reg(b.domain, NULL, UINTPTR_MAX, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, KEY, 0, &mr, NULL));
    OK(fi_read(a.ep, local, 8, NULL, 0, (uintptr_t)&on_stack, KEY, CONTEXT(1)));
    expect(a.tx, 1, 0);
    OK(fi_write(a.ep, local, 8, NULL, 0, (uintptr_t)&window[3], KEY, CONTEXT(2)));
    expect(a.tx, 2, 0);
    EQUAL(window[3], 7);
    OK(fi_write(a.ep, local, 8, NULL, 0, 0, KEY, CONTEXT(3)));
    expect(a.tx, 3, FI_EACCES);
}

static void send_fenced(long context) {
    struct fi_msg_tagged msg = {.tag = context, .context = CONTEXT(context)};
    OK(fi_tsendmsg(a.ep, &msg, FI_FENCE | FI_COMPLETION));
}

CASE(a_fence_waits_for_a_long_send) {
    a.bind_flags = FI_SELECTIVE_COMPLETION;
    open_pair(&a, &b);
    local[WORDS - 1] = 1;
    OK(fi_tsend(a.ep, local, sizeof local, NULL, 0, 1, NULL));
    send_fenced(2);
    OK(fi_tsend(a.ep, NULL, 0, NULL, 0, 3, NULL));
    OK(fi_trecv(b.ep, NULL, 0, NULL, 0, 3, 0, CONTEXT(3)));
    for (int i = 0; i < 300; i++)
        usleep(1000), progress();
    EQUAL(fi_cq_read(a.tx, NULL, 0), -FI_EAGAIN);
    EQUAL(fi_cq_read(b.rx, NULL, 0), -FI_EAGAIN);
    OK(fi_trecv(b.ep, window, sizeof window, NULL, 0, 1, 0, CONTEXT(1)));
    expect(a.tx, 2, 0);
    local[WORDS - 1] = 2;
    expect(b.rx, 1, 0);
    expect(b.rx, 3, 0);
    EQUAL(window[WORDS - 1], 1);
}

CASE(a_fence_waits_for_completion_data) {
    open_window();
    OK(fi_trecv(b.ep, NULL, 0, NULL, 0, 2, 0, CONTEXT(2)));
    OK(fi_writedata(a.ep, local, 8, NULL, 77, 0, 0, KEY, CONTEXT(1)));
    send_fenced(2);
    struct fi_cq_err_entry notice = expect(b.rx, 0, 0);
    CHECK(notice.data == 77 && notice.len == 8);
    expect(b.rx, 2, 0);
    expect(a.tx, 1, 0);
    expect(a.tx, 2, 0);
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

enum family { PLAIN, FETCH, COMPARE };
enum form { SINGLE, LIST, MESSAGE, INJECTED };

/* Applies an atomic to the window's first element. The comparand is what that holds. */
static ssize_t apply(enum family family, enum form form, enum fi_datatype type, enum fi_op op,
                     uint64_t *old) {
    static uint64_t value[4] = {6}, expected[4] = {12};
    struct fi_ioc operand = {value, 1}, compare = {expected, 1}, result = {old, 1};
    struct fi_rma_ioc remote = {0, 1, KEY};
    struct fi_msg_atomic msg = {&operand, NULL, 1, 0, &remote, 1, type, op, NULL, 0};
    if (family == PLAIN)
        return form == SINGLE    ? fi_atomic(a.ep, value, 1, NULL, 0, 0, KEY, type, op, NULL)
               : form == LIST    ? fi_atomicv(a.ep, &operand, NULL, 1, 0, 0, KEY, type, op, NULL)
               : form == MESSAGE ? fi_atomicmsg(a.ep, &msg, 0)
                                 : fi_inject_atomic(a.ep, value, 1, 0, 0, KEY, type, op);
    if (family == FETCH && form == SINGLE)
        return fi_fetch_atomic(a.ep, value, 1, NULL, old, NULL, 0, 0, KEY, type, op, NULL);
    if (family == FETCH && form == LIST)
        return fi_fetch_atomicv(a.ep, &operand, NULL, 1, &result, NULL, 1, 0, 0, KEY, type, op, NULL);
    if (family == FETCH)
        return fi_fetch_atomicmsg(a.ep, &msg, &result, NULL, 1, 0);
    if (form == SINGLE)
        return fi_compare_atomic(a.ep, value, 1, NULL, expected, NULL, old, NULL, 0, 0, KEY, type, op,
                                 NULL);
    if (form == LIST)
        return fi_compare_atomicv(a.ep, &operand, NULL, 1, &compare, NULL, 1, &result, NULL, 1, 0, 0,
                                  KEY, type, op, NULL);
    return fi_compare_atomicmsg(a.ep, &msg, &compare, NULL, 1, &result, NULL, 1, 0);
}

/* Checks that both queries and every form of call agree, and returns whether they offer it. */
static bool check_atomic(enum family family, enum fi_datatype type, enum fi_op op) {
    const uint64_t flags[] = {0, FI_FETCH_ATOMIC, FI_COMPARE_ATOMIC};
    const uint64_t after[FI_ATOMIC_OP_LAST] = {
        [FI_SUM] = 18,         [FI_BOR] = 14,         [FI_BAND] = 4,  [FI_BXOR] = 10,
        [FI_ATOMIC_READ] = 12, [FI_ATOMIC_WRITE] = 6, [FI_CSWAP] = 6,
    };
    struct fi_atomic_attr attr;
    size_t count;
    int verdict = family == PLAIN   ? fi_atomicvalid(a.ep, type, op, &count)
                  : family == FETCH ? fi_fetch_atomicvalid(a.ep, type, op, &count)
                                    : fi_compare_atomicvalid(a.ep, type, op, &count);
    EQUAL(fi_query_atomic(a.domain, type, op, &attr, flags[family]), verdict);
    for (enum form form = SINGLE; form <= (family == PLAIN ? INJECTED : MESSAGE); form++) {
        uint64_t old[4] = {0}, done = fi_cntr_read(a.transmitted);
        window[0] = 12;
        EQUAL(RETRIED(apply(family, form, type, op, old)), verdict);
        if (verdict != 0)
            continue;
        while (fi_cntr_read(a.transmitted) == done)
            progress();
        CHECK(count == 1 && attr.count == 1 && attr.size == (type < FI_INT64 ? 4 : 8));
        EQUAL(window[0], after[op]);
        EQUAL(old[0], family == PLAIN ? 0 : 12);
    }
    return verdict == 0;
}

CASE(the_atomics_that_are_advertised_are_those_that_work) {
    int offered = 0;
    open_window();
    for (enum family family = PLAIN; family <= COMPARE; family++)
        for (enum fi_datatype type = 0; type < FI_DATATYPE_LAST; type++)
            for (enum fi_op op = 0; op < FI_ATOMIC_OP_LAST; op++)
                offered += check_atomic(family, type, op);
    EQUAL(offered, 4 * (5 + 6 + 1));
}
