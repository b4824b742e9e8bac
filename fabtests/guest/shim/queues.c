// Hooks on posting and polling, which keep each queue's accounts and abort on an overrun.
//
// The driver gets the address of a `struct request` for a work id. Completions move from rxe's queue to one that is
// kept here, so that its length is known. The accounts of a destroyed queue pair stay, since its completions may.
#include "internal.h"
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

struct request {
    uint64_t id;
    struct queue *queue;
    // The next in its send queue.
    struct request *next;
    // Where a receive or a read puts its first bytes.
    struct ibv_sge sink;
    bool in_lockstep, signalled;
};

struct completion {
    struct ibv_wc entry;
    long due;
};

struct queue {
    const void *owner;
    enum queue_kind kind;
    unsigned depth, used;
    bool signals_all;
    struct request *oldest, *newest;
    struct completion *completions;
    struct queue *next_in_bucket;
};

enum { BUCKETS = 509 };
static struct queue *buckets[BUCKETS];
static struct ibv_context_ops driver;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
// Lockstep's time, and its requests that rxe has not finished.
static long step, on_the_wire;
__thread bool posting;

static void lock(void)
{
    pthread_mutex_lock(&mutex);
}

static void unlock(void)
{
    pthread_mutex_unlock(&mutex);
}

__attribute__((constructor)) static void survive_forks(void)
{
    pthread_atfork(lock, unlock, unlock);
}

static void *allocated(void *memory)
{
    if (!memory)
        violation("no memory");
    return memory;
}

// Records stay off the heap, whose growth some scenarios measure.
static union record {
    struct request request;
    struct queue queue;
    union record *next_spare;
} records[1 << 18], *spare;

static void *new_record(void)
{
    static size_t used;
    union record *record = spare;
    if (record)
        spare = record->next_spare;
    return record ?: allocated(used < sizeof records / sizeof *records ? &records[used++] : NULL);
}

static void free_record(void *record)
{
    ((union record *)record)->next_spare = spare;
    spare = record;
}

static struct queue **place_of(const void *owner, enum queue_kind kind)
{
    struct queue **place = &buckets[(uintptr_t)owner % BUCKETS];
    while (*place && ((*place)->owner != owner || (*place)->kind != kind))
        place = &(*place)->next_in_bucket;
    return place;
}

static struct queue *find(const void *owner, enum queue_kind kind)
{
    struct queue *queue = *place_of(owner, kind);
    if (!queue)
        violation("a queue was made in a way that is not modelled");
    return queue;
}

static void replace(const void *owner, enum queue_kind kind, unsigned depth, bool signals_all)
{
    struct queue *queue = new_record(), **place = place_of(owner, kind);
    *queue = (struct queue){owner, kind, depth, .signals_all = signals_all};
    queue->next_in_bucket = *place ? (*place)->next_in_bucket : NULL;
    *place = queue;
}

void track(const void *owner, enum queue_kind kind, unsigned depth, bool signals_all)
{
    lock();
    replace(owner, kind, depth, signals_all);
    unlock();
}

void reset(const struct ibv_qp *owner)
{
    lock();
    for (enum queue_kind kind = SENDS; kind <= RECEIVES; kind++)
        replace(owner, kind, find(owner, kind)->depth, find(owner, kind)->signals_all);
    unlock();
}

void resize(const struct ibv_cq *owner, unsigned depth)
{
    lock();
    find(owner, COMPLETIONS)->depth = depth;
    unlock();
}

void forget(const struct ibv_cq *owner)
{
    lock();
    struct queue *queue = find(owner, COMPLETIONS);
    *place_of(owner, COMPLETIONS) = queue->next_in_bucket;
    free(queue->completions), free_record(queue);
    unlock();
}

static struct request *admit(struct queue *queue, const char *name, uint64_t id)
{
    if (queue->used == queue->depth)
        violation("overrun of a %s queue: all its %u slots wait for a completion to be polled", name, queue->depth);
    struct request *request = new_record();
    *request = (struct request){id, queue, .signalled = true};
    queue->used++;
    return request;
}

static void release(struct request *request)
{
    request->queue->used--;
    free_record(request);
}

static void inspect(const struct ibv_send_wr *work)
{
    enum ibv_wr_opcode code = work->opcode;
    bool is_read = code == IBV_WR_RDMA_READ;
    bool is_atomic = code == IBV_WR_ATOMIC_FETCH_AND_ADD || code == IBV_WR_ATOMIC_CMP_AND_SWP;
    bool is_write = code == IBV_WR_RDMA_WRITE || code == IBV_WR_RDMA_WRITE_WITH_IMM;
    if (is_atomic && !shim_profile.atomics)
        violation("an atomic request, which this adapter lacks");
    if (is_read && (unsigned)work->num_sge > shim_profile.read_elements)
        violation("a read of %d elements, where this adapter takes %u", work->num_sge, shim_profile.read_elements);
    COUNT(reads, is_read), COUNT(writes, is_write), COUNT(atomics, is_atomic);
    COUNT(sends, !is_read && !is_write && !is_atomic);
    for (int index = 0; index < work->num_sge && !is_read && !is_atomic; index++)
        count_copies(&work->sg_list[index], SIZE_MAX, work->send_flags & IBV_SEND_INLINE);
}

