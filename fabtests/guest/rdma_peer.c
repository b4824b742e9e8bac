/* A peer that knows only librdmacm, for the rdma_cm scenarios.
 *
 *     rdma_peer synchronous|event-driven|external client|server ADDRESS PORT
 *     rdma_peer event-driven liar ADDRESS PORT DATA FRAME
 *
 * A server prints its port once it listens. Each side sends an offer, which names its region and has checked bytes,
 * writes into the other's region, says so, and checks what was written into its own. The client disconnects.
 *
 * A liar connects with DATA, sends FRAME, and waits to be disconnected. Both are in hex. It exits with 2 if rejected. */

#include <arpa/inet.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) ((condition) ? (void)0 : (perror("rdma_peer: " #condition), exit(1)))

enum { SIZE = 20000, OUR_OFFER = 1, THEIR_OFFER, OUR_WRITE, THEIR_WRITE };

struct offer {
    uint64_t address, key;
    uint8_t bytes[SIZE];
};

static struct {
    struct offer ours, theirs;
    uint8_t source[SIZE], target[SIZE], done[8];
} memory;

/* libfabric's verbs endpoints put the length first, since the fabric pads private data. */
static const char OUR_DATA[] = "\5plain", THEIR_DATA[] = "\4weft";

static struct rdma_event_channel *channel;
static bool external;
static struct ibv_qp *queue_pair;
static struct ibv_mr *region;

static uint8_t pattern(int seed, int index) { return (uint8_t)(seed + index % 251); }

static void fill(uint8_t *bytes, int seed) {
    for (int index = 0; index < SIZE; index++) bytes[index] = pattern(seed, index);
}

static void verify(const uint8_t *bytes, int seed) {
    for (int index = 0; index < SIZE; index++) CHECK(bytes[index] == pattern(seed, index));
}

/* A synchronous id has no channel of ours: the call before has left its event in the id. */
static struct rdma_cm_id *expect(struct rdma_cm_id *id, enum rdma_cm_event_type type, bool with_data) {
    struct rdma_cm_event *event = id->event;
    if (channel) CHECK(!rdma_get_cm_event(channel, &event));
    CHECK(event->event == type);
    if (with_data) {
        CHECK(event->param.conn.private_data_len >= strlen(THEIR_DATA));
        CHECK(!memcmp(event->param.conn.private_data, THEIR_DATA, strlen(THEIR_DATA)));
    }
    id = event->id;
    if (channel) rdma_ack_cm_event(event);
    return id;
}

static void advance(struct rdma_cm_id *id, enum ibv_qp_state last) {
    for (enum ibv_qp_state state = IBV_QPS_INIT; external && state <= last; state++) {
        struct ibv_qp_attr attributes = {.qp_state = state};
        int mask;
        CHECK(!rdma_init_qp_attr(id, &attributes, &mask));
        CHECK(!ibv_modify_qp(queue_pair, &attributes, mask));
    }
}

static void post_receive(void *buffer, uint32_t length) {
    struct ibv_sge element = {(uintptr_t)buffer, length, region->lkey};
    struct ibv_recv_wr request = {.sg_list = &element, .num_sge = 1}, *refused;
    CHECK(!ibv_post_recv(queue_pair, &request, &refused));
}

static uint32_t complete(struct ibv_cq *queue) {
    struct ibv_wc completion;
    int count;
    while (!(count = ibv_poll_cq(queue, 1, &completion))) {}
    CHECK(count == 1 && completion.status == IBV_WC_SUCCESS);
    return completion.byte_len;
}

static void transmit(enum ibv_wr_opcode opcode, void *buffer, uint32_t length) {
    struct ibv_sge element = {(uintptr_t)buffer, length, region->lkey};
    struct ibv_send_wr request = {.sg_list = &element, .num_sge = 1, .opcode = opcode}, *refused;
    request.wr.rdma.remote_addr = memory.theirs.address;
    request.wr.rdma.rkey = (uint32_t)memory.theirs.key;
    CHECK(!ibv_post_send(queue_pair, &request, &refused));
    complete(queue_pair->send_cq);
}

static struct rdma_conn_param prepare(struct rdma_cm_id *id) {
    struct ibv_pd *domain = ibv_alloc_pd(id->verbs);
    struct ibv_qp_init_attr attributes = {
        .send_cq = ibv_create_cq(id->verbs, 4, NULL, NULL, 0),
        .recv_cq = ibv_create_cq(id->verbs, 4, NULL, NULL, 0),
        .cap = {.max_send_wr = 4, .max_recv_wr = 4, .max_send_sge = 1, .max_recv_sge = 1},
        .qp_type = IBV_QPT_RC,
        .sq_sig_all = 1,
    };
    CHECK(domain && attributes.send_cq && attributes.recv_cq);
    if (!external) CHECK(!rdma_create_qp(id, domain, &attributes));
    CHECK(queue_pair = external ? ibv_create_qp(domain, &attributes) : id->qp);
    advance(id, IBV_QPS_INIT);
    int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
    CHECK(region = ibv_reg_mr(domain, &memory, sizeof memory, access));
    post_receive(&memory.theirs, sizeof memory.theirs);
    post_receive(memory.done, sizeof memory.done);
    return (struct rdma_conn_param){
        .private_data = OUR_DATA,
        .private_data_len = (uint8_t)strlen(OUR_DATA),
        .responder_resources = 1,
        .initiator_depth = 1,
        .retry_count = 6,
        .rnr_retry_count = 7,
        .qp_num = queue_pair->qp_num,
    };
}

