#include "sides.h"
#include <rdma/fi_atomic.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <sched.h>
#include <sys/mman.h>
#include <time.h>

const char *const kinds[] = {"send", "write", "read", "atomic"};
const char *provider, *address;
bool without_descriptors, application_keys;
struct side sides[96], *first, *second;
fi_addr_t to_second, to_first;

double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC_RAW, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

long need(long status, const char *what)
{
    if (status < 0) {
        fprintf(stderr, "cannot run: %s: %s\n", what, fi_strerror(-status));
        exit(2);
    }
    return status;
}

int look_up(enum fi_ep_type type, uint64_t caps, struct fi_info **info)
{
    struct fi_info *hints = fi_allocinfo();
    hints->caps = caps;
    hints->mode = FI_CONTEXT | FI_CONTEXT2 | FI_RX_CQ_DATA * (type == FI_EP_MSG);
    hints->ep_attr->type = type;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->data_progress = type == FI_EP_RDM ? FI_PROGRESS_MANUAL : FI_PROGRESS_UNSPEC;
    hints->domain_attr->mr_mode = FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_VIRT_ADDR | FI_MR_LOCAL * !without_descriptors;
    if (application_keys)
        hints->domain_attr->mr_mode = 0;
    hints->fabric_attr->prov_name = strdup(provider);
    if (type == FI_EP_MSG)
        *strchrnul(hints->fabric_attr->prov_name, ';') = 0;
    return fi_getinfo(FI_VERSION(1, 17), address, NULL, FI_SOURCE, hints, info);
}

struct side *open_side(uint64_t caps, size_t bytes)
{
    static struct fi_info *info;
    static struct fid_fabric *fabric;
    static const char *known;
    static int opened;
    struct side *side = &sides[opened++];
    struct fid_mr *region;
    shim_counts = &side->counts;
    if (known != provider) {
        known = provider;
        NEED(look_up(FI_EP_RDM, FI_TAGGED | caps, &info));
        NEED(fi_fabric(info->fabric_attr, &fabric, NULL));
    }
    NEED(fi_domain(fabric, info, &side->domain, NULL));
    NEED(fi_cq_open(side->domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_TAGGED}, &side->queue, NULL));
    NEED(fi_av_open(side->domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &side->addresses, NULL));
    NEED(fi_endpoint(side->domain, info, &side->endpoint, NULL));
    NEED(fi_ep_bind(side->endpoint, &side->queue->fid, FI_SEND | FI_RECV));
    NEED(fi_ep_bind(side->endpoint, &side->addresses->fid, 0));
    NEED(fi_enable(side->endpoint));
    side->buffer = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (!without_descriptors) {
        uint64_t access = FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
        NEED(fi_mr_reg(side->domain, side->buffer, bytes, access, 0, 1, 0, &region, NULL));
        side->descriptor = fi_mr_desc(region);
        side->key = fi_mr_key(region);
        side->base = info->domain_attr->mr_mode & FI_MR_VIRT_ADDR ? (uintptr_t)side->buffer : 0;
    }
    return side;
}

fi_addr_t insert(struct side *side, struct side *peer)
{
    char name[128];
    size_t length = sizeof name;
    fi_addr_t index;
    NEED(fi_getname(&peer->endpoint->fid, name, &length));
    NEED(fi_av_insert(side->addresses, name, 1, &index, 0, NULL));
    return index;
}

bool poll_once(struct side *side)
{
    struct fi_cq_tagged_entry entry;
    struct fi_cq_err_entry failure = {0};
    shim_counts = &side->counts;
    long status = fi_cq_read(side->queue, &entry, 1);
    if (status == -FI_EAVAIL && fi_cq_readerr(side->queue, &failure, 0) == 1)
        side->failed++, side->error = failure.err;
    side->completed += status == 1;
    return status != -FI_EAGAIN;
}

void progress(struct side *side)
{
    if (!poll_once(side))
        sched_yield();
}

static void *context(void)
{
    static struct fi_context2 contexts[4096];
    static unsigned next;
    return &contexts[next++ % 4096];
}

long post(enum kind kind, struct side *from, struct side *to, fi_addr_t index, size_t bytes)
{
    void *buffer = from->buffer, *descriptor = from->descriptor;
    shim_counts = &from->counts;
    switch (kind) {
    case SEND: return fi_tsend(from->endpoint, buffer, bytes, descriptor, index, 7, context());
    case WRITE: return fi_write(from->endpoint, buffer, bytes, descriptor, index, to->base, to->key, context());
    case READ: return fi_read(from->endpoint, buffer, bytes, descriptor, index, to->base, to->key, context());
    default:
        return fi_fetch_atomic(from->endpoint, buffer, 1, descriptor, from->buffer + 8, descriptor, index, to->base,
                               to->key, FI_UINT64, FI_SUM, context());
    }
}

void expect(struct side *side, size_t bytes)
{
    shim_counts = &side->counts;
    NEED(fi_trecv(side->endpoint, side->buffer, bytes, side->descriptor, FI_ADDR_UNSPEC, 7, 0, context()));
}

int transfer(enum kind kind, struct side *from, struct side *to, fi_addr_t index, size_t bytes, bool passive, double seconds)
{
    static char mark;
    struct side *source = kind == READ ? to : from, *sink = kind == READ ? from : to;
    long sent = from->completed + 1, received = to->completed + (kind == SEND), failed = from->failed, status = -FI_EAGAIN;
    if (kind != ATOMIC)
        source->buffer[bytes - 1] = ++mark, sink->buffer[bytes - 1] = ~mark;
    if (kind == SEND)
        expect(to, bytes);
    for (double deadline = now() + seconds; now() < deadline;) {
        if (status == -FI_EAGAIN && (status = post(kind, from, to, index, bytes)) && status != -FI_EAGAIN)
            return -status;
        progress(from);
        if (!passive)
            progress(to);
        if (from->failed > failed)
            return from->error;
        if (from->completed >= sent && to->completed >= received && (kind == ATOMIC || sink->buffer[bytes - 1] == mark))
            return 0;
    }
    return status == -FI_EAGAIN ? FI_EAGAIN : NEVER;
}

const char *outcome(int error)
{
    return !error ? "completed" : error == NEVER ? "NOT completed" : error == FI_EAGAIN ? "-FI_EAGAIN for ever" : fi_strerror(error);
}

void open_pair(uint64_t caps)
{
    first = open_side(caps, MIB), second = open_side(caps, MIB);
    to_second = insert(first, second), to_first = insert(second, first);
}

void warm_up(enum kind kind, size_t bytes)
{
    NEED(-transfer(SEND, first, second, to_second, 8, 0, 60));
    NEED(-transfer(kind, first, second, to_second, bytes, 0, 60));
}

void settle(void)
{
    for (int round = 0; round < 20; round++)
        progress(first), progress(second);
}
