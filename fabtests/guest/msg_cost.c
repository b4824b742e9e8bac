// Messages of 1 KiB between two connected endpoints of one process, for callgrind to count within counted_send.
//
//   msg_cost PROVIDER ADDRESS ROUNDS
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <string.h>
#include <valgrind/callgrind.h>

#include "check.h"

enum { BYTES = 1024, WARM_UP = 100 };

static struct fid_domain *domain;
static struct fid_eq *events;
static struct fid_cq *queue;
static char buffers[2][BYTES];

static struct fid_ep *open_endpoint(struct fi_info *info)
{
    struct fid_ep *endpoint;
    CHECK(fi_endpoint(domain, info, &endpoint, NULL));
    CHECK(fi_ep_bind(endpoint, &events->fid, 0));
    CHECK(fi_ep_bind(endpoint, &queue->fid, FI_SEND | FI_RECV));
    CHECK(fi_enable(endpoint));
    return endpoint;
}

static struct fi_info *expect(uint32_t kind)
{
    struct fi_eq_cm_entry entry;
    uint32_t event = 0;
    CHECK(fi_eq_sread(events, &event, &entry, sizeof entry, 60000, 0));
    CHECK(event == kind ? 0 : -FI_EIO);
    return entry.info;
}

__attribute__((noipa)) static long counted_send(struct fid_ep *endpoint, void *descriptor)
{
    return fi_send(endpoint, buffers[0], BYTES, descriptor, 0, buffers[0]);
}

int main(int count, char **arguments)
{
    struct fi_info *hints = fi_allocinfo(), *info;
    struct fid_fabric *fabric;
    struct fid_pep *listener;
    struct fid_mr *region;
    struct fi_cq_entry entry;
    char name[128];
    CHECK(count == 4 ? 0 : -FI_EINVAL);
    hints->caps = FI_MSG;
    hints->ep_attr->type = FI_EP_MSG;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_VIRT_ADDR;
    hints->fabric_attr->prov_name = strdup(arguments[1]);
    CHECK(fi_getinfo(FI_VERSION(1, 17), arguments[2], NULL, FI_SOURCE, hints, &info));
    CHECK(fi_fabric(info->fabric_attr, &fabric, NULL));
    CHECK(fi_eq_open(fabric, &(struct fi_eq_attr){.wait_obj = FI_WAIT_UNSPEC}, &events, NULL));
    CHECK(fi_domain(fabric, info, &domain, NULL));
    CHECK(fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_CONTEXT}, &queue, NULL));
    CHECK(fi_mr_reg(domain, buffers, sizeof buffers, FI_SEND | FI_RECV, 0, 0, 0, &region, NULL));
    CHECK(fi_passive_ep(fabric, info, &listener, NULL));
    CHECK(fi_pep_bind(listener, &events->fid, 0));
    CHECK(fi_listen(listener));
    CHECK(fi_getname(&listener->fid, name, &(size_t){sizeof name}));

    // Upstream resolves the destination when the endpoint opens.
    info->dest_addr = name;
    info->dest_addrlen = info->src_addrlen;
    struct fid_ep *sender = open_endpoint(info);
    CHECK(fi_connect(sender, name, NULL, 0));
    struct fid_ep *receiver = open_endpoint(expect(FI_CONNREQ));
    CHECK(fi_accept(receiver, NULL, 0));
    expect(FI_CONNECTED);
    expect(FI_CONNECTED);

    for (int round = -WARM_UP, rounds = atoi(arguments[3]); round < rounds; round++) {
        if (round == 0)
            CALLGRIND_ZERO_STATS;
        char mark = ++buffers[0][BYTES - 1];
        CHECK(fi_recv(receiver, buffers[1], BYTES, fi_mr_desc(region), 0, buffers[1]));
        CHECK(counted_send(sender, fi_mr_desc(region)) ? -FI_EIO : 0);
        for (int ended = 0; ended < 2;)
            ended += CHECK(fi_cq_read(queue, &entry, 1)) == 1;
        CHECK(buffers[1][BYTES - 1] == mark ? 0 : -FI_EIO);
    }
    return 0;
}
