/* Runs the case that the argument names. */

#include "cases.h"

static struct {
    const char *name;
    void (*run)(void);
} cases[128];
static int case_count;

static struct node *nodes[8];
static int node_count;

void enter(const char *name, void (*run)(void)) {
    cases[case_count].name = name;
    cases[case_count++].run = run;
}

void equal(long actual, long expected, const char *text, const char *file, int line) {
    if (actual != expected) {
        fprintf(stderr, "%s:%d: %s is %ld, not %ld\n", file, line, text, actual, expected);
        _exit(1);
    }
}

struct fi_info *info_for(struct fi_info *hints) {
    struct fi_info *info;
    OK(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info));
    OK(strcmp(info->fabric_attr->prov_name, "ucrux"));
    return info;
}

struct fi_info *info_as_for_mpi(void) {
    struct fi_info *hints = fi_allocinfo();
    hints->caps = FI_MSG | FI_TAGGED | FI_DIRECTED_RECV;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    return info_for(hints);
}

void open_node(struct node *node) {
    struct fi_av_attr av = {.type = FI_AV_TABLE};
    struct fi_cntr_attr counter = {.wait_obj = FI_WAIT_UNSPEC};
    struct fi_cq_attr cq = {
        .size = node->cq_size,
        .format = node->format ? node->format : FI_CQ_FORMAT_TAGGED,
        .wait_obj = FI_WAIT_FD,
    };
    node->info = node->info ? node->info : info_for(NULL);
    OK(fi_fabric(node->info->fabric_attr, &node->fabric, NULL));
    OK(fi_domain(node->fabric, node->info, &node->domain, NULL));
    OK(fi_av_open(node->domain, &av, &node->av, NULL));
    OK(fi_cq_open(node->domain, &cq, &node->tx, &node->tx));
    OK(fi_endpoint(node->domain, node->info, &node->ep, NULL));
    OK(fi_cq_open(node->domain, &cq, &node->rx, NULL));
    OK(fi_cntr_open(node->domain, &counter, &node->transmitted, &node->transmitted));
    OK(fi_ep_bind(node->ep, &node->av->fid, 0));
    OK(fi_ep_bind(node->ep, &node->tx->fid, FI_TRANSMIT | node->bind_flags));
    OK(fi_ep_bind(node->ep, &node->rx->fid, FI_RECV | node->bind_flags));
    OK(fi_ep_bind(node->ep, &node->transmitted->fid, FI_SEND | FI_READ | FI_WRITE));
    OK(fi_enable(node->ep));
    nodes[node_count++] = node;
}

void close_node(struct node *node) {
    OK(fi_close(&node->ep->fid));
    OK(fi_close(&node->transmitted->fid));
    OK(fi_close(&node->tx->fid));
    OK(fi_close(&node->rx->fid));
    OK(fi_close(&node->av->fid));
    OK(fi_close(&node->domain->fid));
    OK(fi_close(&node->fabric->fid));
    fi_freeinfo(node->info);
    for (int i = 0; i < node_count; i++)
        if (nodes[i] == node)
            nodes[i] = nodes[--node_count];
}

void introduce(struct node *node, struct node *other) {
    char name[NAME_LEN];
    size_t len = sizeof name;
    OK(fi_getname(&other->ep->fid, name, &len));
    EQUAL(fi_av_insert(node->av, name, 1, NULL, 0, NULL), 1);
}

void open_pair(struct node *a, struct node *b) {
    open_node(a);
    open_node(b);
    introduce(a, b);
    introduce(b, a);
}

void progress(void) {
    for (int i = 0; i < node_count; i++)
        fi_cq_read(nodes[i]->tx, NULL, 0);
    sched_yield();
}

struct fi_cq_err_entry expect(struct fid_cq *cq, long context, int error) {
    struct fi_cq_err_entry entry = {0};
    if (RETRIED(fi_cq_read(cq, &entry, 1)) == -FI_EAVAIL)
        EQUAL(fi_cq_readerr(cq, &entry, 0), 1);
    EQUAL(entry.err, error);
    EQUAL(entry.op_context, context);
    return entry;
}

int main(int argc, char **argv) {
    alarm(60);
    for (int i = 0; argc == 2 && i < case_count; i++) {
        if (strcmp(cases[i].name, argv[1]) == 0) {
            cases[i].run();
            return 0;
        }
    }
    fputs("name one case\n", stderr);
    return 2;
}
