// Cases on what transfers ask of the device and of the target.
#include "cases.h"
#include <fcntl.h>
#include <sys/mman.h>

enum { TRANSFERS = 20 };

static bool completes_alone(enum kind kind, size_t bytes)
{
    long wanted = first->completed + 1;
    int error = transfer(kind, first, second, to_second, bytes, true, 5);
    printf("  %s of %zu B, with no call at the target: %s", kinds[kind], bytes, outcome(error));
    if (error) {
        for (double deadline = now() + 5; first->completed < wanted && now() < deadline;)
            progress(first), progress(second);
        printf("; once the target polls: %s", outcome(first->completed < wanted ? NEVER : 0));
    }
    puts("");
    return !error;
}

// After one such operation with a target that polls.
bool passive(enum kind kind)
{
    open_pair(kind == ATOMIC ? FI_ATOMIC : FI_RMA);
    warm_up(kind, 8);
    settle();
    return completes_alone(kind, 8) && (kind == ATOMIC || completes_alone(kind, MIB));
}

// The same with mr_mode 0, where the initiator has to ask what a key stands for.
bool passive_with_own_keys(enum kind kind)
{
    application_keys = true;
    return passive(kind) && first->key == 1 && !first->base;
}

// With the provider's keys, after nothing but a message.
bool passive_at_once(enum kind kind)
{
    open_pair(FI_RMA);
    NEED(-transfer(SEND, first, second, to_second, 8, false, 60));
    settle();
    return completes_alone(kind, 8) && completes_alone(kind, MIB);
}

static void show(const char *name, struct counts *counts)
{
    printf("    %-9s registrations=%ld sends=%ld reads=%ld writes=%ld atomics=%ld\n", name, counts->registrations,
           counts->sends, counts->reads, counts->writes, counts->atomics);
}

static void count(enum kind kind, size_t bytes)
{
    warm_up(kind, bytes);
    settle();
    first->counts = second->counts = (struct counts){0};
    for (int round = 0; round < TRANSFERS; round++)
        NEED(-transfer(kind, first, second, to_second, bytes, false, 60));
    settle();
    printf("  %d x %s of %zu B\n", TRANSFERS, kinds[kind], bytes);
    show("initiator", &first->counts);
    show("target", &second->counts);
}

bool registrations(enum kind kind)
{
    open_pair(kind == SEND ? 0 : FI_RMA);
    count(kind, MIB);
    return first->counts.registrations + second->counts.registrations <= 2;
}

bool implicit_registrations(void)
{
    without_descriptors = true;
    return registrations(SEND);
}

// Good if a short RMA is one work request, and none of the target's.
bool requests(void)
{
    bool good = true;
    open_pair(FI_RMA | FI_ATOMIC);
    for (enum kind kind = WRITE; kind <= READ; kind++) {
        count(kind, 8);
        long moved = kind == WRITE ? first->counts.writes : first->counts.reads;
        good &= moved >= TRANSFERS && first->counts.sends + second->counts.sends < TRANSFERS / 2;
    }
    return good;
}

// The reads of the queue that it takes to see a message that has arrived, after 300 that found nothing. The
// clocks stand still, as the coarse one does for some 100,000 polls on a real processor.
bool idle_poll(void)
{
    int most = 0;
    first = open_side(0, 4096);
    provider = strcmp(provider, "weft") ? provider : "weft_verbs";
    second = open_side(0, 4096);
    to_second = insert(first, second), to_first = insert(second, first);
    warm_up(SEND, 8);
    settle();
    shim_freeze_clocks(true);
    for (int round = 0; round < 32; round++) {
        long sent = second->completed + 1, received = first->completed + 1;
        int reads = 0;
        expect(first, 8);
        for (int poll = 0; poll < 300 + round; poll++)
            progress(first);
        NEED(post(SEND, second, first, to_first, 8));
        while (second->completed < sent)
            progress(second);
        for (; first->completed < received; reads++)
            progress(first);
        most = reads > most ? reads : most;
    }
    printf("  at most %d calls of fi_cq_read to see a message that is there\n", most);
    return most <= 2;
}

// Large messages from and to memory that a device may refuse to pin. rxe pins as adapters do, with ib_umem_get.
bool memory_kinds(void)
{
    static const char *const names[] = {"from a read-only private file", "from a read-only shared file", "to a shared file"};
    bool good = true;
    int file = open("/dev/shm/adapter", O_RDWR | O_CREAT | O_TRUNC, 0600);
    NEED(-!!(file < 0 || ftruncate(file, MIB) || pwrite(file, "x", 1, MIB - 1) != 1));
    without_descriptors = true;
    open_pair(0);
    warm_up(SEND, MIB);
    char *source = first->buffer, *sink = second->buffer;
    for (int kind = 0; kind < 3; kind++) {
        char *mapped = mmap(NULL, MIB, PROT_READ | PROT_WRITE * (kind == 2), kind ? MAP_SHARED : MAP_PRIVATE, file, 0);
        first->buffer = kind < 2 ? mapped : source, second->buffer = kind < 2 ? sink : mapped;
        second->buffer[MIB - 1] = ~first->buffer[MIB - 1];
        first->counts = second->counts = (struct counts){0};
        long sent = first->completed + 1, received = second->completed + 1, status = -FI_EAGAIN;
        expect(second, MIB);
        for (double deadline = now() + 20; (first->completed < sent || second->completed < received) && now() < deadline;) {
            if (status == -FI_EAGAIN && (status = post(SEND, first, second, to_second, MIB)) && status != -FI_EAGAIN)
                break;
            progress(first), progress(second);
        }
        int arrived = second->completed >= received && second->buffer[MIB - 1] == first->buffer[MIB - 1];
        printf("  %s: %s, in %ld sends and %ld RDMA reads\n", names[kind], outcome(status ? -status : arrived ? 0 : NEVER),
               first->counts.sends, second->counts.reads);
        if (!(good = arrived))
            break;
    }
    return !unlink("/dev/shm/adapter") && good;
}
