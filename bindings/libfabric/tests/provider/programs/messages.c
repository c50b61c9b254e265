/* Messages, and the ways in which their completions are reported. */

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/time.h>

#include "cases.h"

static struct node a, b, c;

CASE(every_completion_format_is_filled) {
    const size_t words[] = {1, 3, 5, 6};
    for (int round = 0; round < 8; round++) {
        int i = round % 4;
        struct node node = {.format = FI_CQ_FORMAT_CONTEXT + i, .info = round < 4 ? NULL : info_as_for_mpi()};
        uint64_t entries[16] = {0}, byte;
        const uint64_t flags = FI_RECV | FI_TAGGED | FI_REMOTE_CQ_DATA;
        const uint64_t whole[] = {5, flags, 1, 0, 6, 7};
        open_node(&node);
        introduce(&node, &node);
        OK(fi_trecv(node.ep, &byte, 1, NULL, 0, 7, 0, CONTEXT(5)));
        OK(RETRIED(fi_tinjectdata(node.ep, "x", 1, 6, 0, 7)));
        EQUAL(RETRIED(fi_cq_read(node.rx, entries, 2)), 1);
        for (size_t word = 0; word < 16; word++)
            EQUAL(entries[word], word < words[i] ? whole[word] : 0);
        close_node(&node);
    }
}

CASE(tags_sources_and_data_match) {
    char first[4], second[2], text[8];
    struct iovec in[] = {{first, 4}, {second, 2}}, out[] = {{"ab", 2}, {"cde", 4}};
    struct fi_cq_tagged_entry entry;
    fi_addr_t source;
    open_pair(&a, &b);
    open_node(&c);
    introduce(&b, &c);
    introduce(&c, &b);

    /* The older receive names another peer, so the newer takes the message. */
    OK(fi_trecv(b.ep, text, 8, NULL, 1, 0x12, 0, CONTEXT(1)));
    OK(fi_trecvv(b.ep, in, NULL, 2, FI_ADDR_UNSPEC, 0x10, 0x0f, CONTEXT(2)));
    OK(fi_tsendv(a.ep, out, NULL, 2, 0, 0x12, CONTEXT(3)));
    EQUAL(expect(b.rx, 2, 0).tag, 0x12);
    CHECK(!memcmp(first, "abcd", 4) && !strcmp(second, "e"));
    EQUAL(expect(a.tx, 3, 0).flags, FI_SEND | FI_TAGGED);

    OK(fi_tsenddata(c.ep, "c", 2, NULL, 1ul << 60, 0, 0x12, NULL));
    EQUAL(RETRIED(fi_cq_readfrom(b.rx, &entry, 1, &source)), 1);
    CHECK(entry.op_context == CONTEXT(1) && entry.data == 1ul << 60 && source == 1);

    OK(fi_recv(b.ep, text, 2, NULL, 0, CONTEXT(4)));
    OK(RETRIED(fi_injectdata(a.ep, "12345", 5, 9, 0)));
    struct fi_cq_err_entry error = expect(b.rx, 4, FI_ETRUNC);
    CHECK(error.len == 2 && error.olen == 3 && error.data == 9);
    CHECK(strstr(fi_cq_strerror(b.rx, error.prov_errno, NULL, NULL, 0), "longer"));
}

