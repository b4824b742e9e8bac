// Latency and bandwidth between two hosts, on weft_verbs beside verbs;ofi_rxm. `scripts/bench` builds and runs it.
//
// One process on each host opens both providers, and both go through the same fixed list. A TCP connection carries the
// endpoints' names and keeps the two in step; its addresses choose the ports.
#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <time.h>
#include <unistd.h>

enum { LARGEST = 1 << 20, WINDOW = 32, ROUNDS = 9, PROVIDERS = 2, PATIENCE = 60 };
enum operation { SEND, WRITE, READ };
enum tag { DATA, ACKNOWLEDGEMENT };

// All that one host learns of the other's endpoint.
struct card {
    char name[128];
    uint64_t key, base;
};

struct buffers {
    uint64_t source[LARGEST / 8], sink[LARGEST / 8], acknowledgement;
};

static struct entrant {
    const char *provider;
    struct fid_ep *endpoint;
    struct fid_cq *queue;
    struct buffers *buffers;
    void *descriptor;
    fi_addr_t peer;
    struct card card;
    long outstanding;
} entrants[PROVIDERS] = {{.provider = "weft_verbs"}, {.provider = "verbs;ofi_rxm"}}, *current = entrants;

static bool is_client, quick;
static int control;

static void fail(const char *what, const char *why)
{
    fprintf(stderr, "error: %s: %s\n", what, why);
    _exit(1);
}

#define CHECK(call) check(call, #call)
static void check(long status, const char *call)
{
    if (status < 0) {
        fprintf(stderr, "on %s:\n", current->provider);
        fail(call, status == -FI_ENOMEM ? "no memory; see ulimit -l" : fi_strerror(-status));
    }
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

// The client tries for a minute, so either may start first.
static void connect_hosts(const char *host, const char *port)
{
    struct addrinfo wanted = {.ai_flags = is_client ? 0 : AI_PASSIVE, .ai_socktype = SOCK_STREAM}, *found;
    int on = 1, status = getaddrinfo(host, port, &wanted, &found);
    if (status)
        fail(host ?: port, gai_strerror(status));
    for (double deadline = now() + PATIENCE;; close(control), usleep(200000)) {
        control = socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
        if (!is_client || !connect(control, found->ai_addr, found->ai_addrlen))
            break;
        if (errno != ECONNREFUSED || now() > deadline)
            fail(host, strerror(errno));
    }
    if (!is_client) {
        int listener = control;
        setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
        if (bind(listener, found->ai_addr, found->ai_addrlen) || listen(listener, 1))
            fail("listening", strerror(errno));
        fprintf(stderr, "waiting for a client on port %s\n", port);
        if ((control = accept(listener, NULL, NULL)) < 0)
            fail("accepting", strerror(errno));
        close(listener);
    }
    setsockopt(control, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    setsockopt(control, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){.tv_sec = PATIENCE}, sizeof(struct timeval));
}

static void lose_peer(void)
{
    fail("the other host", "it has stopped; see its output");
}

// Replaces the bytes with the other host's.
static void swap(void *bytes, ssize_t length)
{
    if (send(control, bytes, length, MSG_NOSIGNAL) != length || recv(control, bytes, length, MSG_WAITALL) != length)
        lose_peer();
}

static void open_entrant(void)
{
    struct sockaddr_storage local;
    socklen_t local_length = sizeof local;
    char host[NI_MAXHOST];
    if (getsockname(control, (struct sockaddr *)&local, &local_length) ||
        getnameinfo((struct sockaddr *)&local, local_length, host, sizeof host, NULL, 0, NI_NUMERICHOST))
        fail("this host's address", strerror(errno));

    struct fi_info *hints = fi_allocinfo(), *info;
    hints->caps = FI_TAGGED | FI_RMA;
    hints->ep_attr->type = FI_EP_RDM;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_VIRT_ADDR;
    hints->fabric_attr->prov_name = strdup(current->provider);
    if (fi_getinfo(FI_VERSION(1, 17), host, NULL, FI_SOURCE, hints, &info)) {
        fprintf(stderr, "on %s:\n", current->provider);
        fail(host, "no RDMA port has this address; give the client the address of the server's adapter");
    }
    if (is_client)
        printf("%s on %s, at %s\n", current->provider, info->domain_attr->name, host);

    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *addresses;
    struct fid_mr *region;
    CHECK(fi_fabric(info->fabric_attr, &fabric, NULL));
    CHECK(fi_domain(fabric, info, &domain, NULL));
    CHECK(fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_CONTEXT}, &current->queue, NULL));
    CHECK(fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &addresses, NULL));
    CHECK(fi_endpoint(domain, info, &current->endpoint, NULL));
    CHECK(fi_ep_bind(current->endpoint, &current->queue->fid, FI_SEND | FI_RECV));
    CHECK(fi_ep_bind(current->endpoint, &addresses->fid, 0));
    CHECK(fi_enable(current->endpoint));
    CHECK(-posix_memalign((void **)&current->buffers, 4096, sizeof *current->buffers));
    uint64_t access = FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
    CHECK(fi_mr_reg(domain, current->buffers, sizeof *current->buffers, access, 0, 1, 0, &region, NULL));
    current->descriptor = fi_mr_desc(region);

    struct card *card = &current->card;
    card->key = fi_mr_key(region);
    card->base = info->domain_attr->mr_mode & FI_MR_VIRT_ADDR ? (uintptr_t)current->buffers : 0;
    CHECK(fi_getname(&current->endpoint->fid, card->name, &(size_t){sizeof card->name}));
    swap(card, sizeof *card);
    CHECK(fi_av_insert(addresses, card->name, 1, &current->peer, 0, NULL) == 1 ? 0 : -FI_EINVAL);
}

