/* Hints, infos, options and the lives of objects. */

#include <pthread.h>
#include <rdma/fi_collective.h>

#include "cases.h"

#define OPT_USE_DEVICE_RDMA (-(0x0c7 << 16))

#define REFUSED(change)                                                                    \
    do {                                                                                   \
        struct fi_info *hints = fi_allocinfo(), *answer;                                   \
        hints->change;                                                                     \
        EQUAL(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &answer), -FI_ENODATA); \
    } while (0)

CASE(hints_are_carried_or_refused) {
    struct fi_info *wish = fi_allocinfo(), bare = {.caps = FI_TAGGED};
    wish->caps = FI_MSG;
    wish->tx_attr->op_flags = FI_COMPLETION | FI_DELIVERY_COMPLETE;
    wish->rx_attr->op_flags = FI_COMPLETION;
    wish->domain_attr->threading = FI_THREAD_DOMAIN;
    wish->tx_attr->iov_limit = 16;
    struct fi_info *info = info_for(wish);
    CHECK(info->tx_attr->iov_limit == 16 && info->rx_attr->iov_limit == 4);
    EQUAL(info->caps, FI_MSG | FI_SEND | FI_RECV | FI_LOCAL_COMM | FI_REMOTE_COMM);
    EQUAL(info->tx_attr->op_flags, wish->tx_attr->op_flags);
    EQUAL(info->rx_attr->op_flags, FI_COMPLETION);
    EQUAL(info->domain_attr->threading, FI_THREAD_DOMAIN);
    EQUAL(info->mode, 0);
    EQUAL(info->domain_attr->av_type, FI_AV_UNSPEC);
    CHECK(info_for(&bare)->caps & FI_TAGGED);
    CHECK(!(info_for(NULL)->caps & FI_HMEM));

    wish->tx_attr->caps = FI_SEND | FI_RMA | FI_FENCE;
    wish->rx_attr->caps = FI_MULTI_RECV;
    info = info_for(wish);
    EQUAL(info->tx_attr->caps, FI_MSG | FI_SEND | FI_RMA | FI_READ | FI_WRITE | FI_FENCE);
    CHECK(info->caps & FI_RECV && info->caps & info->rx_attr->caps & FI_MULTI_RECV);

    REFUSED(caps = FI_MSG | FI_MULTICAST);
    REFUSED(caps = FI_MSG | FI_HMEM);
    REFUSED(ep_attr->type = FI_EP_MSG);
    REFUSED(tx_attr->msg_order = FI_ORDER_RAW);
    REFUSED(rx_attr->iov_limit = 17);
    REFUSED(tx_attr->inject_size = 1 << 20);
    REFUSED(domain_attr->data_progress = FI_PROGRESS_AUTO);
}

CASE(hints_name_an_open_fabric_and_domain) {
    struct node node = {.info = info_as_for_mpi()};
    struct fi_info *wish = fi_allocinfo(), *info;
    struct fid_ep *ep;
    open_node(&node);
    wish->fabric_attr->fabric = node.fabric;
    wish->domain_attr->domain = node.domain;
    info = info_for(wish);
    CHECK(info->fabric_attr->fabric == node.fabric && info->domain_attr->domain == node.domain);
    EQUAL(info->domain_attr->threading, FI_THREAD_DOMAIN);
    OK(fi_endpoint(info->domain_attr->domain, info, &ep, NULL));

    /* That domain is not thread-safe, and the next two are not the provider's. */
    wish->domain_attr->threading = FI_THREAD_SAFE;
    EQUAL(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, wish, &info), -FI_ENODATA);
    REFUSED(domain_attr->domain = &(struct fid_domain){0});
    REFUSED(fabric_attr->fabric = &(struct fid_fabric){0});
}

CASE(an_old_api_opens_an_endpoint) {
    struct node node = {0};
    struct fi_info *hints = fi_allocinfo();
    hints->caps = FI_MSG | FI_RMA;
    hints->mode = FI_LOCAL_MR;
    hints->domain_attr->mr_mode = FI_MR_BASIC;
    OK(fi_getinfo(FI_VERSION(1, 1), NULL, NULL, 0, hints, &node.info));
    EQUAL(node.info->domain_attr->mr_mode, FI_MR_BASIC);
    open_node(&node);

    /* Basic registration: the provider's key, and virtual addresses. */
    struct fid_mr *mr;
    long word = 0, value = 7;
    introduce(&node, &node);
    OK(fi_mr_reg(node.domain, &word, 8, FI_REMOTE_WRITE, 0, 0, 0, &mr, NULL));
    OK(fi_write(node.ep, &value, 8, NULL, 0, (uintptr_t)&word, fi_mr_key(mr), CONTEXT(1)));
    expect(node.tx, 1, 0);
    EQUAL(word, 7);
    OK(fi_close(&mr->fid));
    close_node(&node);
}

