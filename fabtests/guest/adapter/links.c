// Cases on making and keeping links.
#include "cases.h"

// Good if two endpoints that send large messages both ways have at most two queue pairs each, and ask for one route.
bool queue_pairs(void)
{
    open_pair(0);
    first->counts = second->counts = (struct counts){0};
    NEED(-transfer(SEND, first, second, to_second, MIB, false, 60));
    NEED(-transfer(SEND, second, first, to_first, MIB, false, 60));
    long routes = first->counts.routes + second->counts.routes;
    printf("  queue pairs: %ld and %ld; route queries: %ld\n", first->counts.queue_pairs, second->counts.queue_pairs, routes);
    return first->counts.queue_pairs <= 2 && second->counts.queue_pairs <= 2 && routes <= 1;
}

static bool one_message(void)
{
    struct fi_info *info;
    int messages = look_up(FI_EP_MSG, FI_MSG, &info), reliable = look_up(FI_EP_RDM, FI_TAGGED, &info);
    printf("  fi_getinfo MSG: %s; RDM: %s\n", messages ? fi_strerror(-messages) : "offered", reliable ? fi_strerror(-reliable) : "offered");
    if (reliable)
        return false;
    open_pair(0);
    int error = transfer(SEND, first, second, to_second, 8, false, 12);
    printf("  first send: %s\n", outcome(error));
    if (error && error != NEVER && error != FI_EAGAIN)
        printf("  second send: %s\n", outcome(transfer(SEND, first, second, to_second, 8, false, 12)));
    return !messages && !error;
}

bool inline_irdma(void)
{
    shim_profile.inline_size = shim_profile_named("irdma").inline_size;
    return one_message();
}

bool inline_bnxt(void)
{
    shim_profile = shim_profile_named("bnxt_re");
    return one_message();
}

bool no_shared_queue(void)
{
    shim_profile.shared_receives = false;
    return one_message();
}

bool no_ack_timeout(void)
{
    shim_faults.no_ack_timeout = true;
    return one_message();
}

bool lost_route(void)
{
    shim_faults.lost_routes = 1;
    return one_message() && !shim_faults.lost_routes;
}

// Eight endpoints send to each other, with 16 ports to spare: enough for any one listener's seven callers.
bool ports(void)
{
    enum { RANKS = 8 };
    static const char path[] = "/proc/sys/net/ipv4/ip_local_port_range";
    int low, high, links = 0, error = 0;
    for (int rank = 0; rank < RANKS; rank++)
        open_side(0, 4096);
    FILE *file = fopen(path, "r");
    NEED(file && fscanf(file, "%d %d", &low, &high) == 2 && !fclose(file) ? 0 : -FI_EIO);
    NEED((file = fopen(path, "w")) && fprintf(file, "20000 20015") > 0 && !fclose(file) ? 0 : -FI_EIO);
    for (int from = 0; from < RANKS && !error; from++)
        for (int to = from + 1; to < RANKS && !error; to++)
            links += !(error = transfer(SEND, &sides[from], &sides[to], insert(&sides[from], &sides[to]), 8, false, 20));
    NEED((file = fopen(path, "w")) && fprintf(file, "%d %d", low, high) > 0 && !fclose(file) ? 0 : -FI_EIO);
    printf("  %d of %d links with 16 ephemeral ports: %s\n", links, RANKS * (RANKS - 1) / 2, outcome(error));
    return !error;
}

