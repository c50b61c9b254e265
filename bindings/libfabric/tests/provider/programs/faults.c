/* Peers in another process that stop calling in, or die. */

#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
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

enum { MESSAGES = 400, LONGEST = 1 << 20 };

static char outgoing[LONGEST], incoming[LONGEST];

/* What a sender was told, in memory that it shares with its receiver. */
static struct {
    atomic_bool is_asked_to_start, has_stopped;
    size_t lens[MESSAGES];
    bool is_promised[MESSAGES];
} *ledger;

/* Reads completions into the ledger, and returns whether there were any. */
static bool note_completions(void) {
    struct fi_cq_tagged_entry entry;
    bool any = false;
    for (; fi_cq_read(node.tx, &entry, 1) == 1; any = true)
        ledger->is_promised[(long)entry.op_context] = true;
    return any;
}

/* Repeats a call while it says "try again", for longer than a silent peer takes to acknowledge. */
#define PATIENTLY(call)                                                                \
    ({                                                                                 \
        ssize_t result_;                                                               \
        for (int tries = 0; (result_ = (call)) == -FI_EAGAIN && tries < 300; tries++) \
            usleep(1000);                                                              \
        result_;                                                                       \
    })

/* Returns false if the peer is too far behind. */
static bool inject_message(int tag, size_t len) {
    ssize_t result = PATIENTLY(fi_tinject(node.ep, outgoing, len, 0, tag));
    CHECK(result == 0 || result == -FI_EAGAIN);
    ledger->lens[tag] = len;
    return ledger->is_promised[tag] = result == 0;
}

static void send_message(int tag, size_t len) {
    ledger->lens[tag] = len;
    OK(fi_tsend(node.ep, outgoing, len, NULL, 0, tag, CONTEXT(tag)));
}

/* Unless zero, the length of a message that is matched before the receiver goes away. */
static size_t matched_len;

/* Waits for a receive, and passes over that of the matched message. */
static size_t length_of_receive(long context) {
    struct fi_cq_tagged_entry entry;
    do
        EQUAL(RETRIED(fi_cq_read(node.rx, &entry, 1)), 1);
    while (entry.op_context == CONTEXT(-1));
    EQUAL(entry.op_context, context);
    return entry.len;
}

/* The sender runs `send` and stops for good, while the receiver stays away, so that every buffer
 * between them fills. Only then does the receiver ask for the messages that were promised. */
