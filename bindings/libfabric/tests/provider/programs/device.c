/* FI_HMEM, on a stand-in for the CUDA driver whose device addresses fault when dereferenced. */

#include <dlfcn.h>
#include <rdma/providers/fi_prov.h>

#include "cases.h"

enum { KEY = 7, LEN = 600000 };

static struct node a, b;

static void *symbol(const char *name) {
    char path[4096];
    snprintf(path, sizeof path, "%s/libucrux_fi.so", getenv("FI_PROVIDER_PATH"));
    void *address = dlsym(dlopen(path, RTLD_NOW), name);
    CHECK(address);
    return address;
}

/* libfabric 1.17 answers no caller of a later version, so this asks the provider itself. */
static struct fi_info *ask(int minor, uint64_t caps, int mr_mode) {
    struct fi_provider *(*entry)(void) = symbol("fi_prov_ini");
    struct fi_info *hints = fi_allocinfo(), *info;
    hints->caps = caps;
    hints->domain_attr->mr_mode = mr_mode;
    int result = entry()->getinfo(FI_VERSION(1, minor), NULL, NULL, 0, hints, &info);
    if (result == -FI_ENODATA)
        return NULL;
    OK(result);
    info->fabric_attr->prov_name = strdup("ucrux");
    info->fabric_attr->api_version = FI_VERSION(1, minor);
    return info;
}

CASE(device_memory_is_offered_only_when_asked_for_and_usable) {
    struct fi_info *info;
    struct fid_ep *ep;
    setenv("UCRUX_CUDA_ENABLE", "n", 1);
    CHECK(!ask(18, FI_MSG | FI_HMEM, FI_MR_HMEM));
    setenv("STAND_IN_FOR_CUDA", "", 1);
    CHECK(info = ask(18, FI_MSG | FI_HMEM, FI_MR_HMEM | FI_MR_LOCAL));
    CHECK(info->caps & info->tx_attr->caps & info->rx_attr->caps & FI_HMEM);
    EQUAL(info->domain_attr->mr_mode, FI_MR_HMEM);
    CHECK(!(ask(18, FI_MSG, FI_MR_HMEM)->caps & FI_HMEM));
    CHECK(!(ask(18, FI_HMEM, FI_MR_HMEM)->caps & FI_ATOMIC));
    CHECK(!ask(18, FI_MSG | FI_HMEM, 0));
    CHECK(!ask(18, FI_ATOMIC | FI_HMEM, FI_MR_HMEM));
    /* No card here reads device memory. */
    CHECK(!ask(17, FI_MSG | FI_HMEM, FI_MR_HMEM));

    /* An endpoint needs the mode bit, and a domain that was opened for device memory. */
    open_node(&a);
    EQUAL(fi_endpoint(a.domain, info, &ep, NULL), -FI_ENODATA);
    b.info = info;
    open_node(&b);
    info->domain_attr->mr_mode = 0;
    EQUAL(fi_endpoint(b.domain, info, &ep, NULL), -FI_ENODATA);
    close_node(&b);
}

CASE(calls_into_cuda_cannot_be_forbidden) {
    enum { CUDA_API_PERMITTED = 10 };
    const bool yes = true, no = false;
    setenv("STAND_IN_FOR_CUDA", "", 1);
    a.info = ask(18, FI_HMEM, FI_MR_HMEM);
    open_node(&a);
    OK(fi_setopt(&a.ep->fid, FI_OPT_ENDPOINT, CUDA_API_PERMITTED, &yes, 1));
    EQUAL(fi_setopt(&a.ep->fid, FI_OPT_ENDPOINT, CUDA_API_PERMITTED, &no, 1), -FI_EOPNOTSUPP);
}

static int enroll(struct node *node, void *start, enum fi_hmem_iface iface, struct fid_mr **mr) {
    struct iovec iov = {start, LEN};
    struct fi_mr_attr attr = {.mr_iov = &iov, .iov_count = 1, .requested_key = KEY, .iface = iface};
    attr.access = node == &a ? FI_SEND | FI_RECV : FI_REMOTE_READ | FI_REMOTE_WRITE;
    return fi_mr_regattr(node->domain, &attr, 0, mr);
}

