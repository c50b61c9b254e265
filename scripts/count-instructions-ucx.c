/* UCX's half of count-instructions. Its twin is bench/examples/dc_instructions.rs. */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <uct/api/uct.h>

#define MARKED __attribute__((noipa))
#define REQUIRE(condition) \
    ((condition) ? (void)0 : (fputs("failed: " #condition "\n", stderr), exit(1)))

enum { ID = 0, WARM_UP = 64 };

static uint64_t received;

MARKED int counted_post(uct_ep_h endpoint, uint64_t header)
{
    return uct_ep_am_short(endpoint, ID, header, "", 0) == UCS_OK;
}

MARKED unsigned counted_reap(uct_worker_h worker)
{
    return uct_worker_progress(worker);
}

MARKED void start_counting(void)
{
}

static void settle(uct_worker_h receiver)
{
    while (uct_worker_progress(receiver) > 0) {
    }
    usleep(500);
}

static ucs_status_t count_message(void *arg, void *data, size_t length, unsigned flags)
{
    received++;
    return UCS_OK;
}

static uct_md_h open_md(void)
{
    uct_component_h *components;
    unsigned count;
    uct_md_config_t *config;
    uct_md_h md = NULL;

    REQUIRE(uct_query_components(&components, &count) == UCS_OK);
    for (unsigned index = 0; index < count; index++) {
        uct_component_attr_t attr = {.field_mask = UCT_COMPONENT_ATTR_FIELD_NAME};
        REQUIRE(uct_component_query(components[index], &attr) == UCS_OK);
        if (strcmp(attr.name, "ib") == 0) {
            REQUIRE(uct_md_config_read(components[index], NULL, NULL, &config) == UCS_OK);
            REQUIRE(uct_md_open(components[index], "softnic0", config, &md) == UCS_OK);
        }
    }
    REQUIRE(md != NULL);
    return md;
}

static uct_iface_h open_iface(uct_md_h md, uct_worker_h *worker)
{
    uct_iface_params_t params = {
        .field_mask = UCT_IFACE_PARAM_FIELD_OPEN_MODE | UCT_IFACE_PARAM_FIELD_DEVICE,
        .open_mode = UCT_IFACE_OPEN_MODE_DEVICE,
        .mode.device = {.tl_name = "dc_mlx5", .dev_name = "softnic0:1"},
    };
    ucs_async_context_t *async;
    uct_iface_config_t *config;
    uct_iface_h iface;

    REQUIRE(ucs_async_context_create(UCS_ASYNC_MODE_THREAD_SPINLOCK, &async) == UCS_OK);
    REQUIRE(uct_worker_create(async, UCS_THREAD_MODE_SINGLE, worker) == UCS_OK);
    REQUIRE(uct_md_iface_config_read(md, "dc_mlx5", NULL, NULL, &config) == UCS_OK);
    REQUIRE(uct_iface_open(md, *worker, &params, config, &iface) == UCS_OK);
    uct_iface_progress_enable(iface, UCT_PROGRESS_SEND | UCT_PROGRESS_RECV);
    return iface;
}

static uct_ep_h connect_to(uct_iface_h source, uct_iface_h target)
{
    uint64_t device[32], iface[32];
    uct_ep_params_t params = {
        .field_mask = UCT_EP_PARAM_FIELD_IFACE | UCT_EP_PARAM_FIELD_DEV_ADDR |
                      UCT_EP_PARAM_FIELD_IFACE_ADDR,
        .iface = source,
        .dev_addr = (void *)device,
        .iface_addr = (void *)iface,
    };
    uct_ep_h endpoint;

    REQUIRE(uct_iface_get_device_address(target, (void *)device) == UCS_OK);
    REQUIRE(uct_iface_get_address(target, (void *)iface) == UCS_OK);
    REQUIRE(uct_ep_create(&params, &endpoint) == UCS_OK);
    return endpoint;
}

int main(int argc, char **argv)
{
    REQUIRE(argc == 3);
    uint64_t messages = atoi(argv[1]), burst = atoi(argv[2]), sent = 0;
    uct_md_h md = open_md();
    uct_worker_h sender, receiver;
    uct_iface_h source = open_iface(md, &sender), target = open_iface(md, &receiver);
    REQUIRE(uct_iface_set_am_handler(target, ID, count_message, NULL, 0) == UCS_OK);
    uct_ep_h endpoint = connect_to(source, target);

    while (sent < WARM_UP + messages) {
        if (sent == WARM_UP) {
            start_counting();
        }
        for (uint64_t index = 0; index < burst; index++) {
            REQUIRE(counted_post(endpoint, sent++));
        }
        while (received < sent) {
            settle(receiver);
        }
        for (;;) {
            unsigned events = counted_reap(sender);
            if (uct_iface_flush(source, 0, NULL) == UCS_OK) {
                break;
            } else if (events == 0) {
                settle(receiver);
            }
        }
    }
    _exit(0);
}