static void check_promises(void (*send)(void)) {
    int promised = 0;
    ledger = mmap(NULL, sizeof *ledger, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(ledger != MAP_FAILED);
    setenv("UCRUX_TCP_RCVBUF", "32k", 1);
    memset(outgoing, 7, LONGEST);
    if (!fork_peer()) {
        OK(RETRIED(fi_inject(node.ep, "x", 1, 0)));
        if (matched_len)
            send_message(MESSAGES - 1, matched_len);
        OK(RETRIED(fi_inject(node.ep, "x", 1, 0)));
        while (!ledger->is_asked_to_start)
            usleep(1000);
        send();
        ledger->has_stopped = true;
        stop_calling_in();
    }
    static char matched[LONGEST];
    OK(fi_trecv(node.ep, matched, LONGEST, NULL, 0, MESSAGES - 1, 0, CONTEXT(-1)));
    for (int i = 0; i < 2; i++) {
        OK(fi_recv(node.ep, incoming, 1, NULL, 0, CONTEXT(1)));
        EQUAL(length_of_receive(1), 1);
    }
    ledger->is_asked_to_start = true;
    while (!ledger->has_stopped)
        usleep(1000);
    for (int tag = 0; tag < MESSAGES; tag++) {
        if (!ledger->is_promised[tag])
            continue;
        OK(fi_trecv(node.ep, incoming, LONGEST, NULL, 0, tag, 0, CONTEXT(tag)));
        EQUAL(length_of_receive(tag), ledger->lens[tag]);
        OK(memcmp(incoming, outgoing, ledger->lens[tag]));
        promised++;
    }
    CHECK(promised > 0 || matched_len);
}

static void inject_a_burst(void) {
    for (int tag = 0; tag < 3; tag++)
        CHECK(inject_message(tag, 8));
    struct iovec iov = {outgoing, 0};
    for (int tag = 3; tag < 6; tag++) {
        struct fi_msg_tagged msg = {&iov, NULL, 1, 0, tag, 0, CONTEXT(tag), 0};
        OK(fi_tsendmsg(node.ep, &msg, FI_INJECT | FI_MORE));
        ledger->is_promised[tag] = true;
    }
}

CASE(a_burst_of_injections_needs_no_further_call) { check_promises(inject_a_burst); }

static void inject_until_refused(void) {
    for (int tag = 0; tag < MESSAGES && inject_message(tag, 4000); tag++)
        continue;
}

CASE(injections_need_no_further_call) { check_promises(inject_until_refused); }

/* Over TCP the longer ones have two fragments. Short ones follow them into the fullest socket. */
static void send_until_unreported(void) {
    for (int tag = 0; tag < 60; tag++)
        send_message(tag, tag % 3 == 1 ? 20000 : 8);
    while (PATIENTLY(note_completions() ? 0 : -FI_EAGAIN) == 0)
        continue;
}

CASE(reported_sends_need_no_further_call) { check_promises(send_until_unreported); }

static void inject_behind_the_transfer(void) {
    for (int i = 0; i < 150; i++)
        usleep(1000), progress();
    ledger->is_promised[0] = fi_tinject(node.ep, outgoing, 0, 0, 0) == 0;
}

/* Some of these lengths fill the socket, and leave room in the transport's own buffer. */
CASE(an_injection_behind_a_long_transfer_needs_no_further_call) {
    int status;
    setenv("UCRUX_RNDV_THRESH", "8k", 1);
    for (matched_len = 128 << 10; matched_len <= 256 << 10; matched_len += 16 << 10) {
        if (!fork()) {
            OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
            check_promises(inject_behind_the_transfer);
            _exit(0);
        }
        CHECK(wait(&status) > 0 && status == 0);
    }
}

static void await_exit(pid_t child) {
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

/* The sender fills the way, closes and exits while the receiver is away. The credit that the receiver
 * then returns must not cost it the rest. */
CASE(injections_outlast_their_senders_exit) {
    struct {
        atomic_bool may_start;
        atomic_long sent;
    } *shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    long number = 0, received;
    setenv("UCRUX_TCP_RCVBUF", "32k", 1);
    pid_t child = fork_peer();
    if (!child) {
        OK(RETRIED(fi_inject(node.ep, NULL, 0, 0)));
        while (!shared->may_start)
            progress();
        while (PATIENTLY(fi_inject(node.ep, &number, sizeof number, 0)) == 0)
            number++;
        shared->sent = number;
        close_node(&node);
        _exit(0);
    }
    OK(fi_recv(node.ep, NULL, 0, NULL, 0, CONTEXT(1)));
    expect(node.rx, 1, 0);
    shared->may_start = true;
    while (!shared->sent)
        usleep(1000);
    sleep(4);
    for (; number < shared->sent; number++) {
        OK(fi_recv(node.ep, &received, sizeof received, NULL, 0, CONTEXT(1)));
        expect(node.rx, 1, 0);
        EQUAL(received, number);
    }
    await_exit(child);
}

/* With its envelope, each message takes a sixteenth of the window, so no credit is left. */
CASE(an_injection_within_the_budget_is_never_held) {
    struct node receiver = {0};
    struct fi_cq_tagged_entry entry;
    setenv("UCRUX_RNDV_THRESH", "8k", 1);
    setenv("UCRUX_EAGER_WINDOW", "64k", 1);
    open_pair(&node, &receiver);
    for (int round = 0; round < 3; round++) {
        int count = 1;
        OK(RETRIED(fi_inject(node.ep, outgoing, 4000, 0)));
        while (fi_inject(node.ep, outgoing, 4000, 0) == 0)
            count++;
        while (count--) {
            OK(fi_recv(receiver.ep, incoming, 4000, NULL, 0, NULL));
            while (fi_cq_read(receiver.rx, &entry, 1) != 1)
                sched_yield();
        }
        for (int i = 0; i < 20; i++)
            usleep(1000), progress();
    }
}

enum { PAST_THE_BUDGET = 200 };

static pid_t fork_peer_with_small_budget(void) {
    setenv("UCRUX_UNEXPECTED_BUDGET", "64k", 1);
    setenv("UCRUX_EAGER_WINDOW", "256k", 1);
    node.bind_flags = FI_SELECTIVE_COMPLETION;
    return fork_peer();
}

/* Uses both ways to inject, and ends with a message whose tag is 1. */
static void inject_past_the_budget(void) {
    long message[500];
    struct iovec iov = {message, sizeof message};
    struct fi_msg_tagged msg = {.msg_iov = &iov, .iov_count = 1};
    for (message[0] = 0; message[0] < PAST_THE_BUDGET; message[0]++)
        OK(RETRIED(message[0] % 2 ? fi_tsendmsg(node.ep, &msg, FI_INJECT)
                                  : fi_tinject(node.ep, message, sizeof message, 0, 0)));
    OK(RETRIED(fi_tinject(node.ep, message, sizeof message, 0, 1)));
}

static long receive_number(int tag) {
    long message[500];
    struct iovec iov = {message, sizeof message};
    struct fi_msg_tagged msg = {&iov, NULL, 1, 0, tag, 0, CONTEXT(1), 0};
    OK(fi_trecvmsg(node.ep, &msg, FI_COMPLETION));
    expect(node.rx, 1, 0);
    return message[0];
}

/* The receiver needs the last message first, and is then away for longer than a close lingers. */
CASE(injections_past_the_budget_arrive_after_a_close) {
    pid_t child = fork_peer_with_small_budget();
    if (!child) {
        inject_past_the_budget();
        close_node(&node);
        _exit(0);
    }
    receive_number(1);
    sleep(3);
    for (long number = 0; number < PAST_THE_BUDGET; number++)
        EQUAL(receive_number(0), number);
    while (waitpid(child, NULL, WNOHANG) == 0)
        progress();
}

CASE(peers_that_are_both_past_their_budgets_close) {
    pid_t child = fork_peer_with_small_budget();
    inject_past_the_budget();
    receive_number(1);
    close_node(&node);
    if (child)
        await_exit(child);
}

/* Posts a second receive, and checks that only cancelling ends either. */
static void expect_standing_receives(void) {
    for (int context = 1; context <= 2; context++) {
        for (int i = 0; i < 200; i++)
            usleep(1000), progress();
        EQUAL(fi_cq_read(node.rx, NULL, 0), -FI_EAGAIN);
        if (context == 1)
            OK(fi_trecv(node.ep, NULL, 0, NULL, 0, 0, 0, CONTEXT(2)));
    }
    OK(fi_trecvmsg(node.ep, &(struct fi_msg_tagged){0}, FI_PEEK));
    expect(node.rx, 0, FI_ENOMSG);
    for (int context = 1; context <= 2; context++) {
        OK(fi_cancel(&node.ep->fid, CONTEXT(context)));
        expect(node.rx, context, FI_ECANCELED);
    }
}

CASE(a_receive_outlasts_its_sources_close) {
    pid_t child = fork_peer();
    if (!child) {
        OK(RETRIED(fi_inject(node.ep, NULL, 0, 0)));
        close_node(&node);
        _exit(0);
    }
    OK(fi_trecv(node.ep, NULL, 0, NULL, 0, 0, 0, CONTEXT(1)));
    OK(fi_recv(node.ep, NULL, 0, NULL, 0, CONTEXT(3)));
    expect(node.rx, 3, 0);
    expect_standing_receives();
    await_exit(child);
}

CASE(a_receive_may_name_a_peer_that_closed_unheard) {
    pid_t child = fork_peer();
    if (!child) {
        close_node(&node);
        _exit(0);
    }
    await_exit(child);
    OK(fi_trecv(node.ep, NULL, 0, NULL, 0, 0, 0, CONTEXT(1)));
    expect_standing_receives();
}

CASE(a_receive_outlasts_a_close_at_each_step_of_connecting) {
    for (int steps = 0; steps < 16; steps++) {
        struct node source = {0};
        node = (struct node){0};
        open_pair(&node, &source);
        OK(fi_recv(node.ep, NULL, 0, NULL, 0, CONTEXT(1)));
        for (int i = 0; i < steps; i++)
            usleep(2000), fi_cq_read(i % 2 ? source.rx : node.rx, NULL, 0);
        close_node(&source);
        for (int i = 0; i < 50; i++)
            usleep(1000), progress();
        OK(fi_cancel(&node.ep->fid, CONTEXT(1)));
        expect(node.rx, 1, FI_ECANCELED);
        close_node(&node);
    }
}

/* The receiver fills the way back, takes the message and closes, all while the sender is away. */
CASE(a_delivery_is_acknowledged_behind_a_full_queue) {
    struct fi_msg msg = {.context = CONTEXT(1)};
    atomic_int *step = mmap(NULL, 8, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    setenv("UCRUX_EAGER_WINDOW", "1g", 1);
    pid_t child = fork_peer();
    if (!child) {
        OK(fi_recv(node.ep, NULL, 0, NULL, 0, CONTEXT(1)));
        expect(node.rx, 1, 0);
        while (*step < 1)
            progress();
        for (int len = 4000; len >= 0; len -= 4000)
            while (PATIENTLY(fi_tinject(node.ep, outgoing, len, 0, 0)) == 0)
                continue;
        *step = 2;
        OK(fi_recv(node.ep, NULL, 0, NULL, 0, CONTEXT(1)));
        expect(node.rx, 1, 0);
        *step = 3;
        close_node(&node);
        _exit(0);
    }
    OK(fi_sendmsg(node.ep, &msg, FI_DELIVERY_COMPLETE));
    expect(node.tx, 1, 0);
    for (*step = 1; *step < 2;)
        usleep(1000);
    OK(fi_sendmsg(node.ep, &msg, FI_DELIVERY_COMPLETE));
    while (*step < 3)
        usleep(1000);
    sleep(3);
    expect(node.tx, 1, 0);
    while (waitpid(child, NULL, WNOHANG) == 0)
        progress();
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

CASE(a_peer_that_dies_before_the_first_message_gives_errors) {
    char byte;
    pid_t child = fork_peer();
    if (!child)
        stop_calling_in();
    OK(fi_recv(node.ep, &byte, 1, NULL, 0, CONTEXT(1)));
    /* Shared memory takes a first message without the peer's answer, and TCP does not. */
    ssize_t result = fi_inject(node.ep, "x", 1, 0);
    CHECK(result == 0 || result == -FI_EAGAIN);
    OK(kill(child, SIGKILL));
    while ((result = RETRIED(fi_inject(node.ep, "x", 1, 0))) == 0)
        continue;
    CHECK(result == -FI_ECONNRESET || result == -FI_ENOTCONN || result == -FI_EHOSTUNREACH);
    EQUAL(RETRIED(fi_cq_read(node.rx, NULL, 0)), -FI_EAVAIL);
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