static void pass(struct node *from, void *out, void *out_desc, struct node *to, void *in,
                 void *in_desc, size_t len) {
    OK(fi_trecv(to->ep, in, len, in_desc, 0, 1, 0, CONTEXT(1)));
    OK(fi_tsend(from->ep, out, len, out_desc, 0, 1, CONTEXT(2)));
    EQUAL(expect(to->rx, 1, 0).len, len);
    expect(from->tx, 2, 0);
}

CASE(device_buffers_move_in_messages_reads_and_writes) {
    static char out[LEN], in[LEN];
    struct fid_mr *near_mr, *far_mr;
    setenv("STAND_IN_FOR_CUDA", "", 1);
    char *(*allocate)(size_t) = symbol("ucrux_fi_test_allocate");
    char *near = allocate(LEN), *far = allocate(LEN);
    a.info = ask(18, FI_HMEM, FI_MR_HMEM);
    b.info = ask(18, FI_HMEM, FI_MR_HMEM);
    open_pair(&a, &b);
    EQUAL(enroll(&a, in, FI_HMEM_CUDA, &near_mr), -FI_EINVAL);
    EQUAL(enroll(&a, near, FI_HMEM_ROCR, &near_mr), -FI_ENOSYS);
    OK(enroll(&a, near, FI_HMEM_CUDA, &near_mr));
    OK(enroll(&b, far, FI_HMEM_CUDA, &far_mr));
    void *near_desc = fi_mr_desc(near_mr), *far_desc = fi_mr_desc(far_mr);

    /* From the host to a device, to another device, and back. */
    for (size_t len = 5; len < LEN; len *= 340) {
        for (size_t i = 0; i < len; i++)
            out[i] = i % 251 + len;
        pass(&b, out, NULL, &a, near + 3, near_desc, len);
        pass(&a, near + 3, near_desc, &b, far, far_desc, len);
        pass(&b, far, far_desc, &a, in, NULL, len);
        OK(memcmp(in, out, len));

        out[0]++;
        OK(fi_write(a.ep, out, len, NULL, 0, 0, KEY, CONTEXT(3)));
        expect(a.tx, 3, 0);
        OK(fi_read(a.ep, near, len, near_desc, 0, 0, KEY, CONTEXT(4)));
        expect(a.tx, 4, 0);
        OK(fi_write(a.ep, near, len, near_desc, 0, 9, KEY, CONTEXT(5)));
        expect(a.tx, 5, 0);
        OK(fi_read(a.ep, in, len, NULL, 0, 9, KEY, CONTEXT(6)));
        expect(a.tx, 6, 0);
        OK(memcmp(in, out, len));
    }

    struct iovec pieces[] = {{"ab", 2}, {near, 4}};
    struct fi_msg msg = {pieces, (void *[]){NULL, near_desc}, 2, 0, CONTEXT(7), 0};
    OK(fi_sendmsg(a.ep, &msg, FI_INJECT));
    OK(fi_recv(b.ep, in, 6, NULL, 0, CONTEXT(8)));
    expect(b.rx, 8, 0);
    expect(a.tx, 7, 0);
    CHECK(!memcmp(in, "ab", 2) && !memcmp(in + 2, out, 4));

    /* Open MPI gives a descriptor where a list of them belongs. */
    msg = (struct fi_msg){&pieces[1], near_desc, 1, 0, CONTEXT(10), 0};
    OK(fi_recvmsg(a.ep, &msg, 0));
    OK(RETRIED(fi_inject(b.ep, "wxyz", 4, 0)));
    expect(a.rx, 10, 0);
    pass(&a, near, near_desc, &b, in, NULL, 4);
    OK(memcmp(in, "wxyz", 4));

    EQUAL(fi_send(a.ep, near + 1, LEN, near_desc, 0, NULL), -FI_EINVAL);
    EQUAL(fi_atomic(a.ep, near, 1, near_desc, 0, 0, KEY, FI_INT64, FI_SUM, NULL), -FI_EOPNOTSUPP);
    OK(fi_recv(a.ep, near, 1, near_desc, 0, CONTEXT(9)));
    EQUAL(fi_close(&near_mr->fid), -FI_EBUSY);
    OK(fi_cancel(&a.ep->fid, CONTEXT(9)));
    expect(a.rx, 9, FI_ECANCELED);
    OK(fi_close(&near_mr->fid));
    OK(fi_close(&far_mr->fid));
    close_node(&a);
    close_node(&b);
}
