// Endpoints for the cases. All are in this process, each with a domain of its own and manual progress, so
// "the target makes no call" is exact.
#pragma once
#include "../shim/shim.h"
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { KIB = 1024, MIB = 1 << 20 };
enum kind { SEND, WRITE, READ, ATOMIC };
extern const char *const kinds[];

struct side {
    struct fid_domain *domain;
    struct fid_ep *endpoint;
    struct fid_cq *queue;
    struct fid_av *addresses;
    char *buffer;
    void *descriptor;
    uint64_t key, base;
    long completed, failed;
    int error;
    struct counts counts;
};

// For the sides that are opened from now on.
extern const char *provider, *address;
extern bool without_descriptors, application_keys;

// In the order of their opening. `open_pair` sets the rest.
extern struct side sides[], *first, *second;
extern fi_addr_t to_second, to_first;

// Ends the program with 2 if the status is negative.
#define NEED(call) need(call, #call)
long need(long status, const char *what);
double now(void);

int look_up(enum fi_ep_type type, uint64_t caps, struct fi_info **info);
struct side *open_side(uint64_t caps, size_t bytes);
void open_pair(uint64_t caps);
fi_addr_t insert(struct side *side, struct side *peer);

// Reads the queue once, and says whether it had an entry. `progress` yields if not.
bool poll_once(struct side *side);
void progress(struct side *side);
long post(enum kind kind, struct side *from, struct side *to, fi_addr_t index, size_t bytes);
void expect(struct side *side, size_t bytes);

// One operation, to its completion. Gives 0 or the error, which is NEVER if nothing ended it in time.
enum { NEVER = 1000 + FI_ETIMEDOUT };
int transfer(enum kind kind, struct side *from, struct side *to, fi_addr_t index, size_t bytes, bool passive, double seconds);
const char *outcome(int error);

// From `first` to `second`: a message, and one such operation.
void warm_up(enum kind kind, size_t bytes);
void settle(void);