// An endpoint whose limit is 80 peers sends to 80 that are busy, computes past half the connect timeout, and
// polls again before they do. The timeout is long so that a slow guest does not run into it.
bool busy(void)
{
    enum { PEERS = 80 };
    setenv("FI_WEFT_VERBS_MAX_PEERS", "80", 0);
    setenv("FI_WEFT_VERBS_CONNECT_TIMEOUT", "40000", 1);
    setenv("FI_WEFT_VERBS_RECEIVE_BUFFERS", "4", 1);
    struct side *root = open_side(0, 4096);
    fi_addr_t indices[PEERS];
    int posted[PEERS] = {0};
    for (int peer = 0; peer < PEERS; peer++) {
        indices[peer] = insert(root, open_side(0, 4096));
        expect(&sides[1 + peer], 8);
    }
    double deadline = now() + 150;
    for (int round = 0; root->completed + root->failed < PEERS && now() < deadline; round++) {
        for (int peer = 0; peer < PEERS; peer++) {
            long status = posted[peer] ? 0 : post(SEND, root, NULL, indices[peer], 8);
            posted[peer] = status != -FI_EAGAIN;
            if (status && status != -FI_EAGAIN)
                root->failed++, root->error = -status;
            if (round > 2)
                progress(&sides[1 + peer]);
            progress(root);
        }
        if (round == 1)
            sleep(21);
    }
    printf("  %ld completed, %ld failed%s%s; queue pairs made: %ld; route queries: %ld\n", root->completed, root->failed,
           root->failed ? ": " : "", root->failed ? fi_strerror(root->error) : "", root->counts.queue_pairs, root->counts.routes);
    return root->completed == PEERS;
}

// A first send to a peer that computes for 11 s, from a process that computes too and polls once in 5 s.
bool seldom(void)
{
    open_pair(0);
    expect(second, 8);
    long status = post(SEND, first, second, to_second, 8);
    for (double deadline = now() + 1; now() < deadline;)
        progress(first);
    for (int step = 0; step < 2; step++)
        sleep(5), progress(first);
    for (double deadline = now() + 20; !first->completed && !first->failed && now() < deadline;) {
        if (status == -FI_EAGAIN)
            status = post(SEND, first, second, to_second, 8);
        progress(first), progress(second);
    }
    int error = status ? -status : first->failed ? first->error : first->completed ? 0 : NEVER;
    printf("  first send: %s\n", outcome(error));
    return !error;
}

// With `scripts/vm -n 2`: the link drops everything for 10 s while both sides wait with nothing outstanding.
bool flap(void)
{
    char name[128] = "", path[256], command[128];
    size_t length = sizeof name;
    int rank = atoi(getenv("VM_RANK")), tag = provider[0];
    fi_addr_t peer;
    struct side *side = open_side(0, 4096);
#define MEET(what) (snprintf(command, sizeof command, "vm-barrier flap%d%s", tag, what), NEED(-!!system(command)))
    NEED(fi_getname(&side->endpoint->fid, name, &length));
    snprintf(path, sizeof path, "%s/name.%d.%d", getenv("VM_SCRATCH"), tag, rank);
    FILE *file = fopen(path, "w");
    NEED(file && fwrite(name, sizeof name, 1, file) && !fclose(file) ? 0 : -FI_EIO);
    MEET("names");
    snprintf(path, sizeof path, "%s/name.%d.%d", getenv("VM_SCRATCH"), tag, 1 - rank);
    NEED((file = fopen(path, "r")) && fread(name, sizeof name, 1, file) && !fclose(file) ? 0 : -FI_EIO);
    NEED(fi_av_insert(side->addresses, name, 1, &peer, 0, NULL));
    int error = 0;
    for (int round = 0; round < 2; round++) {
        long status = rank ? (expect(side, 8), 0) : -FI_EAGAIN;
        for (double deadline = now() + 20; side->completed + side->failed <= round && now() < deadline;) {
            if (status == -FI_EAGAIN && (status = post(SEND, side, NULL, peer, 8)) && status != -FI_EAGAIN)
                break;
            progress(side);
        }
        error = status ? -status : side->failed ? side->error : side->completed > round ? 0 : NEVER;
        printf("  %s %s the outage: %s\n", rank ? "receive" : "send", round ? "after" : "before", outcome(error));
        MEET(round ? "end" : "up");
        if (round)
            break;
        NEED(-error);
        NEED(-!!system("tc qdisc add dev eth0 root netem loss 100%"));
        for (double deadline = now() + 10; now() < deadline; usleep(1000))
            progress(side);
        NEED(-!!system("tc qdisc del dev eth0 root"));
        MEET("back");
        sleep(2);
    }
    return !error;
}
