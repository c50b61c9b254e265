/* Peers in another process that stop calling in, or die. */

#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "cases.h"

static struct node node;

/* Forks, and opens a node on each side that knows the other as address 0. */
static pid_t fork_peer(void) {
    char name[NAME_LEN];
    size_t len = sizeof name;
    int link[2];
    OK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, link));
    pid_t child = fork();
    CHECK(child >= 0);
    if (!child)
        OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
    node.info = info_as_for_mpi();
    open_node(&node);
    OK(fi_getname(&node.ep->fid, name, &len));
    EQUAL(write(link[!child], name, len), NAME_LEN);
    EQUAL(read(link[!child], name, len), NAME_LEN);
    EQUAL(fi_av_insert(node.av, name, 1, NULL, 0, NULL), 1);
    return child;
}

static void stop_calling_in(void) {
    for (;;)
        pause();
}

CASE(injections_need_no_further_call) {
    enum { BURST = 1000, LONG = 1 << 20 };
    static char bytes[LONG];
    if (!fork_peer()) {
        OK(fi_send(node.ep, bytes, LONG, NULL, 0, CONTEXT(1)));
        expect(node.tx, 1, 0);
        for (int i = 0; i < BURST; i++)
            OK(RETRIED(fi_inject(node.ep, bytes, i, 0)));
        stop_calling_in();
    }
    for (int i = -1; i < BURST; i++) {
        OK(fi_recv(node.ep, bytes, LONG, NULL, 0, CONTEXT(i)));
        EQUAL(expect(node.rx, i, 0).len, i < 0 ? LONG : i);
    }
}

/* The last calls are not injections, but reads that report sends of middling and of small size. */
CASE(reported_sends_need_no_further_call) {
    enum { COUNT = 40, LEN = 30000 };
    static char bytes[LEN];
    if (!fork_peer()) {
        for (int i = 0; i < COUNT; i++) {
            memset(bytes, i, LEN);
            OK(fi_tsend(node.ep, bytes, i + 1 < COUNT ? LEN : 8, NULL, 0, i, CONTEXT(i)));
            expect(node.tx, i, 0);
        }
        stop_calling_in();
    }
    for (int i = 0; i < COUNT; i++) {
        OK(fi_trecv(node.ep, bytes, LEN, NULL, 0, i, 0, CONTEXT(i)));
        size_t len = expect(node.rx, i, 0).len;
        EQUAL(bytes[len - 1], i);
    }
}

static void expect_failure(struct fid_cq *cq, long context) {
    struct fi_cq_err_entry entry = {0};
    EQUAL(RETRIED(fi_cq_read(cq, &entry, 1)), -FI_EAVAIL);
    EQUAL(fi_cq_readerr(cq, &entry, 0), 1);
    EQUAL(entry.op_context, context);
    CHECK(entry.err == FI_ECONNRESET || entry.err == FI_ENOTCONN);
}

/* "Try again" must end, even for a caller that does nothing else. */
CASE(a_peer_that_dies_behind_a_full_queue_ends_the_retries) {
    static char bytes[1024];
    ssize_t result;
    pid_t child = fork_peer();
    if (!child) {
        OK(RETRIED(fi_inject(node.ep, "x", 1, 0)));
        stop_calling_in();
    }
    OK(fi_recv(node.ep, bytes, 1, NULL, 0, CONTEXT(1)));
    expect(node.rx, 1, 0);
    while ((result = fi_inject(node.ep, bytes, sizeof bytes, 0)) == 0)
        continue;
    EQUAL(result, -FI_EAGAIN);
    OK(kill(child, SIGKILL));
    EQUAL(waitpid(child, NULL, 0), child);
    while ((result = fi_inject(node.ep, bytes, sizeof bytes, 0)) == -FI_EAGAIN || result == 0)
        sched_yield();
    CHECK(result == -FI_ECONNRESET || result == -FI_ENOTCONN);
}

CASE(a_dead_peer_gives_errors) {
    static char bytes[8 << 20];
    char byte;
    pid_t child = fork_peer();
    if (!child) {
        OK(RETRIED(fi_inject(node.ep, "x", 1, 0)));
        stop_calling_in();
    }
    OK(fi_recv(node.ep, &byte, 1, NULL, 0, CONTEXT(1)));
    expect(node.rx, 1, 0);
    OK(fi_recv(node.ep, &byte, 1, NULL, 0, CONTEXT(2)));
    OK(fi_send(node.ep, bytes, sizeof bytes, NULL, 0, CONTEXT(3)));
    OK(kill(child, SIGKILL));
    EQUAL(waitpid(child, NULL, 0), child);
    expect_failure(node.rx, 2);
    expect_failure(node.tx, 3);

    OK(fi_send(node.ep, "x", 1, NULL, 0, CONTEXT(4)));
    expect_failure(node.tx, 4);
    OK(fi_trecv(node.ep, &byte, 1, NULL, 0, 0, 0, CONTEXT(5)));
    expect_failure(node.rx, 5);
    CHECK(RETRIED(fi_inject(node.ep, "x", 1, 0)) < 0);
    close_node(&node);
}