static int post_send(struct ibv_qp *pair, struct ibv_send_wr *work, struct ibv_send_wr **refused)
{
    int status = 0;
    lock();
    note_use();
    struct queue *queue = find(pair, SENDS);
    for (; work && !status; work = work->next) {
        struct request *request = admit(queue, "send", work->wr_id);
        struct ibv_send_wr single = *work, *not_taken = NULL;
        inspect(work);
        if (work->opcode == IBV_WR_RDMA_READ && work->num_sge)
            request->sink = work->sg_list[0];
        request->signalled = queue->signals_all || work->send_flags & IBV_SEND_SIGNALED;
        // Lockstep has to know when rxe has finished each request.
        if ((request->in_lockstep = in_application))
            single.send_flags |= IBV_SEND_SIGNALED;
        single.wr_id = (uintptr_t)request, single.next = NULL;
        posting = true;
        status = driver.post_send(pair, &single, &not_taken);
        posting = false;
        // If only the doorbell failed, the request is in rxe's queue.
        if (status && not_taken) {
            *refused = work;
            release(request);
        } else {
            *refused = NULL;
            *(queue->oldest ? &queue->newest->next : &queue->oldest) = request;
            queue->newest = request;
            on_the_wire += request->in_lockstep;
        }
    }
    unlock();
    return status;
}

static int post_receives(void *owner, bool shared, struct ibv_recv_wr *work, struct ibv_recv_wr **refused)
{
    int status = 0;
    lock();
    struct queue *queue = find(owner, RECEIVES);
    for (; work && !status; work = work->next) {
        struct request *request = admit(queue, shared ? "shared receive" : "receive", work->wr_id);
        struct ibv_recv_wr single = {(uintptr_t)request, NULL, work->sg_list, work->num_sge}, *not_taken;
        if (work->num_sge)
            request->sink = work->sg_list[0];
        status = shared ? driver.post_srq_recv(owner, &single, &not_taken) : driver.post_recv(owner, &single, &not_taken);
        if (status)
            *refused = work, release(request);
    }
    unlock();
    return status;
}

static int post_recv(struct ibv_qp *pair, struct ibv_recv_wr *work, struct ibv_recv_wr **refused)
{
    return post_receives(pair, false, work, refused);
}

static int post_srq_recv(struct ibv_srq *queue, struct ibv_recv_wr *work, struct ibv_recv_wr **refused)
{
    return post_receives(queue, true, work, refused);
}

// Takes all that rxe has completed. A queue only grows between polls, so this sees it at its longest.
static void collect(struct queue *queue)
{
    struct ibv_wc entry;
    while (driver.poll_cq((struct ibv_cq *)queue->owner, 1, &entry) == 1) {
        struct request *request = (struct request *)entry.wr_id;
        bool is_send = request->queue->kind == SENDS, succeeded = entry.status == IBV_WC_SUCCESS;
        on_the_wire -= request->in_lockstep;
        if (succeeded)
            count_copies(&request->sink, is_send ? SIZE_MAX : entry.byte_len, false);
        if (succeeded && !request->signalled)
            continue;
        if (queue->used >= queue->depth)
            violation("overrun of a completion queue: more than its %u entries wait to be polled", queue->depth);
        // The array doubles when its length is a power of two.
        if (!(queue->used & (queue->used - 1)))
            queue->completions = allocated(reallocarray(queue->completions, 2 * queue->used + 1, sizeof(struct completion)));
        queue->completions[queue->used++] = (struct completion){entry, in_application ? step + 1 + is_send : 0};
    }
}

// Frees a request's slot, and in a send queue those before it. Gives the caller's id.
static uint64_t retire(struct request *request)
{
    struct queue *queue = request->queue;
    uint64_t id = request->id;
    if (queue->kind == SENDS) {
        for (struct request *earlier; (earlier = queue->oldest) != request; release(earlier))
            queue->oldest = earlier->next;
        queue->oldest = request->next;
    }
    release(request);
    return id;
}

static int poll_cq(struct ibv_cq *owner, int most, struct ibv_wc *entries)
{
    int given = 0;
    unsigned kept = 0;
    lock();
    struct queue *queue = find(owner, COMPLETIONS);
    collect(queue);
    for (unsigned index = 0; index < queue->used; index++) {
        struct completion *completion = &queue->completions[index];
        if (given < most && completion->due <= step) {
            entries[given] = completion->entry;
            entries[given++].wr_id = retire((struct request *)completion->entry.wr_id);
        } else {
            queue->completions[kept++] = *completion;
        }
    }
    queue->used = kept;
    unlock();
    return given;
}

void patch_operations(struct ibv_context_ops *operations)
{
    lock();
    if (driver.post_send && driver.post_send != operations->post_send)
        violation("devices of two drivers are not modelled");
    driver = *operations;
    operations->post_send = post_send, operations->post_recv = post_recv;
    operations->post_srq_recv = post_srq_recv, operations->poll_cq = poll_cq;
    unlock();
}

// Collects everywhere, and says whether a completion is due within so many steps.
static bool any_due(long steps)
{
    bool found = false;
    lock();
    for (int bucket = 0; bucket < BUCKETS; bucket++)
        for (struct queue *queue = buckets[bucket]; queue; queue = queue->next_in_bucket) {
            if (queue->kind != COMPLETIONS)
                continue;
            collect(queue);
            for (unsigned index = 0; index < queue->used; index++)
                found |= queue->completions[index].due <= step + steps;
        }
    unlock();
    return found;
}

bool shim_is_due(void)
{
    return any_due(0);
}

bool shim_step(void)
{
    for (time_t deadline = time(NULL) + 60; any_due(2), on_the_wire; usleep(200))
        if (time(NULL) > deadline)
            violation("in lockstep, rxe did not finish a request within a minute");
    // A message's receive completes before its send, but perhaps in a queue that had been looked at.
    bool waiting = any_due(2);
    step++;
    return waiting;
}