static void resolve(struct rdma_cm_id *id, struct sockaddr *address) {
    CHECK(!rdma_resolve_addr(id, NULL, address, 5000));
    expect(id, RDMA_CM_EVENT_ADDR_RESOLVED, false);
    CHECK(!rdma_resolve_route(id, 5000));
    expect(id, RDMA_CM_EVENT_ROUTE_RESOLVED, false);
}

static uint8_t unhex(const char *text, uint8_t *bytes) {
    uint8_t count = 0;
    while (count < UINT8_MAX && sscanf(text + 2 * count, "%2hhx", &bytes[count]) == 1) count++;
    return count;
}

static int lie(struct rdma_cm_id *id, struct sockaddr *address, const char *data, const char *frame) {
    resolve(id, address);
    struct rdma_conn_param parameters = prepare(id);
    parameters.private_data = memory.target;
    parameters.private_data_len = unhex(data, memory.target);
    struct rdma_cm_event *event;
    CHECK(!rdma_connect(id, &parameters) && !rdma_get_cm_event(channel, &event));
    if (event->event == RDMA_CM_EVENT_REJECTED) return 2;
    CHECK(event->event == RDMA_CM_EVENT_ESTABLISHED && !rdma_ack_cm_event(event));
    transmit(IBV_WR_SEND, memory.source, unhex(frame, memory.source));
    expect(id, RDMA_CM_EVENT_DISCONNECTED, false);
    return 0;
}

static void connect_to(struct rdma_cm_id *id, struct sockaddr *address) {
    resolve(id, address);
    struct rdma_conn_param parameters = prepare(id);
    CHECK(!rdma_connect(id, &parameters));
    /* iWARP has no response step. */
    bool responds = external && id->verbs->device->transport_type != IBV_TRANSPORT_IWARP;
    expect(id, responds ? RDMA_CM_EVENT_CONNECT_RESPONSE : RDMA_CM_EVENT_ESTABLISHED, true);
    if (responds) {
        advance(id, IBV_QPS_RTS);
        CHECK(!rdma_establish(id));
    }
}

static struct rdma_cm_id *accept_at(struct rdma_cm_id *id, struct sockaddr *address) {
    CHECK(!rdma_bind_addr(id, address) && !rdma_listen(id, 1));
    printf("%d\n", ntohs(rdma_get_src_port(id)));
    fflush(stdout);
    if (!channel) CHECK(!rdma_get_request(id, &id));
    id = expect(id, RDMA_CM_EVENT_CONNECT_REQUEST, true);
    struct rdma_conn_param parameters = prepare(id);
    advance(id, IBV_QPS_RTS);
    CHECK(!rdma_accept(id, &parameters));
    return expect(id, RDMA_CM_EVENT_ESTABLISHED, false);
}

int main(int count, char **words) {
    CHECK(count >= 5 && count == (strcmp(words[2], "liar") ? 5 : 7));
    bool client = !strcmp(words[2], "client");
    external = !strcmp(words[1], "external");
    if (strcmp(words[1], "synchronous")) CHECK(channel = rdma_create_event_channel());
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons((uint16_t)atoi(words[4]))};
    CHECK(inet_pton(AF_INET, words[3], &address.sin_addr) == 1);

    struct rdma_cm_id *id;
    CHECK(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
    if (count == 7) return lie(id, (struct sockaddr *)&address, words[5], words[6]);
    if (client) connect_to(id, (struct sockaddr *)&address);
    else id = accept_at(id, (struct sockaddr *)&address);

    memory.ours.address = (uintptr_t)memory.target;
    memory.ours.key = region->rkey;
    fill(memory.ours.bytes, OUR_OFFER);
    fill(memory.source, OUR_WRITE);
    /* On iWARP the client has to speak first. */
    if (client) transmit(IBV_WR_SEND, &memory.ours, sizeof memory.ours);
    CHECK(complete(queue_pair->recv_cq) == sizeof memory.theirs);
    if (!client) transmit(IBV_WR_SEND, &memory.ours, sizeof memory.ours);
    verify(memory.theirs.bytes, THEIR_OFFER);

    transmit(IBV_WR_RDMA_WRITE, memory.source, SIZE);
    if (!client) CHECK(complete(queue_pair->recv_cq) == 1);
    transmit(IBV_WR_SEND, memory.source, 1);
    if (client) CHECK(complete(queue_pair->recv_cq) == 1);
    verify(memory.target, THEIR_WRITE);

    if (client) CHECK(!rdma_disconnect(id));
    else if (channel) expect(id, RDMA_CM_EVENT_DISCONNECTED, false);
    return 0;
}