CASE(a_name_that_is_inserted_twice_outlasts_one_removal) {
    struct fi_cq_tagged_entry entry;
    open_pair(&a, &b);
    introduce(&b, &a);
    for (fi_addr_t removed = 0, source; removed <= 1; removed++) {
        OK(fi_av_remove(b.av, &removed, 1, 0));
        OK(fi_recv(b.ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
        OK(RETRIED(fi_inject(a.ep, NULL, 0, 0)));
        EQUAL(RETRIED(fi_cq_readfrom(b.rx, &entry, 1, &source)), 1);
        EQUAL(source, 1 - removed);
        introduce(&b, &a);
    }
}

static void probe(uint64_t tag, uint64_t flags, char *text) {
    struct iovec iov = {text, 8};
    struct fi_msg_tagged msg = {&iov, NULL, !!text, 0, tag, 0, CONTEXT(tag), 0};
    OK(fi_trecvmsg(b.ep, &msg, flags));
}

CASE(peek_claim_discard_and_cancel) {
    char text[8];
    open_pair(&a, &b);
    for (int tag = 1; tag <= 4; tag++)
        OK(RETRIED(fi_tinject(a.ep, "one", 4, 0, tag)));
    OK(fi_trecv(b.ep, text, 8, NULL, 0, 4, 0, CONTEXT(4)));
    expect(b.rx, 4, 0);

    const uint64_t peeks[] = {FI_CLAIM, FI_CLAIM, FI_DISCARD};
    for (int tag = 1; tag <= 3; tag++) {
        probe(tag, FI_PEEK, NULL);
        EQUAL(expect(b.rx, tag, 0).len, 4);
        probe(tag, FI_PEEK | peeks[tag - 1], NULL);
        expect(b.rx, tag, 0);
        probe(tag, FI_PEEK, NULL);
        expect(b.rx, tag, FI_ENOMSG);
    }
    text[0] = 0;
    probe(1, FI_CLAIM, text);
    expect(b.rx, 1, 0);
    OK(strcmp(text, "one"));
    probe(2, FI_CLAIM | FI_DISCARD, NULL);
    expect(b.rx, 2, 0);

    probe(9, 0, text);
    OK(fi_cancel(&b.ep->fid, CONTEXT(9)));
    expect(b.rx, 9, FI_ECANCELED);
}

CASE(plain_tagged_receives_complete_in_order) {
    char text[8];
    struct fi_cq_tagged_entry entries[4];
    struct fid_ep *other;
    b.info = info_as_for_mpi();
    open_pair(&a, &b);
    for (int tag = 1; tag <= 4; tag++) {
        OK(fi_trecv(b.ep, text, tag == 3 ? 1 : 8, NULL, 0, tag, 0, CONTEXT(tag)));
        OK(RETRIED(fi_tinjectdata(a.ep, "one", 4, 10 + tag, 0, tag)));
    }
    for (int count = 0; count < 2;)
        count += RETRIED(fi_cq_read(b.rx, entries + count, 4 - count));
    CHECK(entries[0].tag == 1 && entries[1].data == 12 && entries[1].op_context == CONTEXT(2));
    EQUAL(expect(b.rx, 3, FI_ETRUNC).olen, 3);
    EQUAL(expect(b.rx, 4, 0).flags, FI_RECV | FI_TAGGED | FI_REMOTE_CQ_DATA);

    /* A lone failure, and then one that a peek's answer must not overtake. */
    for (int tag = 5; tag <= 6; tag++) {
        probe(tag, 0, text);
        OK(fi_cancel(&b.ep->fid, CONTEXT(tag)));
        if (tag == 6)
            probe(7, FI_PEEK, NULL);
        expect(b.rx, tag, FI_ECANCELED);
    }
    expect(b.rx, 7, FI_ENOMSG);

    /* Closing an endpoint discards its receives, and nothing else in the queue. */
    OK(fi_endpoint(b.domain, b.info, &other, NULL));
    OK(fi_ep_bind(other, &b.av->fid, 0));
    OK(fi_ep_bind(other, &b.rx->fid, FI_TRANSMIT | FI_RECV));
    OK(fi_enable(other));
    OK(fi_trecv(other, text, 8, NULL, FI_ADDR_UNSPEC, 8, 0, CONTEXT(8)));
    probe(9, 0, text);
    OK(fi_cancel(&b.ep->fid, CONTEXT(9)));
    OK(fi_close(&other->fid));
    expect(b.rx, 9, FI_ECANCELED);
    EQUAL(fi_cq_read(b.rx, entries, 4), -FI_EAGAIN);
}

CASE(a_poll_set_names_what_has_news) {
    struct fi_poll_attr attr = {0};
    struct fid_poll *set;
    void *news[3];
    int count;
    open_pair(&a, &b);
    OK(fi_poll_open(a.domain, &attr, &set));
    OK(fi_poll_add(set, &a.rx->fid, 0));
    OK(fi_poll_add(set, &a.tx->fid, 0));
    OK(fi_poll_add(set, &a.transmitted->fid, 0));
    EQUAL(fi_poll_add(set, &b.rx->fid, 0), -FI_EDOMAIN);
    EQUAL(fi_poll(set, news, 3), 0);
    OK(fi_send(a.ep, "x", 1, NULL, 0, CONTEXT(1)));
    while (!(count = fi_poll(set, news, 1)))
        progress();
    CHECK(count == 1 && news[0] == &a.tx);
    OK(fi_poll_del(set, &a.tx->fid, 0));
    CHECK(fi_poll(set, news, 3) == 1 && news[0] == &a.transmitted);
    EQUAL(fi_poll(set, news, 3), 0);
    OK(fi_close(&set->fid));
    close_node(&a);
}

CASE(multi_receive_packs_messages) {
    char room[20];
    size_t least = 8;
    struct iovec iov = {room, sizeof room};
    struct fi_msg msg = {&iov, NULL, 1, FI_ADDR_UNSPEC, CONTEXT(1), 0};
    open_pair(&a, &b);
    OK(fi_setopt(&b.ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &least, sizeof least));
    OK(fi_recvmsg(b.ep, &msg, FI_MULTI_RECV));
    for (int i = 0; i < 3; i++) {
        OK(RETRIED(fi_inject(a.ep, &"abcdefg"[i], 5, 0)));
        struct fi_cq_err_entry entry = expect(b.rx, 1, 0);
        CHECK(entry.buf == room + 5 * i && entry.len == 5);
        EQUAL(entry.flags, FI_RECV | FI_MSG | (i == 2 ? FI_MULTI_RECV : 0));
    }
    OK(memcmp(room, "abcdebcdefcdefg", 15));
}

CASE(selective_completion_and_counters) {
    struct iovec iov = {"x", 1};
    struct fi_msg msg = {&iov, NULL, 1, 0, CONTEXT(2), 0};
    a.bind_flags = FI_SELECTIVE_COMPLETION;
    open_pair(&a, &b);
    OK(RETRIED(fi_inject(a.ep, "x", 1, 0)));
    OK(fi_send(a.ep, "x", 1, NULL, 0, CONTEXT(1)));
    OK(fi_sendmsg(a.ep, &msg, FI_COMPLETION | FI_DELIVERY_COMPLETE));
    /* Delivery needs the peer's progress. */
    EQUAL(fi_cntr_wait(a.transmitted, 3, 20), -FI_ETIMEDOUT);
    expect(a.tx, 2, 0);
    OK(fi_cntr_wait(a.transmitted, 3, -1));
    EQUAL(fi_cq_read(a.tx, NULL, 0), -FI_EAGAIN);
    EQUAL(fi_cntr_readerr(a.transmitted), 0);
}

CASE(full_queues_recover_and_lose_nothing) {
    enum { QUEUE = 10, COUNT = 200 };
    static int out[COUNT][256], in[COUNT][256];
    struct fi_info *hints = fi_allocinfo();
    long sent = 0, reaped = 0, refusals = 0;
    hints->caps = FI_MSG;
    hints->tx_attr->size = hints->rx_attr->size = QUEUE;
    a = (struct node){.cq_size = 2, .info = info_for(hints)};
    b = (struct node){.cq_size = 2, .info = info_for(hints)};
    open_pair(&a, &b);

    /* All sends complete before any receive is posted. */
    while (reaped < COUNT) {
        ssize_t result = -FI_EAGAIN;
        if (sent < COUNT) {
            out[sent][255] = sent;
            result = fi_tsend(a.ep, out[sent], sizeof *out, NULL, 0, 1, CONTEXT(1));
            refusals += result == -FI_EAGAIN;
        }
        if (result == 0) {
            sent++;
        } else if (reaped < sent) {
            EQUAL(result, -FI_EAGAIN);
            expect(a.tx, 1, 0);
            reaped++;
        } else {
            progress();
        }
    }
    CHECK(refusals > 0);
    for (int i = 0; i < COUNT; i++) {
        OK(fi_trecv(b.ep, in[i], sizeof *in, NULL, 0, 1, 0, CONTEXT(i)));
        expect(b.rx, i, 0);
        EQUAL(in[i][255], i);
    }

    /* More receives finish than their completion queue is long. */
    for (int i = 0; i < QUEUE; i++)
        OK(fi_recv(b.ep, in[i], 1, NULL, 0, CONTEXT(i)));
    EQUAL(fi_recv(b.ep, in[QUEUE], 1, NULL, 0, NULL), -FI_EAGAIN);
    for (int i = 0; i < QUEUE; i++)
        OK(RETRIED(fi_inject(a.ep, "x", 1, 0)));
    for (int i = 0; i < QUEUE; i++)
        expect(b.rx, i, 0);
}

/* A long send ends only with its receive, so both sides fill their queues and drain them in turn. */
static void overflow_queues(bool is_tagged, size_t cq_size, size_t queue_size) {
    enum { COUNT = 40, WORDS = 1 << 16 };
    static int out[COUNT][WORDS], in[COUNT][WORDS];
    struct fi_info *hints = fi_allocinfo();
    struct fi_cq_tagged_entry entry;
    long sent = 0, posted = 0, reaped = 0, received = 0, refusals = 0;
    hints->caps = FI_MSG;
    hints->tx_attr->size = hints->rx_attr->size = queue_size;
    hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
    a = (struct node){.cq_size = cq_size, .info = info_for(hints)};
    b = (struct node){.cq_size = cq_size, .info = info_for(hints)};
    open_pair(&a, &b);
    memset(in, 0, sizeof in);
    while (reaped < COUNT || received < COUNT) {
        ssize_t result = 0;
        for (; sent < COUNT && result == 0; sent += result == 0) {
            out[sent][0] = out[sent][WORDS - 1] = sent + 1;
            result = is_tagged ? fi_tsend(a.ep, out[sent], sizeof *out, NULL, 0, sent, NULL)
                               : fi_send(a.ep, out[sent], sizeof *out, NULL, 0, NULL);
        }
        CHECK(result == 0 || result == -FI_EAGAIN);
        refusals += result != 0;
        for (result = 0; posted < COUNT && result == 0; posted += result == 0)
            result = is_tagged ? fi_trecv(b.ep, in[posted], sizeof *in, NULL, 0, posted, 0, NULL)
                               : fi_recv(b.ep, in[posted], sizeof *in, NULL, 0, NULL);
        CHECK(result == 0 || result == -FI_EAGAIN);
        reaped += fi_cq_read(a.tx, &entry, 1) == 1;
        received += fi_cq_read(b.rx, &entry, 1) == 1;
    }
    CHECK(refusals > 0 || queue_size == 0);
    OK(memcmp(in, out, sizeof in));
    close_node(&a);
    close_node(&b);
}

CASE(full_queues_recover_with_long_messages) {
    for (int is_tagged = 0; is_tagged <= 1; is_tagged++) {
        overflow_queues(is_tagged, 2, 0);
        overflow_queues(is_tagged, 0, 10);
        overflow_queues(is_tagged, 2, 10);
    }
}

CASE(a_full_completion_queue_takes_receives) {
    b = (struct node){.cq_size = 2, .info = info_as_for_mpi()};
    open_pair(&a, &b);
    for (int tag = 0; tag < 5; tag++) {
        OK(fi_trecv(b.ep, NULL, 0, NULL, 0, tag, 0, CONTEXT(tag)));
        OK(fi_cancel(&b.ep->fid, CONTEXT(tag)));
    }
    probe(5, FI_PEEK, NULL);
    for (int tag = 0; tag <= 5; tag++)
        expect(b.rx, tag, tag < 5 ? FI_ECANCELED : FI_ENOMSG);
}

static void ignore(int number) { (void)number; }

CASE(a_signal_ends_a_blocking_read) {
    struct fi_eq_attr attr = {.wait_obj = FI_WAIT_UNSPEC};
    struct fid_eq *eq;
    struct timeval start, end;
    open_node(&a);
    OK(fi_eq_open(a.fabric, &attr, &eq, NULL));
    signal(SIGALRM, ignore);
    ualarm(20000, 20000);
    gettimeofday(&start, NULL);
    EQUAL(fi_cq_sread(a.rx, NULL, 0, NULL, 20000), -FI_EAGAIN);
    EQUAL(fi_eq_sread(eq, NULL, NULL, 0, 20000, 0), -FI_EAGAIN);
    gettimeofday(&end, NULL);
    CHECK(end.tv_sec - start.tv_sec < 19);
}

enum { THREADS = 3, EACH = 100 };

static void *inject_many(void *tag) {
    for (int i = 0; i < EACH; i++)
        OK(RETRIED(fi_tinject(a.ep, &i, sizeof i, 0, (uintptr_t)tag)));
    return NULL;
}

static void *sleep_until_signaled(void *unused) {
    struct fi_cq_tagged_entry entry;
    EQUAL(fi_cq_sread(b.rx, &entry, 1, NULL, -1), -FI_EAGAIN);
    return unused;
}

CASE(threads_share_an_endpoint_and_sleep) {
    pthread_t threads[THREADS];
    struct fi_cq_tagged_entry entry;
    int next[THREADS] = {0}, value;
    open_pair(&a, &b);
    EQUAL(fi_cq_sread(b.rx, &entry, 1, NULL, 10), -FI_EAGAIN);
    for (int i = 0; i < THREADS; i++)
        OK(pthread_create(&threads[i], NULL, inject_many, CONTEXT(i)));
    for (int i = 0; i < THREADS * EACH; i++) {
        OK(fi_trecv(b.ep, &value, sizeof value, NULL, 0, 0, ~0ul, NULL));
        EQUAL(fi_cq_sread(b.rx, &entry, 1, NULL, -1), 1);
        EQUAL(value, next[entry.tag]++);
    }
    for (int i = 0; i < THREADS; i++)
        OK(pthread_join(threads[i], NULL));
    OK(pthread_create(threads, NULL, sleep_until_signaled, NULL));
    OK(fi_cq_signal(b.rx));
    OK(pthread_join(threads[0], NULL));
}

enum { SIGNALS = 300 };

static atomic_int heard;

static void *signal_in_turn(void *unused) {
    for (int i = 0; i < SIGNALS; i++) {
        OK(fi_cq_signal(b.rx));
        while (heard == i)
            sched_yield();
    }
    return unused;
}

CASE(another_thread_signals_a_domain_that_has_no_lock) {
    pthread_t thread;
    b.info = info_as_for_mpi();
    open_node(&b);
    OK(pthread_create(&thread, NULL, signal_in_turn, NULL));
    for (; heard < SIGNALS; heard++)
        EQUAL(fi_cq_sread(b.rx, NULL, 0, NULL, -1), -FI_EAGAIN);
    OK(pthread_join(thread, NULL));
}