CASE(an_altered_info_is_refused) {
    struct node node = {0};
    struct fid_ep *ep = NULL;
    open_node(&node);
    node.info->caps |= FI_MULTICAST;
    EQUAL(fi_endpoint(node.domain, node.info, &ep, NULL), -FI_ENODATA);
    CHECK(!ep);
    close_node(&node);
}

/* Sets the option under one version of the API, and returns its value afterwards. */
static bool set_option(uint32_t api, bool value, int result) {
    struct node node = {.info = info_for(NULL)};
    size_t len = sizeof value;
    node.info->fabric_attr->api_version = api;
    open_node(&node);
    EQUAL(fi_setopt(&node.ep->fid, FI_OPT_ENDPOINT, OPT_USE_DEVICE_RDMA, &value, len), result);
    fi_getopt(&node.ep->fid, FI_OPT_ENDPOINT, OPT_USE_DEVICE_RDMA, &value, &len);
    close_node(&node);
    return value;
}

CASE(the_environment_overrules_an_option) {
    set_option(FI_VERSION(1, 17), false, -FI_ENOPROTOOPT);
    EQUAL(set_option(FI_VERSION(1, 18), false, 0), false);
    EQUAL(set_option(FI_VERSION(1, 18), true, 0), true);
    setenv("UCRUX_USE_DEVICE_RDMA", "n", 1);
    EQUAL(set_option(FI_VERSION(1, 18), false, 0), false);
    EQUAL(set_option(FI_VERSION(1, 18), true, -FI_EINVAL), false);
    setenv("UCRUX_USE_DEVICE_RDMA", "y", 1);
    EQUAL(set_option(FI_VERSION(1, 18), true, 0), true);
    EQUAL(set_option(FI_VERSION(1, 18), false, -FI_EINVAL), true);
    set_option(FI_VERSION(1, 17), true, -FI_ENOPROTOOPT);
}

CASE(the_environment_alone_sets_an_option) {
    for (int is_on = 0; is_on <= 1; is_on++) {
        setenv("UCRUX_USE_DEVICE_RDMA", is_on ? "1" : "0", 1);
        struct node node = {.info = info_for(NULL)};
        bool value = !is_on;
        size_t len = sizeof value;
        node.info->fabric_attr->api_version = FI_VERSION(1, 18);
        open_node(&node);
        OK(fi_getopt(&node.ep->fid, FI_OPT_ENDPOINT, OPT_USE_DEVICE_RDMA, &value, &len));
        EQUAL(value, is_on);
        close_node(&node);
    }
}

static void *register_and_insert(void *shared) {
    struct node *node = shared;
    char name[NAME_LEN];
    size_t len = sizeof name;
    for (int i = 0; i < 3000; i++) {
        struct fid_mr *mr;
        fi_addr_t address;
        OK(fi_mr_reg(node->domain, name, len, FI_REMOTE_READ, 0, (uintptr_t)name, 0, &mr, NULL));
        OK(fi_getname(&node->ep->fid, name, &len));
        EQUAL(fi_av_insert(node->av, name, 1, &address, 0, NULL), 1);
        OK(fi_av_remove(node->av, &address, 1, 0));
        OK(fi_close(&mr->fid));
    }
    return NULL;
}

CASE(control_calls_come_from_any_thread) {
    struct node node = {.info = info_as_for_mpi()};
    pthread_t threads[3];
    open_node(&node);
    for (int i = 0; i < 3; i++)
        OK(pthread_create(&threads[i], NULL, register_and_insert, &node));
    for (int i = 0; i < 3; i++)
        OK(pthread_join(threads[i], NULL));
    close_node(&node);
}

CASE(misuse_is_an_error) {
    static char bytes[1 << 16];
    struct node node = {0};
    struct fid_ep *unbound;
    fi_addr_t address = 0;
    size_t len = 0;
    open_node(&node);
    EQUAL(fi_getname(&node.ep->fid, NULL, &len), -FI_ETOOSMALL);
    EQUAL(len, NAME_LEN);
    EQUAL(fi_av_insert(node.av, bytes, 1, &address, 0, NULL), 0);
    EQUAL(address, FI_ADDR_NOTAVAIL);
    EQUAL(fi_send(node.ep, bytes, 1, NULL, 0, NULL), -FI_EINVAL);

    introduce(&node, &node);
    EQUAL(fi_send(node.ep, NULL, 1, NULL, 0, NULL), -FI_EINVAL);
    EQUAL(RETRIED(fi_inject(node.ep, bytes, sizeof bytes, 0)), -FI_EMSGSIZE);
    struct iovec endless[] = {{bytes, SIZE_MAX}, {bytes, 2}};
    EQUAL(fi_sendv(node.ep, endless, NULL, 2, 0, NULL), -FI_EMSGSIZE);
    address = 0;
    OK(fi_av_remove(node.av, &address, 1, 0));
    EQUAL(fi_inject(node.ep, bytes, 1, 0), -FI_EINVAL);

    OK(fi_endpoint(node.domain, node.info, &unbound, NULL));
    EQUAL(fi_recv(unbound, bytes, 1, NULL, FI_ADDR_UNSPEC, NULL), -FI_EOPBADSTATE);
    EQUAL(fi_enable(unbound), -FI_ENOAV);
    EQUAL(fi_ep_bind(unbound, &node.transmitted->fid, FI_REMOTE_WRITE), -FI_EBADFLAGS);
    EQUAL(fi_ep_bind(unbound, &node.transmitted->fid, FI_REMOTE_READ), -FI_EBADFLAGS);
    OK(fi_ep_bind(unbound, &node.transmitted->fid, FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE));
    EQUAL(fi_barrier(node.ep, 0, NULL), -FI_ENOSYS);
    OK(fi_close(&unbound->fid));
    EQUAL(fi_close(&node.tx->fid), -FI_EBUSY);
    EQUAL(fi_close(&node.domain->fid), -FI_EBUSY);
    EQUAL(fi_close(&node.fabric->fid), -FI_EBUSY);
    close_node(&node);
}