// Gives up if nothing completes for long. It looks at the clock seldom, to keep that out of the times.
static void progress(void)
{
    static unsigned long idle;
    static double idle_since;
    struct fi_cq_entry entries[WINDOW];
    struct fi_cq_err_entry failure = {0};
    long status = fi_cq_read(current->queue, entries, WINDOW);
    if (status > 0)
        current->outstanding -= status, idle = 0;
    else if (status != -FI_EAGAIN)
        check(status == -FI_EAVAIL && fi_cq_readerr(current->queue, &failure, 0) == 1 ? -failure.err : status, "a transfer");
    else if (++idle == 65536)
        idle_since = now();
    else if (idle % 65536 == 0 && now() > idle_since + PATIENCE)
        check(-FI_ETIMEDOUT, "waiting");
}

#define POST(call) \
    do { \
        long status; \
        while ((status = (call)) == -FI_EAGAIN) \
            progress(); \
        check(status, #call), current->outstanding++; \
    } while (0)

static void finish(long left)
{
    while (current->outstanding > left)
        progress();
}

// Waits for the other host, which may need this one's progress to get there.
static void meet(void)
{
    char byte = 0;
    ssize_t length = send(control, &byte, 1, MSG_NOSIGNAL);
    while (length == 1 && (length = recv(control, &byte, 1, MSG_DONTWAIT)) < 0 && errno == EAGAIN) {
        for (int poll = 0; poll < 256; poll++)
            progress();
        length = 1;
    }
    if (length != 1)
        lose_peer();
}

static void expect(enum tag tag, size_t bytes)
{
    void *sink = tag == DATA ? current->buffers->sink : &current->buffers->acknowledgement;
    POST(fi_trecv(current->endpoint, sink, bytes, current->descriptor, FI_ADDR_UNSPEC, tag, 0, NULL));
}

static void transmit(enum operation operation, enum tag tag, size_t bytes)
{
    struct entrant *at = current;
    uint64_t source = at->card.base + offsetof(struct buffers, source), sink = at->card.base + offsetof(struct buffers, sink);
    if (operation == SEND)
        POST(fi_tsend(at->endpoint, at->buffers->source, bytes, at->descriptor, at->peer, tag, NULL));
    else if (operation == WRITE)
        POST(fi_write(at->endpoint, at->buffers->source, bytes, at->descriptor, at->peer, sink, at->card.key, NULL));
    else
        POST(fi_read(at->endpoint, at->buffers->sink, bytes, at->descriptor, at->peer, source, at->card.key, NULL));
}

// One window of transfers. A window of one send is answered by a message of the same size, and a larger one briefly.
static void run_window(enum operation operation, size_t bytes, int window, bool is_last)
{
    enum tag answer = window == 1 ? DATA : ACKNOWLEDGEMENT;
    size_t answer_bytes = window == 1 ? bytes : 8;
    if (is_client) {
        if (operation == SEND)
            expect(answer, answer_bytes);
        for (int index = 0; index < window; index++)
            transmit(operation, DATA, bytes);
        finish(0);
    } else if (operation == SEND) {
        finish(0);
        for (int index = 0; index < window && !is_last; index++)
            expect(DATA, bytes);
        transmit(SEND, answer, answer_bytes);
    }
}

static uint64_t pattern(uint64_t turn, bool of_client, size_t index)
{
    return (turn << 32 | (uint64_t)of_client << 31 | index) * 0x9e3779b97f4a7c15;
}

// The seconds for one transfer. Each turn moves other bytes, and the side that gets them checks them all.
static double take_turn(enum operation operation, size_t bytes, int window)
{
    static uint64_t turn;
    struct buffers *buffers = current->buffers;
    int windows = quick ? 2 : MAX(4, MIN(4096, (128 << 20) / bytes) / window);
    bool both_ways = operation == SEND && window == 1;
    turn++;
    for (size_t index = 0; index < bytes / 8; index++)
        buffers->source[index] = pattern(turn, is_client, index), buffers->sink[index] = 0;
    for (int index = 0; index < window && operation == SEND && !is_client; index++)
        expect(DATA, bytes);
    meet();
    double start = now();
    for (int index = 0; index < windows; index++)
        run_window(operation, bytes, window, index == windows - 1);
    double seconds = now() - start;
    finish(0);
    meet();
    // A write may complete before the target has placed it.
    double deadline = now() + 5;
    for (size_t index = 0; index < bytes / 8 && (both_ways || is_client == (operation == READ)); index++)
        for (; buffers->sink[index] != pattern(turn, !is_client, index); progress())
            if (now() > deadline)
                fail(current->provider, "wrong data arrived");
    meet();
    return seconds / windows / window / (1 + both_ways);
}

static int by_value(const void *left, const void *right)
{
    return (*(const double *)left > *(const double *)right) - (*(const double *)left < *(const double *)right);
}

static double median(double *values, int count)
{
    qsort(values, count, sizeof *values, by_value);
    return values[count / 2];
}

// Prints three cells: each provider's figure, and how many times as fast Weft is. A first round is not timed.
static void compare(enum operation operation, size_t bytes, int window)
{
    int rounds = quick ? 1 : ROUNDS;
    double times[PROVIDERS][1 + ROUNDS], ratios[1 + ROUNDS];
    for (int round = 0; round <= rounds; round++) {
        for (int place = 0; place < PROVIDERS; place++) {
            current = &entrants[(place + round) % PROVIDERS];
            times[current - entrants][round] = take_turn(operation, bytes, window);
        }
        ratios[round] = times[1][round] / times[0][round];
    }
    for (int index = 0; index < PROVIDERS && is_client; index++) {
        double seconds = median(times[index] + 1, rounds);
        printf(" %.2f |", window == 1 ? seconds * 1e6 : bytes / seconds / 1e6);
    }
    if (is_client)
        printf(" %.2fx |", median(ratios + 1, rounds));
}

static void run_list(void)
{
    static const char *const operations[] = {"send", "write", "read"};
    static const size_t all_sizes[] = {8, 512, 4096, 16384, 65536, 262144, LARGEST, 0}, few_sizes[] = {8, 16384, 262144, 0};
    if (is_client)
        puts("\n| transfer | bytes | Weft, µs | rxm, µs | ratio | Weft, MB/s | rxm, MB/s | ratio |\n"
             "|---|---:|---:|---:|---:|---:|---:|---:|");
    for (enum operation operation = SEND; operation <= READ; operation++)
        for (const size_t *size = quick ? few_sizes : all_sizes; *size; size++) {
            if (is_client)
                printf("| %s | %zu |", operations[operation], *size);
            compare(operation, *size, 1);
            compare(operation, *size, quick ? 4 : WINDOW);
            if (is_client)
                puts(""), fflush(stdout);
        }
}

int main(int count, char **arguments)
{
    const char *host = NULL, *port = "47593";
    int roles = 0;
    bool understood = true;
    for (char **next = arguments + 1; next < arguments + count; next++) {
        if (!strcmp(*next, "--server") || !strcmp(*next, "--client"))
            roles++, is_client = !strcmp(*next, "--client");
        else if (!strcmp(*next, "--quick"))
            quick = true;
        else if (!strcmp(*next, "--port") && next[1])
            port = *++next;
        else if (**next != '-' && !host)
            host = *next;
        else
            understood = false;
    }
    if (!understood || roles != 1 || (is_client ? !host : quick)) {
        fputs("usage: scripts/bench --server [ADDRESS] [--port PORT]\n"
              "       scripts/bench --client HOST [--port PORT] [--quick]\n", stderr);
        return 2;
    }
    // ofi_rxm sizes its completion queue by this, and does not cap it.
    setenv("FI_UNIVERSE_SIZE", "16", 0);
    connect_hosts(host, port);
    // The number changes with the list. The last byte is the client's only choice.
    char greeting[] = "weft two hosts 1 ?", *choice = strchr(greeting, '?'), theirs[sizeof greeting];
    *choice = quick ? 'q' : 'a';
    swap(memcpy(theirs, greeting, sizeof theirs), sizeof theirs);
    if (memcmp(theirs, greeting, choice - greeting))
        fail("the other host", "it does not run this version of the benchmark");
    quick |= theirs[choice - greeting] == 'q';
    for (current = entrants; current < entrants + PROVIDERS; current++)
        open_entrant();
    run_list();
    _exit(0);
}
