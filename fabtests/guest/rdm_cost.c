// Operations between two RDM endpoints that one thread drives, for callgrind to count.
//
//   rdm_cost WORKLOAD PROVIDER ADDRESS BYTES ROUNDS [BYSTANDER]
//
// A round of the workload "pingpong" is a tagged round trip. One of "stream", "write" or "read" is WINDOW operations,
// whose completions are read in batches. Count within counted_send or counted_round. With BYSTANDER, an endpoint of
// that provider first exchanges a message with each of the two, and then stays connected and idle. "weft=LIST" is a
// bystander with only those transports.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <valgrind/callgrind.h>

#include "check.h"

enum { MOST_BYTES = 4096, WARM_UP = 300, WINDOW = 16 };

static enum { PINGPONG, STREAM, WRITE, READ, WORKLOADS } workload;
static const char *const workloads[WORKLOADS] = {"pingpong", "stream", "write", "read"};

// Under emulation and callgrind a round takes milliseconds, so the work that providers do at each tick of the coarse
// clock would be counted in every round. Once the links are up, that clock ticks every 1,000 rounds instead: about
// four times as often as for a round trip of a microsecond.
enum { ROUNDS_PER_TICK = 1000, TICK_NANOSECONDS = 4000000 };
static struct timespec coarse;

int clock_gettime(clockid_t clock, struct timespec *time)
{
    static int (*real)(clockid_t, struct timespec *);
    if (clock == CLOCK_MONOTONIC_COARSE && coarse.tv_sec) {
        *time = coarse;
        return 0;
    }
    if (!real)
        real = dlsym(RTLD_NEXT, "clock_gettime");
    return real(clock, time);
}

static void tick(void)
{
    clock_gettime(CLOCK_MONOTONIC_COARSE, &coarse);
    coarse.tv_nsec += TICK_NANOSECONDS;
    coarse.tv_sec += coarse.tv_nsec / 1000000000;
    coarse.tv_nsec %= 1000000000;
}

struct side {
    struct fid_ep *endpoint;
    struct fid_cq *queue;
    struct fid_av *addresses;
    void *descriptor;
    uint64_t key, base;
    struct fi_context2 context, window[WINDOW];
    _Alignas(64) char buffer[MOST_BYTES];
};

static void open_side(struct side *side, const char *provider, const char *address)
{
    struct fi_info *hints = fi_allocinfo(), *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_mr *region;
    uint64_t rma = workload >= WRITE ? FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE : 0;
    hints->caps = rma ? FI_TAGGED | FI_RMA : FI_TAGGED;
    hints->mode = FI_CONTEXT | FI_CONTEXT2;
    hints->ep_attr->type = FI_EP_RDM;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_VIRT_ADDR;
    hints->fabric_attr->prov_name = strdup(provider);
    CHECK(fi_getinfo(FI_VERSION(1, 17), address, NULL, FI_SOURCE, hints, &info));
    CHECK(fi_fabric(info->fabric_attr, &fabric, NULL));
    CHECK(fi_domain(fabric, info, &domain, NULL));
    CHECK(fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_TAGGED}, &side->queue, NULL));
    CHECK(fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &side->addresses, NULL));
    CHECK(fi_endpoint(domain, info, &side->endpoint, NULL));
    CHECK(fi_ep_bind(side->endpoint, &side->queue->fid, FI_SEND | FI_RECV));
    CHECK(fi_ep_bind(side->endpoint, &side->addresses->fid, 0));
    CHECK(fi_enable(side->endpoint));
    CHECK(fi_mr_reg(domain, side->buffer, MOST_BYTES, FI_SEND | FI_RECV | rma, 0, 0, 0, &region, NULL));
    side->descriptor = fi_mr_desc(region);
    side->key = fi_mr_key(region);
    side->base = info->domain_attr->mr_mode & FI_MR_VIRT_ADDR ? (uintptr_t)side->buffer : 0;
}

static fi_addr_t insert(struct side *side, struct side *peer)
{
    char name[128];
    size_t length = sizeof name;
    fi_addr_t index;
    CHECK(fi_getname(&peer->endpoint->fid, name, &length));
    CHECK(fi_av_insert(side->addresses, name, 1, &index, 0, NULL));
    return index;
}

__attribute__((noipa)) static long counted_send(struct side *side, size_t bytes, fi_addr_t to)
{
    return fi_tsend(side->endpoint, side->buffer, bytes, side->descriptor, to, 7, &side->context);
}