CASE(a_panic_is_an_error) {
    enum { PANIC = -1 };
    struct node nodes[] = {{0}, {.info = info_as_for_mpi()}};
    for (struct node *node = nodes; node < nodes + 2; node++) {
        open_node(node);
        introduce(node, node);
        EQUAL(fi_control(&node->ep->fid, PANIC, NULL), -FI_EOTHER);
        OK(fi_send(node->ep, "x", 1, NULL, 0, CONTEXT(1)));
        expect(node->tx, 1, 0);
        close_node(node);
    }
}

static struct node server, client;

static void open_server_and_client(void) {
    OK(fi_getinfo(FI_VERSION(1, 17), "127.0.0.1", "9228", FI_SOURCE, NULL, &server.info));
    OK(fi_getinfo(FI_VERSION(1, 17), "127.0.0.1", "9228", 0, NULL, &client.info));
    open_node(&server);
    open_node(&client);
    EQUAL(fi_av_insert(client.av, client.info->dest_addr, 1, NULL, 0, NULL), 1);
}

CASE(a_listener_is_reached_by_node_and_service) {
    char text[3];
    open_server_and_client();
    OK(RETRIED(fi_inject(client.ep, "hi", 3, 0)));
    OK(fi_recv(server.ep, text, 3, NULL, FI_ADDR_UNSPEC, CONTEXT(1)));
    expect(server.rx, 1, 0);

    introduce(&server, &client);
    OK(fi_recv(client.ep, text, 3, NULL, 0, CONTEXT(2)));
    OK(RETRIED(fi_inject(server.ep, "ho", 3, 0)));
    expect(client.rx, 2, 0);
    OK(strcmp(text, "ho"));
}

CASE(a_client_may_be_inserted_before_it_connects) {
    open_server_and_client();
    introduce(&server, &client);
    OK(fi_recv(server.ep, NULL, 0, NULL, 0, CONTEXT(1)));
    OK(fi_recv(client.ep, NULL, 0, NULL, 0, CONTEXT(2)));
    OK(RETRIED(fi_inject(client.ep, NULL, 0, 0)));
    expect(server.rx, 1, 0);
    OK(RETRIED(fi_inject(server.ep, NULL, 0, 0)));
    expect(client.rx, 2, 0);
}

/* Port 1 is free in the tests' network namespace. The first endpoint's tcp takes it. */
CASE(a_device_that_fails_to_open_is_left_out_unless_strict) {
    struct node first = {0}, a = {0}, b = {0};
    struct fid_domain *strict;
    struct fid_ep *refused;
    setenv("UCRUX_TCP_PORT_RANGE", "1", 1);
    open_node(&first);
    open_pair(&a, &b);
    OK(fi_recv(b.ep, NULL, 0, NULL, 0, CONTEXT(1)));
    OK(RETRIED(fi_inject(a.ep, NULL, 0, 0)));
    expect(b.rx, 1, 0);
    setenv("UCRUX_STRICT", "y", 1);
    OK(fi_domain(a.fabric, a.info, &strict, NULL));
    CHECK(fi_endpoint(strict, a.info, &refused, NULL) < 0);
}

CASE(a_listeners_memory_is_only_for_inserted_clients) {
    long word = 5, one = 1, seen = 0;
    struct fid_mr *mr;
    open_server_and_client();
    OK(fi_mr_reg(server.domain, &word, 8, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 0, 0, &mr, NULL));
    for (int is_inserted = 0; is_inserted <= 1; is_inserted++) {
        int error = is_inserted ? 0 : FI_EACCES;
        OK(fi_read(client.ep, &seen, 8, NULL, 0, 0, 0, CONTEXT(1)));
        expect(client.tx, 1, error);
        OK(fi_write(client.ep, &one, 8, NULL, 0, 0, 0, CONTEXT(2)));
        expect(client.tx, 2, error);
        OK(fi_atomic(client.ep, &one, 1, NULL, 0, 0, 0, FI_INT64, FI_SUM, CONTEXT(3)));
        expect(client.tx, 3, error);
        CHECK(is_inserted ? seen == 5 && word == 2 : seen == 0 && word == 5);
        introduce(&server, &client);
    }
}
