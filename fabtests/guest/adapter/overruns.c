// Tests of the shim, with no provider. Each fills a queue, says so, and adds one more, which has to abort.
#include "cases.h"

enum { DEPTH = 4, ROOMY = 64 };
static struct ibv_pd *domain;
static struct ibv_cq *completions;
static struct ibv_qp *pair;

#define MADE(call) ({ typeof(call) made = call; need(made ? 0 : -errno, #call); made; })

// A queue pair that is connected to itself.
static void open_loop(unsigned sends, int entries)
{
    struct ibv_device **devices = MADE(ibv_get_device_list(NULL));
    struct ibv_context *context = MADE(ibv_open_device(devices[0]));
    domain = MADE(ibv_alloc_pd(context));
    completions = MADE(ibv_create_cq(context, entries, NULL, NULL, 0));
    struct ibv_qp_init_attr wanted = {
        .send_cq = completions, .recv_cq = completions, .cap = {sends, DEPTH, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    pair = MADE(ibv_create_qp(domain, &wanted));
    struct ibv_qp_attr state = {.qp_access_flags = IBV_ACCESS_REMOTE_WRITE, .port_num = 1, .path_mtu = IBV_MTU_1024,
                                .dest_qp_num = pair->qp_num, .timeout = 18, .retry_cnt = 7,
                                .ah_attr = {.is_global = 1, .port_num = 1, .grh.hop_limit = 1}};
    struct ibv_global_route *route = &state.ah_attr.grh;
    // The GID of an IPv4 address starts with zeros.
    while (NEED(-!!ibv_query_gid(context, 1, route->sgid_index, &route->dgid)), route->dgid.raw[0])
        route->sgid_index++;
    state.qp_state = IBV_QPS_INIT;
    NEED(-ibv_modify_qp(pair, &state, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    state.qp_state = IBV_QPS_RTR;
    NEED(-ibv_modify_qp(pair, &state, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                          IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    state.qp_state = IBV_QPS_RTS;
    NEED(-ibv_modify_qp(pair, &state, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                                          IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
}

// Writes of no bytes. It leaves rxe the time to finish them.
static void write_nothing(int count, unsigned flags)
{
    struct ibv_send_wr work = {.wr_id = 7, .opcode = IBV_WR_RDMA_WRITE, .send_flags = flags}, *refused;
    while (count--)
        NEED(-ibv_post_send(pair, &work, &refused));
    usleep(100000);
}

static void take(int count)
{
    struct ibv_wc entry;
    for (double deadline = now() + 20; count; need(now() < deadline ? 0 : -FI_ETIMEDOUT, "a completion"))
        if (ibv_poll_cq(completions, 1, &entry) == 1)
            count--, need(entry.status || entry.wr_id != 7 ? -FI_EIO : 0, "a good completion");
}

// A signalled completion frees the slots before it, once it has been polled.
bool overrun_sends(void)
{
    open_loop(DEPTH, ROOMY);
    write_nothing(DEPTH - 1, 0), write_nothing(1, IBV_SEND_SIGNALED);
    take(1);
    write_nothing(DEPTH - 1, 0), write_nothing(1, IBV_SEND_SIGNALED);
    puts("full");
    write_nothing(1, 0);
    return false;
}

bool overrun_completions(void)
{
    open_loop(ROOMY, DEPTH);
    write_nothing(DEPTH, IBV_SEND_SIGNALED);
    take(DEPTH);
    puts("full");
    write_nothing(DEPTH + 1, IBV_SEND_SIGNALED);
    // A slow guest may not have finished them all yet.
    sleep(1), take(1);
    return false;
}

static bool overrun_receives_of(struct ibv_srq *shared)
{
    struct ibv_recv_wr work = {0}, *refused;
    for (int count = 0; count <= DEPTH; count++) {
        if (count == DEPTH)
            puts("full");
        NEED(shared ? -ibv_post_srq_recv(shared, &work, &refused) : -ibv_post_recv(pair, &work, &refused));
    }
    return false;
}

bool overrun_receives(void)
{
    open_loop(DEPTH, ROOMY);
    return overrun_receives_of(NULL);
}

bool overrun_shared_receives(void)
{
    open_loop(DEPTH, ROOMY);
    struct ibv_srq_init_attr wanted = {.attr = {.max_wr = DEPTH, .max_sge = 1}};
    return overrun_receives_of(MADE(ibv_create_srq(domain, &wanted)));
}