static int completed(struct side *side)
{
    struct fi_cq_tagged_entry entry;
    return CHECK(fi_cq_read(side->queue, &entry, 1)) == 1;
}

static void deliver(struct side *from, struct side *to, fi_addr_t index, size_t bytes)
{
    char mark = ++from->buffer[bytes - 1];
    CHECK(fi_trecv(to->endpoint, to->buffer, bytes, to->descriptor, FI_ADDR_UNSPEC, 7, 0, &to->context));
    while (CHECK(counted_send(from, bytes, index))) {
        completed(from);
        completed(to);
    }
    for (int ended = 0; ended < 2;)
        ended += completed(from) + completed(to);
    CHECK(to->buffer[bytes - 1] == mark ? 0 : -FI_EIO);
}

static long completions(struct side *side)
{
    struct fi_cq_tagged_entry entries[WINDOW];
    long count = CHECK(fi_cq_read(side->queue, entries, WINDOW));
    return count > 0 ? count : 0;
}

static long post(struct side *own, struct side *peer, fi_addr_t index, size_t bytes, void *context)
{
    if (workload == STREAM)
        return fi_tsend(own->endpoint, own->buffer, bytes, own->descriptor, index, 7, context);
    if (workload == WRITE)
        return fi_write(own->endpoint, own->buffer, bytes, own->descriptor, index, peer->base, peer->key, context);
    return fi_read(own->endpoint, own->buffer, bytes, own->descriptor, index, peer->base, peer->key, context);
}

static void run_window(struct side *own, struct side *peer, fi_addr_t index, size_t bytes)
{
    struct side *source = workload == READ ? peer : own, *target = workload == READ ? own : peer;
    char mark = ++source->buffer[bytes - 1];
    long outstanding = workload == STREAM ? 2 * WINDOW : WINDOW;
    for (int n = 0; workload == STREAM && n < WINDOW; n++)
        CHECK(fi_trecv(peer->endpoint, peer->buffer, bytes, peer->descriptor, FI_ADDR_UNSPEC, 7, 0, &peer->window[n]));
    for (int n = 0; n < WINDOW; n++)
        while (CHECK(post(own, peer, index, bytes, &own->window[n])))
            outstanding -= completions(peer) + completions(own);
    // A write may complete before it has landed.
    while (outstanding > 0 || target->buffer[bytes - 1] != mark) {
        outstanding -= completions(peer);
        outstanding -= completions(own);
    }
}

__attribute__((noipa)) static void counted_round(struct side *sides, const fi_addr_t *peers, size_t bytes)
{
    if (workload != PINGPONG)
        return run_window(&sides[0], &sides[1], peers[0], bytes);
    deliver(&sides[0], &sides[1], peers[0], bytes);
    deliver(&sides[1], &sides[0], peers[1], bytes);
}

int main(int count, char **arguments)
{
    static struct side sides[3];
    size_t bytes = count < 6 ? 0 : strtoul(arguments[4], NULL, 10);
    while (bytes && workload < WORKLOADS && strcmp(arguments[1], workloads[workload]))
        workload++;
    if (bytes < 1 || bytes > MOST_BYTES || workload == WORKLOADS) {
        fprintf(stderr, "usage: rdm_cost pingpong|stream|write|read PROVIDER ADDRESS BYTES ROUNDS [BYSTANDER], "
                        "with 1 to %d bytes\n", MOST_BYTES);
        return 2;
    }
    open_side(&sides[0], arguments[2], arguments[3]);
    open_side(&sides[1], arguments[2], arguments[3]);
    fi_addr_t peers[] = {insert(&sides[0], &sides[1]), insert(&sides[1], &sides[0])};
    if (count > 6) {
        char *transports = strchr(arguments[6], '=');
        if (transports) {
            *transports++ = 0;
            setenv("FI_WEFT_TRANSPORTS", transports, 1);
        }
        open_side(&sides[2], arguments[6], arguments[3]);
        for (int side = 0; side < 2; side++)
            deliver(&sides[side], &sides[2], insert(&sides[side], &sides[2]), bytes);
    }
    counted_round(sides, peers, bytes);
    tick();
    for (int round = -WARM_UP, rounds = atoi(arguments[5]); round < rounds; round++) {
        if (round == 0)
            CALLGRIND_ZERO_STATS;
        if (round % ROUNDS_PER_TICK == 0)
            tick();
        counted_round(sides, peers, bytes);
    }
    return 0;
}
